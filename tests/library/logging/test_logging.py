import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.graph_pb2 import GraphDef

import cntk as C
from cntk._extras import extra
from tests.library.logging.scenarios import RECORDED, SCENARIOS, lines


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_printer_writes_the_lines_of_cntk(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert lines(*SCENARIOS[scenario]) == json.loads(Path(RECORDED).read_text())[scenario]


def test_a_custom_writer_gets_the_totals_before_and_after_its_minibatches():
    class Writer(C.logging.ProgressWriter):
        def __init__(self):
            super().__init__(2, 0, sys.maxsize, 0, sys.maxsize, 0)
            self.__disown__()
            self.reports = []

        def on_write_training_update(self, *spans):
            self.reports.append(spans)

    writer = Writer()
    for step, samples in enumerate([3, 0, 3, 3, 3]):
        writer.update_training(samples, 10.0 * step, None)
    assert writer.reports == [((0, 6), (0, 2), (0, 20), (0, 0)), ((6, 12), (2, 4), (20, 40), (0, 0))]


def model(name="x"):
    return C.plus(C.times(C.input_variable(2, name=name), C.parameter((2, 3), name="W")), 1, name="y")


def events_in(folder):
    """A record is its length, a checksum, the event and another checksum."""
    (path,) = folder.iterdir()
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def test_tensorboard_gets_figures_images_and_the_graph_without_a_flush(tmp_path):
    writer = C.logging.TensorBoardProgressWriter(freq=1, log_dir=tmp_path / "new", model=model())
    writer.update_training(4, 2.0, 1.0)
    writer.write_training_summary(2.0, 1.0)
    writer.update_test(2, 1.0)
    writer.write_test_summary(1.0)
    writer.write_value("my value", 7, 9)
    writer.write_image("digits", {None: np.zeros((1, 1, 4, 5))}, 3)
    _, graph, *figures, image = events_in(tmp_path / "new")
    assert [(event.step, x.tag, x.simple_value) for event in figures for x in event.summary.value] == [
        (1, "minibatch/avg_loss", 0.5),
        (1, "minibatch/avg_metric", 0.25),
        (1, "summary/avg_loss", 0.5),
        (1, "summary/avg_metric", 0.25),
        (1, "minibatch/test_avg_metric", 0.5),
        (9, "my value", 7),
    ]
    assert [(x.tag, x.image.height, x.image.width) for x in image.summary.value] == [("digits/image/0", 4, 5)]
    nodes = GraphDef.FromString(graph.graph_def).node
    assert [node.op for node in nodes] == ["Plus", "Times", "Input", "Parameter", "Constant"]
    assert {name for node in nodes for name in node.input} == {node.name for node in nodes[1:]}
    writer.close()
    with pytest.raises(RuntimeError, match="closed"):
        writer.write_value("late", 1, 1)


def test_only_the_first_worker_writes_for_tensorboard(tmp_path):
    C.logging.TensorBoardProgressWriter(log_dir=tmp_path, rank=1).write_value("loss", 1, 1)
    assert not list(tmp_path.iterdir())


def test_plot_lists_the_ops_and_draws_names_as_text(tmp_path):
    y = model('<b>"a"\\N</b>')
    product, one = y.root_function.inputs
    x, weights = product.owner.root_function.inputs
    assert C.logging.plot(y, tmp_path / "y.dot") == (
        f"Times({x.uid}, {weights.uid}) -> {product.uid};\n\nPlus({product.uid}, {one.uid}) -> {y.output.uid};\n"
    )
    drawing = (tmp_path / "y.dot").read_text()
    assert r'label="Input\n<b>\"a\"\\N</b>"' in drawing
    assert drawing.count("->") == 5
    with pytest.raises(ValueError, match=r"\.svg"):
        C.logging.plot(y, tmp_path / "y.gif")


def test_the_extras_load_only_when_they_are_used():
    script = "import sys, cntk; print(*{'cv2', 'tensorboardX', 'graphviz', 'scipy'} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()
    with pytest.raises(ImportError, match=r'pip install "cntk2onnx\[images\]"'):
        extra("a_module_that_is_not_installed", "images")
