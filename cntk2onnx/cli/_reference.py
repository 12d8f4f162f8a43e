"""Which nodes of a CNTK model the files given to `verify` hold values for."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cntk2onnx.errors import Error

if TYPE_CHECKING:
    from cntk2onnx.graph.model import GraphFunction
    from cntk2onnx_conformance.comparison import Row


@dataclass(frozen=True)
class ReferencedNodes:
    outputs: list[str]
    """The ids of all of them. Empty if the files hold none."""
    inner: list[Row]
    """Those that are not results of the model, operands first."""
    aliases: dict[str, str]
    files: dict[str, Path]


def expected_files(options: Sequence[str], names: Collection[str], predictions: Sequence[str]) -> dict[str, Path]:
    """The files of `--expected` by node. CNTK's write action ends a file's name with a dot and the node's name."""
    files = {}
    for option in options:
        node, _, path = option.partition("=")
        if not path or Path(option).is_file():
            fitting = sorted((name for name in names if option.endswith(f".{name}")), key=len)[-1:] or predictions
            if len(fitting) != 1:
                raise Error(f"say which node {option} holds: --expected NODE={option}")
            node, path = fitting[0], option
        if node in files:
            raise Error(f"--expected gives {node!r} two files")
        files[node] = Path(path)
    return files


def referenced_nodes(
    root: GraphFunction, streams: Sequence[str], aliases: Mapping[str, str], expected: Sequence[str]
) -> ReferencedNodes:
    """Names become ids here, because the exported file renames whatever is named twice."""
    from cntk2onnx.export.roles import find_roles
    from cntk2onnx.graph.index import GraphIndex
    from cntk2onnx.lowering.steps import Steps, components
    from cntk2onnx_conformance.comparison import Row

    index = GraphIndex(root)
    predictions = find_roles(root, index).predictions
    leaves = {key for x in index.variables if index.resolve(x).owner is None for key in (x.name, x.uid)}
    computed = {key for x in index.variables for key in (x.name, x.uid) if key} - leaves
    offered = {stream: stream for stream in streams if stream not in aliases.values()} | dict(aliases)
    streamed = {index.select(name): stream for name, stream in offered.items() if name in computed}
    written = expected_files(expected, computed, [x.uid for x in predictions])
    files = {index.select(name): path for name, path in written.items()}

    wanted = list({**streamed, **files})
    steps = Steps(index, wanted)
    in_order = components(steps.values(), lambda step: steps.producers(step.inputs))
    rank = {step.function: position for position, group in enumerate(in_order) for step in group}
    results = {*root.outputs, *predictions}
    inner = [(x, x.owner) for x in wanted if x not in results and x.owner]
    inner.sort(key=lambda pair: rank.get(index.resolve(pair[0]).owner or root, 0))
    return ReferencedNodes(
        [x.uid for x in wanted],
        [
            Row("node", x.uid, x.name, f.block.op_name if f.block else f.op, tuple(each.uid for each in f.inputs))
            for x, f in inner
        ],
        {name: stream for name, stream in aliases.items() if name not in computed}
        | {x.uid: stream for x, stream in streamed.items()},
        {x.uid: path for x, path in files.items()},
    )
