"""The description of its inputs and outputs that every exported file carries in its metadata."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args

from cntk2onnx_runtime.errors import SetupError

METADATA_KEY = "cntk2onnx.signature"
VERSION = 1

Role = Literal["data", "output_gradient", "value", "gradient", "state", "rng"]
Layout = Literal["static", "batch", "frames", "sequence", "packed", "uniform"]
Encoding = Literal["dense", "sparse", "ids"]


@dataclass(frozen=True)
class Entry:
    """One CNTK variable and the ONNX tensors that hold it. An input and an output that carry state share an id."""

    role: Role
    id: str
    name: str
    layout: Layout
    encoding: Encoding
    tensors: dict[str, str]
    """ONNX tensor names under the keys `values`, `indices` and `lengths`."""
    shape: tuple[int | None, ...]
    """The shape of one sample. None is a free dimension."""
    dtype: str
    axis: str | None = None
    """The sequence axis, in the layouts `frames`, `sequence`, `packed` and `uniform`."""
    recurrent: bool = False
    """State that belongs to one stream of chunks, a row per sequence. Left out, the sequences start anew."""
    initial: tuple[int, ...] | None = None
    """For the `rng` input, the seed and offset that the model was saved with."""
    sequence_length: int | None = None
    """The only length that its sequences can have, if the time axis was fixed."""
    reconciled_axes: tuple[str, ...] | None = None
    """Other input axes whose lengths this input's must equal, unless all of its own are 1."""
    whole: bool | None = None
    """True for an input of a streaming file that each call must give in full, such as the source of a decoder."""

    def __post_init__(self) -> None:
        if self.layout not in get_args(Layout) or self.encoding not in get_args(Encoding):
            raise ValueError(f"{self.name!r} has the unknown layout or encoding {self.layout!r}, {self.encoding!r}")

    @property
    def keeps_sequences(self) -> bool:
        """Whether the file tells its sequences apart, which it does not where each frame is just a row."""
        return self.layout in ("sequence", "packed", "uniform")

    @property
    def dynamic_rank(self) -> int:
        """How many dynamic axes the CNTK variable has: none, the batch axis, or a sequence axis as well."""
        return 0 if self.layout == "static" else 1 if self.layout == "batch" else 2

    @property
    def is_carried(self) -> bool:
        """Whether a session passes it from call to call, so that its caller neither feeds nor gets it."""
        return self.role in ("state", "rng")

    @property
    def size(self) -> int | None:
        """How many numbers a sample has, unless it has a free dimension."""
        return None if None in self.shape else math.prod(size or 0 for size in self.shape)

    def fits(self, sample_shape: tuple[int, ...]) -> bool:
        return len(sample_shape) == len(self.shape) and all(
            size > 0 if wanted is None else size == wanted
            for size, wanted in zip(sample_shape, self.shape, strict=True)
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Entry, ...]
    outputs: tuple[Entry, ...]
    mixes_batch: bool = False
    """Whether a sample's result can depend on the other samples of its batch."""
    batch_size: int | None = None
    """The only batch size that the file takes, if it was fixed."""
    streaming: bool = False
    version: int = VERSION

    def links(self, *, recurrent: bool) -> dict[str, str]:
        """For each input tensor of recurrent state, or of all other state, the output that holds its next value."""
        following = {(entry.role, entry.id): entry.tensors["values"] for entry in self.outputs}
        return {
            entry.tensors["values"]: following[entry.role, entry.id]
            for entry in self.inputs
            if entry.is_carried and entry.recurrent == recurrent and (entry.role, entry.id) in following
        }

    def to_json(self) -> str:
        return json.dumps(asdict(self, dict_factory=lambda items: {k: v for k, v in items if v is not None}))

    @staticmethod
    def of(model: Any) -> Signature:
        """That of an onnx.ModelProto which cntk2onnx exported."""
        return Signature.from_json({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])

    @staticmethod
    def from_json(text: str) -> Signature:
        try:
            stored = _known(Signature, json.loads(text))
            if stored["version"] <= VERSION:
                for side in ("inputs", "outputs"):
                    stored[side] = tuple(Entry(**_known(Entry, entry)) for entry in stored[side])
                return Signature(**stored)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise SetupError(f"the model's {METADATA_KEY} is damaged: {error!r}") from error
        raise SetupError(f"the model's signature has version {stored['version']}, which needs a newer cntk2onnx")


def _known(schema: type, stored: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add fields."""
    names = {field.name for field in fields(schema)}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items() if key in names}
