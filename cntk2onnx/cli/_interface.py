"""Describes an ONNX model's inputs and outputs, and what its export left out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cntk2onnx.cli._terminal import printable, table

if TYPE_CHECKING:
    import onnx

    from cntk2onnx.export.roles import Roles

_LAYOUTS = {"frames": "a row per frame", "sequence": "padded", "packed": "packed", "uniform": "equally long sequences"}


def describe_interface(model: onnx.ModelProto) -> dict[str, Any]:
    """The tensors as the graph declares them, and the signature if the file has one. Plain data, for JSON."""
    import json

    from cntk2onnx_runtime.signature import METADATA_KEY, Signature

    stored = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    return {
        "inputs": [_tensor(value) for value in model.graph.input],
        "outputs": [_tensor(value) for value in model.graph.output],
        "signature": None if stored is None else json.loads(Signature.from_json(stored).to_json()),
    }


def _tensor(value: onnx.ValueInfoProto) -> dict[str, Any]:
    from cntk2onnx.backend.onnx_file import dtype_name

    declared = value.type.tensor_type
    return {
        "name": value.name,
        "dtype": dtype_name(declared.elem_type),
        "shape": [dim.dim_value or dim.dim_param or None for dim in declared.shape.dim],
    }


def interface_table(interface: Mapping[str, Any]) -> str:
    rows = []
    for side in ("inputs", "outputs"):
        entries = interface["signature"][side] if interface["signature"] else ()
        meanings = {name: _meaning(entry, part) for entry in entries for part, name in entry["tensors"].items()}
        rows += [
            (side[:-1], x["name"], x["dtype"] or "?", shape_text(x["shape"]), meanings.get(x["name"], ""))
            for x in interface[side]
        ]
    return table(rows)


def _meaning(entry: Mapping[str, Any], part: str) -> str:
    if part == "lengths":
        return "sequence lengths"
    words = (
        "" if entry["role"] in ("data", "value") else entry["role"].replace("_", " "),
        {"ids": "token ids", "sparse": f"sparse {part}"}.get(entry["encoding"], ""),
        _LAYOUTS.get(entry["layout"], ""),
    )
    return ", ".join(filter(None, words))


def shape_text(shape: Iterable[int | str | None] | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def dropped_names(roles: Roles | None) -> dict[str, list[str]]:
    """Nothing counts as dropped when the user chose the outputs."""
    criteria, labels = (roles.criteria, roles.labels) if roles else ([], [])
    return {"criteria": [x.name or x.uid for x in criteria], "labels": [x.name or x.uid for x in labels]}


def dropped_lines(dropped: Mapping[str, list[str]]) -> list[str]:
    titles = {"criteria": "losses and metrics", "labels": "label inputs"}
    return [f"Dropped {titles[kind]}: {printable(', '.join(names))}" for kind, names in dropped.items() if names]
