"""Whether an input may get another size than it was saved with, as that of a fully convolutional model may."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.idioms import RESHAPE_BATCH, RESHAPE_WITH_BATCH
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.pooling import UNKNOWN_SHAPE
from cntk2onnx.lowering.selection import Selection
from cntk2onnx.lowering.steps import Step
from cntk2onnx.lowering.translation import Translation

_GLOBAL_POOLING = ("GlobalAveragePooling", "GlobalMaxPooling")


def with_global_windows(selection: Selection) -> Selection:
    """CNTK saves a global pooling layer with the window that the saved size gave it. It must cover the new size."""
    if all(x.shape is None or x.shape == shape for x, shape in selection.shapes.items()):
        return selection
    found = {}
    for function, step in selection.steps().items():
        block = getattr(selection.index.enclosing.get(function), "block", None)
        if step.op == "Pooling" and block and block.op_name in _GLOBAL_POOLING:
            found[function] = replace(step, attributes={**step.attributes, "poolingWindowShape": UNKNOWN_SHAPE})
    return replace(selection, replaced={**selection.replaced, **found})


def check_other_sizes(selection: Selection, translate: Callable[[Selection], Translation]) -> None:
    """Most ops refuse a size that they were not made for. A few would take it, and give the cells another meaning."""
    saved = {
        x: tuple(n if n > 0 else m for n, m in zip(x.shape, shape, strict=True))
        for x, shape in selection.shapes.items()
        if x.shape is not None and len(x.shape) == len(shape) and x not in selection.cuts
    }
    resized = next((x for x in saved if saved[x] != selection.shapes[x]), None)
    if resized is None:
        return
    before = translate(replace(selection, shapes={**selection.shapes, **saved}))
    try:
        after = translate(selection)
        for step in after.steps.values():
            if _misreads(step, before, after):
                raise GraphError(f"{selection.index.describe(step.function)} was made for the saved size")
    except GraphError as error:
        name, shape = resized.name or resized.uid, selection.shapes[resized]
        raise GraphError(f"the shape {shape} does not fit {name!r}, which has {resized.shape}: {error}") from error


def _misreads(step: Step, before: Translation, after: Translation) -> bool:
    if step.op == "Convolution":  # Kernels that spanned the channels would now slide across them.
        kernels, old, new = *(before.values[x] for x in step.inputs), after.values[step.inputs[1]]
        return kernels.shape[-old.rank] == old.shape[0] != new.shape[0]
    if step.op == "Slice":  # Keras upsamples by cutting out each row that it knew of.
        x, y = step.inputs[0], step.function.outputs[0]
        sizes = zip(*(each.values[v].shape for each in (before, after) for v in (x, y)), strict=True)
        return any(isinstance(old, int) and old != new and cut == new_cut for old, cut, new, new_cut in sizes)
    if step.op not in ("Reshape", RESHAPE_BATCH, RESHAPE_WITH_BATCH):
        return False
    (old, old_result), (new, new_result) = (
        (each.values[step.inputs[0]], each.values[step.function.outputs[0]]) for each in (before, after)
    )
    if _has_samples(old_result, before) != _has_samples(new_result, after):
        return True
    if len(_sizes(new)) < new.rank:  # Keras gives an unpacked sequence the length that it knew.
        return len(_sizes(new_result)) == new_result.rank and _step_counts(before) != _step_counts(after)
    if _sizes(old) == _sizes(new) or not _has_samples(old, before) or not _has_samples(old_result, before):
        return False
    # New sizes may pass through, or be merged with their neighbours. They may not be poured into the old ones.
    is_poured = _only_merges(old, old_result) and not _only_merges(new, new_result)
    return is_poured or _sizes(old_result) == _sizes(new_result)


def _has_samples(x: Operand, translation: Translation) -> bool:
    return x.layout is not None and x.layout.batch is translation.boundary.batch


def _step_counts(translation: Translation) -> list[list[int]]:
    steps = (step for step in translation.steps.values() if step.op == "ToSequence")
    return [_sizes(translation.values[step.inputs[0]])[:1] for step in steps]


def _sizes(x: Operand) -> list[int]:
    return [n for n in x.shape if isinstance(n, int)]


def _only_merges(source: Operand, result: Operand) -> bool:
    return {1, *accumulate(_sizes(result), operator.mul)} <= {1, *accumulate(_sizes(source), operator.mul)}
