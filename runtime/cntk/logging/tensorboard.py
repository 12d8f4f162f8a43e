"""Progress for TensorBoard, written by tensorboardX."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cntk._extras import extra
from cntk.logging.graph import depth_first_search
from cntk.logging.writer import NEVER, ProgressWriter, Span, average


class TensorBoardProgressWriter(ProgressWriter):
    """Writes the loss and the metric of every `freq` minibatches and of each epoch, and the graph of `model`.

    Of several workers only the one with `rank` 0 writes.
    """

    def __init__(
        self, freq: int | None = None, log_dir: str | os.PathLike[str] = ".", rank: int | None = None, model: Any = None
    ) -> None:
        super().__init__(NEVER if freq is None else freq)
        self.closed = False
        self._events = None if rank else extra("tensorboardX", "logging").FileWriter(os.fspath(log_dir))
        if self._events and model is not None:
            event = extra("tensorboardX.proto.event_pb2", "logging").Event
            self._events.add_event(event(graph_def=_graph_of(model).SerializeToString()))

    def _open_events(self) -> Any:
        if self.closed:
            raise RuntimeError("the TensorBoardProgressWriter is closed")
        return self._events

    def write_value(self, name: str, value: float, step: int) -> None:
        if events := self._open_events():
            # Not through tensorboardX's `scalar`, which replaces the spaces in a name.
            summary = extra("tensorboardX.summary", "logging").Summary
            events.add_summary(summary(value=[{"tag": str(name), "simple_value": float(value)}]), int(step))

    def write_image(self, name: str, data: Mapping[Any, Any], step: int) -> None:
        """Each value of `data` is a batch of images, [batch, channels, height, width], with pixels from 0 to 255."""
        if events := self._open_events():
            image = extra("tensorboardX.summary", "logging").image
            images = [each for batch in data.values() for each in np.reshape(batch, (-1, *np.shape(batch)[-3:]))]
            for number, pixels in enumerate(images):
                rgb = pixels.clip(0, 255).astype(np.uint8)[2::-1]  # CNTK's channels are blue, green, red.
                events.add_summary(image(f"{name}/image/{number}", rgb), int(step))

    def flush(self) -> None:
        if events := self._open_events():
            # Only closing waits for the thread that writes. Reopening starts another file, which TensorBoard joins.
            events.flush()

    def close(self) -> None:
        if events := self._open_events():
            events.close()
            self.closed = True

    def on_write_training_update(
        self, samples: Span, updates: Span, aggregate_loss: Span, aggregate_metric: Any
    ) -> None:
        self.write_value("minibatch/avg_loss", average(aggregate_loss, samples), self.total_training_updates())
        self.write_value("minibatch/avg_metric", average(aggregate_metric, samples), self.total_training_updates())

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: Any,
        elapsed_milliseconds: float,
    ) -> None:
        self.write_value("summary/avg_loss", average(aggregate_loss, samples), summaries)
        self.write_value("summary/avg_metric", average(aggregate_metric, samples), summaries)

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: float
    ) -> None:
        if trained := self.total_training_updates():
            self.write_value("minibatch/test_avg_metric", average(aggregate_metric, samples), trained)
        else:
            self.write_value("summary/test_avg_metric", average(aggregate_metric, samples), summaries)


def _graph_of(model: Any) -> Any:
    def name(node: Any) -> str:
        node = getattr(node, "owner", None) or node
        return f"{node.name}/{node.uid}" if node.name else str(node.uid)

    graph = extra("tensorboardX.proto.graph_pb2", "logging").GraphDef()
    for node in depth_first_search(model, lambda _: True):
        if hasattr(node, "op_name"):
            graph.node.add(name=name(node), op=node.op_name, input=map(name, node.root_function.inputs))
        else:
            graph.node.add(name=name(node), op=type(node).__name__)
    return graph
