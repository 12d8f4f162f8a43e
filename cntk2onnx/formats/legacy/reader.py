"""Reads the binary format of BrainScript and NDL models, which came before the v2 format."""

from __future__ import annotations

import numpy as np

from cntk2onnx.errors import FormatError
from cntk2onnx.formats.legacy.mapping import build_graph
from cntk2onnx.formats.legacy.payloads import ALIASES, PRECISIONS, READERS, NodeRecord
from cntk2onnx.formats.legacy.stream import ByteReader
from cntk2onnx.graph.model import GraphFunction, Tag

NEWEST_VERSION = 31
"""What CNTK 2.7, the last release, writes."""

_ROOT_LISTS = {
    "FeatureNodes": Tag.FEATURE,
    "LabelNodes": Tag.LABEL,
    "CriterionNodes": Tag.CRITERION,
    "CriteriaNodes": Tag.CRITERION,
    "NodesReqMultiSeqHandling": None,
    "EvalNodes": Tag.EVALUATION,
    "OutputNodes": Tag.OUTPUT,
    "PairNodes": None,
}


def read(content: bytes | memoryview) -> GraphFunction:
    """The graph of a legacy file, in v2 ops. Each node's variable has the node's name as its uid."""
    stream = ByteReader(content)
    stream.expect("BCN")
    nodes = _read_nodes(stream, _read_version(stream))
    _read_inputs(stream, nodes)
    _read_tags(stream, nodes)
    stream.expect("ECN")
    _restore_variances(nodes)
    return build_graph(nodes)


def _read_version(stream: ByteReader) -> int:
    if not stream.accept("BVersion"):
        return 1
    version: int = stream.number("Q")
    if not 1 <= version <= NEWEST_VERSION:
        raise FormatError(f"the legacy model has version {version}, but CNTK wrote only 1 to {NEWEST_VERSION}")
    stream.expect("EVersion")
    return version


def _read_nodes(stream: ByteReader, version: int) -> dict[str, NodeRecord]:
    count = stream.count()
    stream.expect("BNodeList")
    file_dtype = stream.first_matrix_dtype() if version < 7 else None
    nodes: dict[str, NodeRecord] = {}
    stream.place = "the first node"
    for _ in range(count):
        dtype = PRECISIONS.get(stream.text()) if file_dtype is None else file_dtype
        if dtype is None:
            raise stream.error("the precision is not float, double or half")
        node_type, name = stream.text(), stream.text()
        node = NodeRecord(ALIASES.get(node_type, node_type), name, dtype, version)
        stream.place = f"node {name[:200]!r}"
        if node.type not in READERS:
            raise stream.error(f"{node_type[:200]!r} is no node type of CNTK")
        if nodes.setdefault(name, node) is not node:
            raise stream.error("two nodes have the same name")
        node.settings = READERS[node.type](stream, node)
        stream.place = f"what follows {stream.place}"
    stream.expect("ENodeList")
    return nodes


def _read_reference(stream: ByteReader, nodes: dict[str, NodeRecord]) -> NodeRecord:
    name = stream.text()
    if name not in nodes:
        raise stream.error(f"there is no node {name[:200]!r}")
    return nodes[name]


def _read_inputs(stream: ByteReader, nodes: dict[str, NodeRecord]) -> None:
    stream.place = "the list of connections"
    stream.expect("BRelation")
    listed: set[str] = set()
    for _ in nodes:
        node = _read_reference(stream, nodes)
        if node.name in listed:
            raise stream.error(f"node {node.name!r} is listed twice")
        listed.add(node.name)
        node.inputs = [_read_reference(stream, nodes).name for _ in range(stream.count())]
    stream.expect("ERelation")


def _read_tags(stream: ByteReader, nodes: dict[str, NodeRecord]) -> None:
    stream.place = "the lists of roots"
    stream.expect("BRootNodes")
    for section, tag in _ROOT_LISTS.items():
        if stream.accept("B" + section):
            for _ in range(stream.count()):
                node = _read_reference(stream, nodes)
                if tag:
                    node.tags.add(tag)
            stream.expect("E" + section)
    stream.expect("ERootNodes")


def _restore_variances(nodes: dict[str, NodeRecord]) -> None:
    """Before version 13, batch normalization kept the inverse deviation as its fifth input."""
    epsilons = {
        name: node.settings["epsilon"]
        for node in nodes.values()
        if node.type == "BatchNormalization" and node.version < 13
        for name in node.inputs[4:5]
        if nodes[name].type == "LearnableParameter"
    }
    for name, epsilon in epsilons.items():
        stored = nodes[name]
        # To undo 1 / sqrt(variance + epsilon), epsilon should be subtracted. CNTK adds it, so we do too.
        with np.errstate(all="ignore"):
            variance = 1 / np.maximum(np.square(stored.settings["value"]), 1e-30) + epsilon
        stored.settings["value"] = np.asarray(variance, stored.dtype)
