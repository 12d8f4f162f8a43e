"""Runs core graphs on ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from cntk2onnx import core
from cntk2onnx.backend.loops.schedule import schedule_loops
from cntk2onnx.backend.serialize import to_onnx
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.node import Port
from cntk2onnx.core.target import ONNXRUNTIME


def compile_graph(leaves, outputs, fuse=True, target=ONNXRUNTIME):
    inputs = [Port(f"in{i}", leaf) for i, leaf in enumerate(leaves)]
    results = [Port(f"out{i}", node) for i, node in enumerate(schedule_loops(outputs, target, fuse=fuse))]
    model = to_onnx(inputs, results, {}, target)
    onnx.checker.check_model(model, full_check=True)
    return model


def quiet_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def runner(model):
    session = quiet_session(model)
    return lambda *arrays: session.run(None, {f"in{i}": np.asarray(a) for i, a in enumerate(arrays)})


def run(feed, outputs, fuse=True):
    return runner(compile_graph(feed, outputs, fuse))(*feed.values())


def op_types(model):
    """Every op in the graph and its subgraphs."""
    graphs, found = [model.graph], []
    for graph in graphs:
        for node in graph.node:
            found.append(node.op_type)
            graphs += [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]
    return found


def assert_gradients_match_differences(feed, output):
    """Compares each float64 leaf's gradient with a central difference along a random direction."""
    rng = np.random.default_rng(0)
    forward, arrays = runner(compile_graph(feed, [output])), list(feed.values())
    weights = rng.normal(size=forward(*arrays)[0].shape)
    sources = [leaf for leaf in feed if leaf.dtype == np.float64]
    slopes = run(feed, gradients(output, core.reshape(core.constant(weights), output.shape), sources))
    for source, slope in zip(sources, slopes, strict=True):
        direction = rng.normal(size=slope.shape)
        moved = [[a + step * direction if x is source else a for x, a in feed.items()] for step in (1e-6, -1e-6)]
        difference = np.sum((forward(*moved[0])[0] - forward(*moved[1])[0]) * weights) / 2e-6
        np.testing.assert_allclose(np.sum(slope * direction), difference, rtol=1e-6, atol=1e-8)
