"""What work costs on ONNX Runtime's CPU provider. Costs only choose between forms that give the same result.

A time is given as the multiply-adds that a large float32 matrix product does meanwhile. Each entry says how to
measure it again; `conformance/benchmark/run.py` then shows whether a new value pays.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    # Loops

    elementwise_cell: int = 25
    """One cell of an op other than a product. Time an Add over rows of a few thousand cells inside a Scan."""
    cell_activations: int = 400
    """The activations of one hidden unit in the LSTM kernel. Time the kernel, and subtract its two products."""
    scan_step: int = 550_000
    """What a step of a Scan takes more than a step of a fused kernel. Time a tiny LSTM both ways."""
    lstm_lead: int = 350
    """What the LSTM kernel saves over a Scan on each hidden unit of each row. Time a wide LSTM both ways."""
    segment_start: int = 2_000_000
    """Starting one more segment of a ragged batch. Time equal against all-different lengths with as many frames."""
    sorting_segments: int = 32
    """Sorting and cutting a large batch takes as long as starting this many segments. Profile such a batch."""
    typical_rows: int = 8
    """The rows assumed in a step, or in a batch of images, where the choice is made before the batch is known."""
    table_saving: int = 2**15
    """The least work for each frame that a table of tokens must spare. Vary the embedding's width until it pays."""
    table_cells: int = 2**24
    """The most cells in all tables of a model. It is a budget: a table takes memory in every session."""

    # Memory

    cached_cells: int = 2**18
    """Cells that fit the cache at once: a core's L2 cache over 4 bytes."""
    uncached_cells: int = 2**20
    """Cells from which a learner is quicker on one slice of a parameter at a time. Time both on growing layers."""
    short_column: int = 128
    """Cells up to which an op may take a column one cell at a time. Time it against a Reshape on growing columns."""
    long_run: int = 16
    """Neighbouring cells from which a Transpose that keeps them together is the quicker one. Time both on images."""

    # Sparse data

    few_gathered_cells: int = 2**19
    """Gathered cells below which skipping unused slots saves less than it costs. Time both on growing batches."""
    slot_group: int = 32
    """Slots of a sparse row that are used or skipped together. Try powers of two on rows of uneven length."""
    wide_row: int = 32
    """Cells from which adding whole rows beats scattering each cell. Time both on growing rows."""
    wide_frame: int = 128
    """Cells from which a turn of a Loop for each sequence beats scattering its frames. Time both on growing frames."""

    # Products and convolutions

    wide_product: int = 512
    """Columns from which transposing the left factor once beats a fused transpose. Time both on growing widths."""
    int8_product: int = 2**18
    """Weights from which an integer product beats a float one, rounding included. Time both on growing matrices."""
    compared_window: int = 4
    """The widest pool whose gradient is quicker by comparing than by scattering. Time both on growing windows."""
    small_image: int = 36
    """The most places for which one product for the whole batch beats the Conv kernel. Time both on growing images."""
    few_maps: int = 4
    """The most maps for which the Conv kernel, which computes 8 or 16 at a time, is worth filling up otherwise."""
    block_padding: float = 1.5
    """How much filling up blocks of channels may grow the work before the plain Conv wins. Time both on odd widths."""
    patch_cell: int = 70
    """One shifted copy of one cell of an image. Profile the Gather of a convolution's kernel gradient."""
    tile_cell: int = 50
    """Moving one cell that a Winograd transform makes, besides its arithmetic. Profile the products of one."""
