"""Text for the terminal. Names come from files, so their control characters are shown and never obeyed."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """One line, with whatever cannot be printed written as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(message: str) -> None:
    """Prints to standard error."""
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Left-aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long name must not pad every other row.
    widths = [min(max(map(_width, column)), 60) for column in zip(*cells, strict=True)]
    padded = ((cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join((indent + "  ".join(row)).rstrip() for row in padded)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
