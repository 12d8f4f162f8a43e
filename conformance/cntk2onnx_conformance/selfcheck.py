"""What can be checked of an exported file with no reference: it loads, runs, and keeps a batch's sequences apart."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cntk2onnx_conformance.comparison import Row, Tolerance
from cntk2onnx_conformance.values import RecordedValue, fed_inputs, run_afresh, with_role
from cntk2onnx_runtime import Entry, InputError, RunError, Session, SetupError
from cntk2onnx_runtime.backend import Model
from cntk2onnx_runtime.made_up import made_up_batches


class SelfCheckError(ValueError):
    """The file does not run, or its results depend on padding or on the rest of the batch."""


_LOOSENESS = 10
"""Kernels round differently for each batch size, whereas a leak between sequences is gross."""
_OUT_OF_MEMORY = re.compile("bad.alloc|Failed to allocate memory|Cannot allocate memory|pthread_create failed")
"""ONNX Runtime has no exception class for it."""


def check(model: Model) -> str:
    """Returns a sentence on what was established. Raises SelfCheckError if the file is at fault, or MemoryError."""
    try:
        session = Session(model)
    except SetupError as error:
        _blame_memory(error)
        raise SelfCheckError(str(error)) from error
    signature, inputs = session.signature, fed_inputs(session)
    failure: Exception | None = None
    ran = False
    for batch, count in made_up_batches(signature):
        feed = {name: RecordedValue.of(value) for name, value in batch.items()}
        try:
            together = run_afresh(session, feed)
            ran = True
            if dirty := [name for name, value in together.items() if value.dirty_padding]:
                raise SelfCheckError(f"the padding of the output {dirty[0]!r} is not zero")
            if reason := _why_not_apart(session):
                return f"It loads and runs. Samples were not run alone, because {reason}."
            fault = _difference_when_alone(session, feed, together, count)
            if fault is None:
                return "It loads and runs, and a batch agrees with its samples run alone."
            if not _is_ill_conditioned(session, feed, together):
                raise SelfCheckError(f"a batch does not agree with its samples run alone: {fault}")
        except (InputError, RunError) as error:
            _blame_memory(error)
            failure = failure or error
    if ran:
        return "It loads and runs. Samples could not be compared with their batch on made-up data."
    if signature.mixes_batch or any(entry.size is None or entry.role != "data" for entry in inputs):
        return "It loads. It was not run, because made-up data does not have the sizes that it needs."
    raise SelfCheckError(f"the file loads but does not run: {failure}")


def _blame_memory(error: Exception) -> None:
    if isinstance(error.__cause__, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise MemoryError(str(error)) from error


def _why_not_apart(session: Session) -> str:
    signature = session.signature
    if signature.mixes_batch:
        return "the model mixes the samples of a batch"
    if signature.batch_size == 1:
        return "the file takes one at a time"
    if with_role(signature.inputs, "rng"):
        return "the model draws random numbers"
    return "the model takes no batch" if all(entry.layout == "static" for entry in fed_inputs(session)) else ""


def _batched_outputs(session: Session) -> list[Entry]:
    return [entry for entry in with_role(session.signature.outputs, "value", "gradient") if entry.layout != "static"]


def _sample(value: RecordedValue, index: int, copies: int = 1) -> RecordedValue:
    return value.take(np.full(copies, index))


def _difference_when_alone(
    session: Session, feed: Mapping[str, RecordedValue], together: Mapping[str, RecordedValue], count: int
) -> str | None:
    copies = session.signature.batch_size or 1
    batched = [entry.name for entry in fed_inputs(session) if entry.layout != "static"]
    for index in range(min(count, 3)):
        alone = run_afresh(session, {**feed, **{name: _sample(feed[name], index, copies) for name in batched}})
        for entry in _batched_outputs(session):
            ours, theirs = _sample(together[entry.name], index), _sample(alone[entry.name], 0)
            # A free dimension may be as long as the batch's longest sequence.
            padded_further = entry.size is None and ours.array.shape[1:] != theirs.array.shape[1:]
            if not padded_further and (fault := _difference(session, ours, theirs)):
                return f"output {entry.name!r}, sample {index} ({fault})"
    return None


def _is_ill_conditioned(
    session: Session, feed: Mapping[str, RecordedValue], together: Mapping[str, RecordedValue]
) -> bool:
    """Whether rounding can explain a difference. Near a tie, changing the inputs' last bits changes the results too."""
    nudged, rng = dict(feed), np.random.default_rng(0)
    for entry in fed_inputs(session):
        if entry.encoding != "ids":
            array = feed[entry.name].array
            noise = 1 + rng.uniform(0, 16, array.shape) * float(np.finfo(array.dtype).eps)
            nudged[entry.name] = replace(feed[entry.name], array=(array * noise).astype(array.dtype))
    results = run_afresh(session, nudged)
    return any(_difference(session, results[entry.name], together[entry.name]) for entry in _batched_outputs(session))


def _difference(session: Session, ours: RecordedValue, theirs: RecordedValue) -> str:
    signature = session.signature
    usual = Tolerance().for_reference(entry.dtype for entry in signature.inputs + signature.outputs)
    row = Row("output", "")
    row.add(ours, theirs, Tolerance(rtol=_LOOSENESS * usual.default_rtol))
    return row.fault.removeprefix("batch 0").lstrip(",: ")
