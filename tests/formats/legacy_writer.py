"""Writes legacy model files for tests. Shapes given here are row-major; the file has them reversed."""

import struct

import numpy as np


def text(string):
    return (string + "\0").encode("utf-16-le")


def pack(layout, *values):
    return struct.pack("<" + layout, *values)


def shape(*sizes):
    return pack(f"I{len(sizes)}I", len(sizes), *reversed(sizes))


def flags(*values):
    return pack(f"Q{len(values)}?", len(values), *reversed(values))


def section(name, content):
    return text("B" + name) + content + text("E" + name)


def names(items):
    return pack("Q", len(items)) + b"".join(map(text, items))


class Network:
    """Nodes in the order they are added. Each method that adds one returns its name."""

    def __init__(self, version=31, dtype=np.float32):
        self.version = version
        self.dtype = np.dtype(dtype)
        self.nodes = []
        self.lists = {}

    def node(self, node_type, *inputs, payload=b"", name=None):
        name = name or f"n{len(self.nodes)}"
        self.nodes.append((node_type, name, payload, inputs))
        return name

    def since(self, version, content):
        return content if self.version >= version else b""

    def matrix(self, value):
        value = np.asarray(value, self.dtype)
        rows = value.shape[-1] if value.ndim else 1
        header = pack("Q", self.dtype.itemsize) + text("unnamed") + pack("iQQ", 0, rows, value.size // rows)
        return b"d" + section("MAT", header + value.tobytes())

    def input(self, name, *sizes, axis="", sparse=False):
        if self.version < 3:
            height, width, channels = (*sizes, 1, 1)[:3]
            payload = pack("5Q", np.prod(sizes), 0, width, height, channels)
        else:
            payload = pack("QQ", 0, 0) + shape(*sizes)
        payload += self.since(8, pack("I", 1) + text(axis)) + self.since(10, pack("f", 0))
        return self.node("SparseInputValue" if sparse else "InputValue", payload=payload, name=name)

    def parameter(self, value, name=None, learns=True):
        if self.version < 3:
            header = pack("?QQ", learns, *reversed(np.atleast_2d(value).shape))
        else:
            header = pack("f", learns) + shape(*np.shape(value))
        return self.node("LearnableParameter", payload=header + self.matrix(value), name=name)

    def times(self, left, right, output_rank=1, node_type="Times", name=None):
        payload = self.since(3, pack("Q", output_rank)) + self.since(12, pack("i", -1))
        return self.node(node_type, left, right, payload=payload, name=name)

    def delay(self, operand, *sizes, steps=1, initial=0.0, node_type="PastValue", name=None):
        stored = shape(*sizes) if self.version >= 4 else pack("QQ", np.prod(sizes), 0)
        payload = pack("i", steps) + stored + self.since(2, pack(self.dtype.char, initial))
        return self.node(node_type, operand, payload=payload, name=name)

    def slice(self, operand, begin, end, axis=1, stride=1):
        payload = self.since(22, pack("i", 1)) + pack("qq", begin, end - begin)
        payload += self.since(3, pack("i", axis)) + self.since(27, pack("i", stride))
        return self.node("Slice" if self.version >= 4 else "RowSlice", operand, payload=payload)

    def reduce(self, operand, operation, axis):
        payload = self.since(27, pack("i", 1)) + pack("i", axis) + text(operation) + self.since(24, pack("?", axis > 0))
        return self.node("ReduceElements", operand, payload=payload)

    def window(self, kernel, strides, maps=1, padded=(False,), hwc=False, shared=True, transpose=False):
        payload = shape(*kernel) + shape(maps) + shape(*strides) + flags(shared) + flags(*padded) + shape(0) + shape(0)
        payload += pack("iiQ", 0, not hwc, 0) + self.since(9, pack("?", transpose))
        return payload + self.since(20, shape(0)) + self.since(21, b"\0") + self.since(23, b"\0")

    def convolution(self, weights, x, *window, **options):
        payload = self.window(*window, **options) + b"\0" + self.since(18, shape(1))
        return self.node("Convolution", weights, x, payload=payload)

    def image_convolution(self, weights, image, kernel, strides, maps, padded, hwc):
        """The old convolution node, whose `kernel` and `strides` are a height and a width."""
        if self.version < 5:
            payload = pack("4QII?Q", *reversed(kernel), *reversed(strides), maps, not hwc, padded, 0)
        else:
            payload = self.window((1, *kernel), (1, *strides), maps, (padded,), hwc) + b"\1" + self.since(18, shape(1))
        return self.node("Convolution", weights, image, payload=payload)

    def image_pooling(self, node_type, image, window, strides, hwc):
        return self.node(node_type, image, payload=pack("IIQQQ", window[1], not hwc, window[0], *reversed(strides)))

    def to_bytes(self):
        precision = self.since(7, text({2: "half", 4: "float", 8: "double"}[self.dtype.itemsize]))
        nodes = b"".join(precision + text(kind) + text(name) + payload for kind, name, payload, _ in self.nodes)
        relations = b"".join(text(name) + names(inputs) for _, name, _, inputs in self.nodes)
        criteria = "Criteria" if self.version < 3 else "Criterion"
        kinds = ("Feature", "Label", criteria, "Eval", "Output")
        roots = b"".join(section(kind + "Nodes", names(self.lists.get(kind, []))) for kind in kinds)
        content = self.since(2, section("Version", pack("Q", self.version))) + pack("Q", len(self.nodes))
        content += section("NodeList", nodes) + section("Relation", relations) + section("RootNodes", roots)
        return section("CN", content)
