"""The domain cntk2onnx.sequences: ragged batches, packed end to end as [frames, ...] beside int64 lengths [batch].

Data moves only by gathering whole rows, which ONNX Runtime copies in parallel. Padding is gathered from an added row
of zeros: selecting it with Where is several times slower, and multiplying by a mask would let NaN through.
"""

from onnxscript import BOOL, INT64, script
from onnxscript import opset18 as op
from onnxscript.values import Opset

from cntk2onnx_custom_ops.library import DOMAINS, SEQUENCES
from cntk2onnx_custom_ops.tensor_types import Number

domain = Opset(SEQUENCES, DOMAINS[SEQUENCES])


@script(domain)
def Mask(lengths: INT64, time: INT64) -> BOOL:
    """Which cells of a padded [batch, time] grid hold a frame."""
    return op.Less(op.Range(0, time, 1), op.Unsqueeze(lengths, [1]))


@script(domain)
def Pack(padded: Number, lengths: INT64) -> Number:
    """[batch, time, ...] to [frames, ...]. The run fails unless each sequence has a length in [0, time]."""
    grid = op.Shape(padded, end=2)
    need_one_length_per_sequence = op.Reshape(Mask(lengths, op.Gather(grid, 1)), grid, allowzero=1)
    cells = op.Transpose(op.NonZero(need_one_length_per_sequence), perm=[1, 0])
    # A length out of range marks fewer cells than its magnitude. Unlike indices, shapes are checked on every device.
    expected = op.Concat(op.ReduceSum(op.Abs(lengths)), [2], axis=0)
    lengths_must_be_between_zero_and_time = op.Reshape(cells, expected, allowzero=1)
    return op.GatherND(padded, lengths_must_be_between_zero_and_time)


@script(domain)
def Unpack(packed: Number, lengths: INT64, time: INT64) -> Number:
    """[frames, ...] to [batch, time, ...], padded with zeros."""
    steps = op.Range(0, time, 1)
    column = op.Unsqueeze(lengths, [1])
    rows = op.Where(op.Less(steps, column), op.Add(op.CumSum(column, 0, exclusive=1), steps), -1)
    return op.Gather(op.Pad(packed, [0, 1], None, [0]), rows)


@script(domain)
def Starts(lengths: INT64) -> INT64:
    """The row at which each sequence starts."""
    return op.CumSum(lengths, 0, exclusive=1)


@script(domain)
def Owners(lengths: INT64) -> INT64:
    """The number of the sequence that each frame belongs to."""
    # Count the sequences that ended before a frame. The last one ends a row past the frames.
    frames = op.ReduceSum(lengths)
    ones = op.Expand(1, op.Shape(lengths))
    endings = op.ScatterElements(op.Expand(0, frames + 1), op.CumSum(lengths, 0), ones, reduction="add")
    return op.Slice(op.CumSum(endings, 0), [0], frames)


@script(domain)
def Pick(packed: Number, rows: INT64, lengths: INT64) -> Number:
    """One given row for each sequence, or zeros for an empty one."""
    # Padding the picked rows, not all frames, keeps the cost independent of the lengths.
    picked = op.Gather(packed, op.Compress(rows, op.Cast(lengths, to=BOOL.dtype), axis=0))
    has_frames = op.Sign(lengths)
    return op.Gather(op.Pad(picked, [1, 0], None, [0]), op.CumSum(has_frames, 0) * has_frames)


@script(domain)
def First(packed: Number, lengths: INT64) -> Number:
    """The first frame of each sequence, or zeros for an empty one."""
    return Pick(packed, Starts(lengths), lengths)


@script(domain)
def Last(packed: Number, lengths: INT64) -> Number:
    """The last frame of each sequence, or zeros for an empty one."""
    return Pick(packed, op.CumSum(lengths, 0) - 1, lengths)
