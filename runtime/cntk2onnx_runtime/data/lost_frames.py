"""Finds lines of Text Format whose stream name is mistyped or cut off, which would otherwise lose their frame.

Streams that a model does not read are skipped, and one of them may go on after those that it reads have ended, as a
translation outlasts its source. What tells such a stream from a mistyped name is that it shares a line with the stream
that it could be mistaken for.
"""

from __future__ import annotations

from collections.abc import Mapping
from difflib import SequenceMatcher
from operator import ne

import numpy as np

from cntk2onnx_runtime.data.text_block import TextBlock
from cntk2onnx_runtime.sparse import Array

_LEAST_LIKENESS = 0.75


def refuse_lost_frames(block: TextBlock, read: Mapping[str, Array], first_lines: Array, line_count: int) -> None:
    """`read` holds the fields of each stream that is read, and `first_lines` the first line of each sequence."""
    if not read or all(len(fields) == line_count for fields in read.values()):
        return
    field_lines = block.field_lines[: np.searchsorted(block.field_lines, line_count)]
    id_lines = block.id_lines[block.id_lines < line_count]
    if len(bare := id_lines[~_marked(field_lines, line_count)[id_lines]]):
        raise block.error(bare[0], "the line ends after its sequence id")

    skipped = np.flatnonzero(~_marked(np.concatenate(list(read.values())), len(field_lines)))
    skipped = skipped[~block.is_comment(skipped)]
    lines = field_lines[skipped]
    shares_line = {stream: _marked(field_lines[fields], line_count)[lines] for stream, fields in read.items()}
    if all(shared.all() for shared in shares_line.values()):
        return
    names, numbers = block.names_of(skipped)
    name_in_sequence = np.searchsorted(first_lines, lines, side="right") * len(names) + numbers
    stray, mistyped = np.ones(len(skipped), bool), np.zeros(len(skipped), bool)
    for stream, shared in shares_line.items():
        if not stream.isdigit() and len(unmarked := block.fields_holding(stream, skipped[~shared])):
            raise block.error(field_lines[unmarked[0]], f"the name of the stream {stream!r} has no '|' before it")
        apart = ~np.isin(name_in_sequence, name_in_sequence[shared])
        alike = [number for number in np.unique(numbers[apart]).tolist() if _are_alike(names[number], stream)]
        mistyped |= apart & np.isin(numbers, alike)
        stray &= apart
    if (wrong := stray | mistyped).any():
        place = wrong.argmax()
        missing = " or ".join(repr(stream) for stream, shared in shares_line.items() if not shared[place])
        name = names[numbers[place]]
        raise block.error(lines[place], f"the line has no stream {missing}, but {name!r}; is that mistyped or cut off?")


def _marked(places: Array, size: int) -> Array:
    marks = np.zeros(size, bool)
    marks[places] = True
    return marks


def _are_alike(name: str, stream: str) -> bool:
    name, stream = name.casefold(), stream.casefold()
    if name.startswith(stream) or stream.startswith(name):
        return True
    # One wrong or swapped letter is a large share of a short name, such as S1.
    if len(name) == len(stream) > 1 and (sum(map(ne, name, stream)) == 1 or sorted(name) == sorted(stream)):
        return True
    return SequenceMatcher(None, name, stream).ratio() >= _LEAST_LIKENESS
