"""Small ONNX files with a signature, built by hand so that the runtime is tested apart from the converter."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cntk2onnx_runtime.signature import METADATA_KEY, Entry, Signature

node = helper.make_node


def entry(name, layout, shape, encoding="dense", role="data", axis="time", dtype="float32", **more):
    tensors = {"dense": {"values": name}, "ids": {"indices": name}}.get(
        encoding, {"values": name, "indices": f"{name}_indices"}
    )
    if layout in ("sequence", "packed"):
        tensors["lengths"] = f"{axis}_lengths" if role == "data" else f"{name}_lengths"
    axis = None if layout in ("static", "batch") else axis
    return Entry(role, more.pop("id", f"{name}_id"), name, layout, encoding, tensors, shape, dtype, axis, **more)


def build(inputs, outputs, nodes, constants=None, **more):
    def declare(entries):
        types = {
            name: helper.np_dtype_to_tensor_dtype(np.dtype(each.dtype)) if key == "values" else TensorProto.INT64
            for each in entries
            for key, name in each.tensors.items()
        }
        return [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]

    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", declare(inputs), declare(outputs), initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    helper.set_model_props(model, {METADATA_KEY: Signature(tuple(inputs), tuple(outputs), **more).to_json()})
    return model


def doubler(layout, encoding="dense", shape=(4,), **more):
    """y = 2 x. For a sparse x, y is flat."""
    x = entry("x", layout, shape, encoding)
    y = entry("y", layout, shape if encoding == "dense" else (int(np.prod(shape)),), role="value")
    if encoding == "dense":
        nodes, constants = [node("Add", ["x", "x"], ["y"])], {}
    else:
        constants = {"table": 2 * np.eye(y.shape[0], dtype=np.float32)}
        nodes = [node("Gather", ["table", "x"], ["y"])]
    if encoding == "sparse":
        nodes = [
            node("Gather", ["table", "x_indices"], ["rows"]),
            node("Einsum", ["x", "rows"], ["y"], equation="...k,...kd->...d"),
        ]
    if "lengths" in x.tensors:
        nodes.append(node("Identity", ["time_lengths"], ["y_lengths"]))
    return build([x], [y], nodes, constants, **more)


def adder(first, second, second_axis="time", **more):
    """y = 2 a and z = 2 b, for inputs in the layouts `first` and `second`."""
    inputs = [entry("a", first, (2,)), entry("b", second, (2,), axis=second_axis, **more)]
    outputs = [entry("y", first, (2,), role="value"), entry("z", second, (2,), role="value", axis=second_axis)]
    nodes = [node("Add", [x.name, x.name], [y.name]) for x, y in zip(inputs, outputs, strict=True)]
    for x, y in zip(inputs, outputs, strict=True):
        if "lengths" in x.tensors:
            nodes.append(node("Identity", [x.tensors["lengths"]], [y.tensors["lengths"]]))
    return build(inputs, outputs, nodes)


def counter():
    """Adds x to an assigned total that starts at 10, and advances its random offset by 3 in each call."""
    inputs = [
        entry("x", "static", (1,)),
        entry("total", "static", (1,), role="state"),
        entry("rng", "static", (2,), role="rng", dtype="int64", initial=(7, 100)),
    ]
    outputs = [
        entry("y", "static", (1,), role="value"),
        entry("next_total", "static", (1,), role="state", id="total_id"),
        entry("next_rng", "static", (2,), role="rng", dtype="int64", id="rng_id"),
    ]
    nodes = [
        node("Add", ["total", "x"], ["y"]),
        node("Add", ["total", "x"], ["next_total"]),
        node("Add", ["rng", "step"], ["next_rng"]),
    ]
    return build(inputs, outputs, nodes, {"total": np.float32([10]), "step": np.int64([0, 3])})


def running_sum():
    """The streaming export of y[t] = y[t - 1] + x[t]."""
    inputs = [entry("x", "sequence", (2,)), entry("sum", "batch", (2,), role="state", recurrent=True)]
    outputs = [
        entry("y", "sequence", (2,), role="value"),
        entry("next_sum", "batch", (2,), role="state", id="sum_id", recurrent=True),
    ]
    nodes = [
        node("CumSum", ["x", "one"], ["sums"]),
        node("Unsqueeze", ["sum", "axes"], ["before"]),
        node("Add", ["sums", "before"], ["y"]),
        node("Identity", ["time_lengths"], ["y_lengths"]),
        node("Sub", ["time_lengths", "one"], ["last"]),
        node("Unsqueeze", ["last", "axes"], ["lasts"]),
        node("GatherND", ["y", "lasts"], ["next_sum"], batch_dims=1),
    ]
    constants = {"sum": np.zeros((1, 2), np.float32), "one": np.int64(1), "axes": np.int64([1])}
    return build(inputs, outputs, nodes, constants, streaming=True)


def portable_sum(encoding="dense", sequence_length=None, *, total=False, **more):
    """y[t] = y[t - 1] + x[t], in the `uniform` layout. With `total`, z is the last frame of y."""
    x = entry("x", "uniform", (2,), encoding, sequence_length=sequence_length)
    inputs, outputs = [x], [entry("y", "uniform", (2,), role="value")]
    nodes = {
        "dense": [node("Identity", ["x"], ["frames"])],
        "ids": [node("Gather", ["table", "x"], ["frames"])],
        "sparse": [
            node("Gather", ["table", "x_indices"], ["rows"]),
            node("Einsum", ["x", "rows"], ["frames"], equation="...k,...kd->...d"),
        ],
    }[encoding]
    nodes += [
        node("CumSum", ["frames", "one"], ["sums"]),
        node("Unsqueeze", ["sum", "axes"], ["before"]),
        node("Add", ["sums", "before"], ["y"]),
    ]
    constants = {"table": np.eye(2, dtype=np.float32), "one": np.int64(1), "last": np.int64(-1), "axes": np.int64([1])}
    if total:
        outputs.append(entry("z", "batch", (2,), role="value"))
        nodes.append(node("Gather", ["y", "last"], ["z"], axis=1))
    if more.get("streaming"):
        inputs.append(entry("sum", "batch", (2,), role="state", recurrent=True))
        outputs.append(entry("next_sum", "batch", (2,), role="state", id="sum_id", recurrent=True))
        nodes.append(node("Gather", ["y", "last"], ["next_sum"], axis=1))
    else:
        constants["sum"] = np.zeros((1, 2), np.float32)
    return build(inputs, outputs, nodes, constants, **more)
