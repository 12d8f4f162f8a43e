"""What an op knows beyond its operands, and what it tells the rest of the export."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cntk2onnx import core
from cntk2onnx.core import Dim, Node
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.model import GraphFunction

ORIGINS = "sequence_origins"
"""The id of the input that feeds `Context.origins`."""


@dataclass
class Context:
    """Shared by all ops of one export. An op inside a loop may be run several times, so entries are keyed by uid."""

    training: bool = False
    streaming: bool = False
    carrying: Collection[GraphFunction] = ()
    """When streaming, the functions that go on from the previous call. The others get whole sequences each time."""
    origins: Node | None = None
    """With start flags, the row that each sequence begins from, among the last call's states and then fresh ones."""
    mixes_batch: bool = False
    """Set by an op whose result for one sample can depend on the others."""
    folded: dict[Dim, tuple[Dim, int]] = field(default_factory=dict)
    """For a batch whose rows are parts of samples: the number of samples, and the number of rows that each fills."""
    equal_lengths: set[Node] = field(default_factory=set)
    """The lengths of sequences that were made from a static axis, and so are the same for all samples."""
    assigned: dict[str, Node] = field(default_factory=dict)
    """The value, without the axis of rows, that each assigned variable has after the call."""
    resumed: dict[str, Node] = field(default_factory=dict)
    """When streaming, the input that holds each delay's frames from the previous chunk."""
    suspended: dict[str, Node] = field(default_factory=dict)
    """The same after this chunk."""
    rng: Node = field(default_factory=lambda: core.leaf("rng", core.INT64, (2,)))
    """The input that holds the seed and the offset."""
    saved_rng: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The seed and offset that each drawing op was saved with."""
    rng_positions: dict[str, int] = field(default_factory=dict)
    """How many drawing ops came before each."""


@dataclass(frozen=True)
class Call:
    """One use of an op. `call["name"]` is an attribute that must be there."""

    uid: str
    attributes: Mapping[str, Any]
    context: Context
    input_ids: Sequence[str] = ()
    outputs: int = 1
    streams: bool = False
    """Whether this use goes on from the previous call."""

    def __getitem__(self, key: str) -> Any:
        if key not in self.attributes:
            raise GraphError(f"the attribute {key!r} is missing")
        return self.attributes[key]

    def __contains__(self, key: str) -> bool:
        return key in self.attributes

    def get(self, key: str, default: Any = None) -> Any:
        return self.attributes.get(key, default)
