"""Seeded damage to model files and graphs, for the tests and for longer runs by hand."""

import math

import numpy as np

from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, AxisKind, GraphAxis
from cntk2onnx.graph.edit import new_function
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import FREE, Kind
from cntk2onnx.lowering.ops.registry import all_ops
from tests.plain_graphs import fed, stored

SIZES = (0, 1, 2, 3, 7, 1000, 10**6, 2**28, 2**31 - 1)
INTEGERS = (*SIZES, -1, -2, -3, -(2**31), 2**40, 2**63 - 1, 2**64 - 1)
REALS = (0.0, -1.0, 1.0, 0.5, 1e-300, 1e9, 1e300, math.nan, math.inf, -math.inf)
NAMES = ("", "x", "constant_0", "Add_0", "batch", "rng", "x_lengths", "\0", "a\nb", "名前", "../..", "n" * 5000)
AXES = (
    *map(GraphAxis.static, (0, 1, 2, 5, 31, -1, -2, -4, -33)),
    *map(GraphAxis, (AxisKind.ALL, AxisKind.OPERAND_SEQUENCE, AxisKind.UNKNOWN)),
    BATCH_AXIS,
    DEFAULT_SEQUENCE_AXIS,
)
DYNAMIC_AXES = (None, (), (BATCH_AXIS,), (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS), (BATCH_AXIS, GraphAxis.sequence("other")))
DTYPES = tuple(map(np.dtype, ("float16", "float32", "float64", "int8", "int16")))


def structure_of(content, root):
    """The positions in a file that do not hold weights."""
    keep = np.ones(len(content), bool)
    for variable in GraphIndex(root).variables:
        weights = b"" if variable.value is None else variable.value.tobytes()
        if len(weights) > 16 and (start := content.find(weights)) >= 0:
            keep[start : start + len(weights)] = False
    return np.flatnonzero(keep)


def damaged_bytes(content, places, random):
    place, data = int(random.choice(places)), bytearray(content)
    match random.randrange(20):
        case 0:
            return content[:place]
        case 1:
            return content.replace(*random.choice([(b"\n", b"\r\n"), (b"\r\n", b"\n"), (b"\r", b"\n")]))
        case 2:
            data[place : place + random.randrange(9)] = random.randbytes(random.randrange(9))
        case 3:
            data[place : place + 4] = random.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
        case _:
            # Small bytes are counts, sizes and op numbers. Most others are text, whose damage the readers catch.
            small = [p for p in map(int, random.choices(places, k=6)) if content[p] < 32]
            for place in small[: random.choice([1, 1, 1, 2, 4])] or [int(random.choice(places))]:
                data[place] = random.choice([data[place] ^ 1 << random.randrange(8), random.randrange(128)])
    return bytes(data)


def damage_graph(root, random):
    """Makes one change in place. The graph stays one that a reader could return."""
    index = GraphIndex(root)
    functions = [f for f in index.enclosing if f.op != "Combine"]
    leaves = [x for x in index.variables if x.kind in (Kind.INPUT, Kind.PARAMETER, Kind.CONSTANT)]
    primitives = [f for f in functions if f.block is None]
    configured = [f for f in primitives if f.attributes and f.op != "UserFunction"]  # A reader sets all of its own.
    choice = random.randrange(12)
    if choice < 5 and configured:
        attributes = random.choice(configured).attributes
        key = random.choice(list(attributes))
        if random.randrange(12):
            attributes[key] = _changed(attributes[key], random)
        else:
            del attributes[key]
    elif choice < 7 and (wired := [f for f in functions if f.inputs]):
        inputs = random.choice(wired).inputs
        inputs[random.randrange(len(inputs))] = random.choice(list(index.variables))
    elif choice == 7 and primitives:
        function = random.choice(primitives)
        function.inputs = _resized(function.inputs, list(index.variables), random)
    elif choice == 8 and primitives:
        random.choice(primitives).op = random.choice(sorted(all_ops().keys() - {"UserFunction"}))
    elif choice == 9:
        for variable in random.choices(list(index.variables), k=4):
            variable.name = random.choice(NAMES)
    elif leaves:
        _retype(random.choice(leaves), random)


def _resized(items, spare, random):
    return random.choice([items[:0], items[1:], items[:-1], type(items)([*items, random.choice(spare)])])


def _changed(value, random):
    if isinstance(value, tuple | list):
        if not value or not random.randrange(4):
            return _resized(value, value or [1], random)
        place = random.randrange(len(value))
        item = random.choice((*SIZES, -1, -3)) if isinstance(value, tuple) else _changed(value[place], random)
        return type(value)([*value[:place], item, *value[place + 1 :]])
    for kind, choices in ((bool, [not value]), (int, INTEGERS), (float, REALS), (str, NAMES), (GraphAxis, AXES)):
        if isinstance(value, kind):
            return random.choice(choices)
    return random.choice(DTYPES) if isinstance(value, np.dtype) else value


def _retype(leaf, random):
    choice = random.randrange(4)
    if choice == 0:
        leaf.dtype = random.choice(DTYPES)
    if leaf.value is not None:
        if choice == 1:
            leaf.value = np.full(leaf.shape, random.choice(REALS))
        elif choice > 1:
            leaf.shape = tuple(n if 0 <= n <= 1000 else 0 for n in _changed(leaf.shape, random))
        with np.errstate(all="ignore"):
            leaf.value = np.resize(leaf.value, leaf.shape).astype(leaf.dtype)
    elif choice == 1:
        leaf.dynamic_axes, leaf.is_sparse = random.choice(DYNAMIC_AXES), not random.randrange(3)
    elif choice > 1:
        leaf.shape = _changed(leaf.shape or (), random)


def random_use(example, random):
    """The op and about the attributes of a real function, on operands of any type."""
    attributes = dict(example.attributes)
    for key in random.sample(list(attributes), min(len(attributes), random.choice([0, 0, 1, 2]))):
        attributes[key] = _changed(attributes[key], random)
    common = _small_shape(random), random.choice(DYNAMIC_AXES[1:])
    inputs = []
    for real in example.inputs:
        shape = random.choice([common[0], _small_shape(random), real.shape or common[0]])
        axes = random.choice([common[1], common[1], random.choice(DYNAMIC_AXES)])
        if real.value is not None and random.randrange(4) and min(shape, default=0) >= 0:
            inputs.append(stored(np.full(shape, random.choice((1, 2, 3, *REALS[:4], math.nan))), real.kind))
        else:
            inputs.append(fed("", shape, axes))
    return new_function(example.op, inputs, attributes, outputs=len(example.outputs))


def _small_shape(random):
    return tuple(random.choice([1, 1, 2, 2, 3, 4, 4, 6, FREE]) for _ in range(random.randrange(5)))
