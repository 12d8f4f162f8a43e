"""Progress for TensorBoard, written by tensorboardX."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from cntk._extras import extra
from cntk.logging.graph import depth_first_search, kind_of
from cntk.logging.writer import NEVER, ProgressWriter, Span, average
from cntk.variables import Variable


class TensorBoardProgressWriter(ProgressWriter):
    """Writes the loss and the metric of every `freq` minibatches and of each epoch, and the graph of `model`.

    Of several workers only the one with `rank` 0 writes.
    """

    def __init__(
        self, freq: int | None = None, log_dir: str | os.PathLike[str] = ".", rank: int | None = None, model: Any = None
    ) -> None:
        super().__init__(NEVER if freq is None else freq)
        self.closed = False
        self._events: Any = None
        if not rank:
            self._library = extra("tensorboardX", "logging")
            os.makedirs(log_dir, exist_ok=True)
            # The library's usual writer works in a thread, and loses the last events of a script that never closes it.
            prefix = os.path.join(os.path.abspath(log_dir), "events")
            self._events = self._library.event_file_writer.EventsWriter(prefix, f".{uuid.uuid4().hex[:8]}")
            if model is not None:
                self._write(graph_def=_graph_of(model, self._library.proto.graph_pb2.GraphDef()).SerializeToString())

    def _is_writing(self) -> bool:
        if self.closed:
            raise RuntimeError("the TensorBoardProgressWriter is closed")
        return self._events is not None

    def _write(self, **fields: Any) -> None:
        self._events.write_event(self._library.proto.event_pb2.Event(wall_time=time.time(), **fields))
        self._events.flush()

    def write_value(self, name: str, value: float, step: int) -> None:
        if self._is_writing():
            self._write(step=int(step), summary={"value": [{"tag": str(name), "simple_value": float(value)}]})

    def write_image(self, name: str, data: Mapping[Any, Any], step: int) -> None:
        """Each value of `data` is a batch of images, [batch, channels, height, width], with pixels from 0 to 255."""
        if self._is_writing():
            for batch in map(np.asarray, data.values()):
                for number, pixels in enumerate(batch.reshape(-1, *batch.shape[-3:])):
                    rgb = pixels.clip(0, 255).astype(np.uint8)[2::-1]  # CNTK's channels are blue, green, red.
                    self._write(step=int(step), summary=self._library.summary.image(f"{name}/image/{number}", rgb))

    def flush(self) -> None:
        """Every event is in the file already."""
        self._is_writing()

    def close(self) -> None:
        if self._is_writing():
            self._events.close()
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


def _graph_of(model: Any, graph: Any) -> Any:
    def name(node: Any) -> str:
        node = node.owner if isinstance(node, Variable) and node.is_output else node
        return f"{node.name}/{node.uid}" if node.name else str(node.uid)

    for node in depth_first_search(model, lambda _: True):
        if isinstance(node, Variable):
            graph.node.add(name=name(node), op=kind_of(node))
        else:
            graph.node.add(name=name(node), op=node.op_name, input=map(name, node.root_function.inputs))
    return graph
