"""Run a CNTK or ONNX model on a data file, and report its criteria where the data has labels."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cntk2onnx.cli._data import add_stream_flag, stream_aliases
from cntk2onnx.cli._options import positive
from cntk2onnx.cli._plugins import add_plugin_flag
from cntk2onnx.cli._session import add_device_flag, add_threads_flag, converted_session
from cntk2onnx.cli._terminal import printable, tell
from cntk2onnx.errors import Error

if TYPE_CHECKING:
    from cntk2onnx_runtime import Entry, Session
    from cntk2onnx_runtime.data import Batch, DataFile, Writer

DEFAULT_BATCH_SIZE = 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a CNTK model, or an ONNX file that convert wrote")
    parser.add_argument("data", metavar="DATA", help="an .npz, .npy or CNTK Text Format file")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write the outputs to an .npz, .npy, .ctf or .txt file; - prints them"
    )
    add_stream_flag(parser)
    parser.add_argument(
        "--outputs", metavar="NAME", nargs="+", action="extend", help="what to compute (default: the predictions)"
    )
    add_device_flag(parser)
    parser.add_argument(
        "--batch-size",
        metavar="N",
        type=positive,
        help=f"samples or sequences in each call (default: {DEFAULT_BATCH_SIZE})",
    )
    add_threads_flag(parser)
    add_plugin_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx_runtime.data import match_streams, open_data, open_writer
    from cntk2onnx_runtime.data.writing import TextWriter
    from cntk2onnx_runtime.independence import given_by_caller

    to_file = arguments.output not in (None, "-")
    if to_file:
        _refuse_overwriting(arguments.output, (arguments.model, arguments.data))
    aliases = stream_aliases(arguments)

    with contextlib.ExitStack() as stack:
        data = stack.enter_context(open_data(arguments.data))
        plan = _plan(arguments, data, aliases)
        signature = plan.session.signature
        inputs = given_by_caller(signature.inputs)
        streams = match_streams(data, inputs, {key: name for key, name in aliases.items() if key not in plan.unused})
        batch_size = arguments.batch_size or signature.batch_size or DEFAULT_BATCH_SIZE
        if signature.batch_size not in (None, batch_size):
            raise Error(f"{arguments.model} takes batches of {signature.batch_size} only; leave out --batch-size")

        prints = not to_file and bool(arguments.output or arguments.outputs or not plan.criteria)
        writer = TextWriter(sys.stdout.buffer, plan.results) if prints else None
        _run_batches(
            plan,
            data.read(inputs, streams, batch_size),
            stack.enter_context(open_writer(arguments.output, plan.results)) if to_file else writer,
            data.path,
            show_progress=sys.stderr.isatty() and not (prints and sys.stdout.isatty()),
        )
    sys.stdout.flush()
    if plan.criteria:
        print(_report(plan.criteria), file=sys.stderr if prints else sys.stdout)
        if not (to_file or prints):
            print("Add -o FILE to save the predictions, or -o - to print them.", file=sys.stderr)
    return 0


@dataclass
class _Criterion:
    """A loss or metric, added up over the file."""

    entry: Entry
    total: float = 0.0
    samples: int = 0

    def add(self, value: Any, label_samples: int) -> None:
        """As in CNTK, a criterion that the model sums over the batch counts as many samples as the labels have."""
        from cntk2onnx_runtime import PackedValue

        values = value.frames_of(0, len(value)) if isinstance(value, PackedValue) else value
        self.total += float(values.sum(dtype="float64"))
        self.samples += label_samples if self.entry.layout == "static" else len(values)


@dataclass(frozen=True)
class _Plan:
    session: Session
    results: list[Entry]
    criteria: list[_Criterion]
    labels: Collection[str] = ()
    """The ids of the label inputs."""
    unused: Collection[str] = ()
    """Names and ids of the model's labels that the chosen outputs do not need."""


def _plan(arguments: argparse.Namespace, data: DataFile, aliases: Mapping[str, str]) -> _Plan:
    from cntk2onnx.formats.load import is_onnx, read_model
    from cntk2onnx_runtime import Session
    from cntk2onnx_runtime.backend import import_onnxruntime
    from cntk2onnx_runtime.independence import given_by_caller

    import_onnxruntime()
    if is_onnx(arguments.model):
        session = Session(arguments.model, arguments.device, arguments.threads)
        return _Plan(session, _select(given_by_caller(session.signature.outputs), arguments.outputs), [])

    from cntk2onnx.export.options import Options
    from cntk2onnx.export.roles import find_roles

    root = read_model(arguments.model)
    roles = find_roles(root)
    outputs = arguments.outputs
    if roles.criteria and not outputs:
        offered = {*data.names, *aliases}
        if missing := [label.name or label.uid for label in roles.labels if not offered & {label.name, label.uid}]:
            tell(f"Criteria are left out: the data has no stream for {', '.join(missing)}.")
        else:
            outputs = list(dict.fromkeys(variable.uid for variable in (*roles.predictions, *roles.criteria)))
    session = converted_session(root, Options(outputs, sequences="packed"), arguments.device, arguments.threads)

    values = given_by_caller(session.signature.outputs)
    criteria = {variable.uid for variable in roles.criteria}
    results = [entry for entry in values if arguments.outputs or entry.id not in criteria]
    fed = {entry.id for entry in session.signature.inputs}
    return _Plan(
        session,
        results or values,
        [_Criterion(entry) for entry in values if entry.id in criteria],
        labels={label.uid for label in roles.labels},
        unused={key for label in roles.labels if label.uid not in fed for key in (label.name, label.uid)},
    )


def _select(entries: list[Entry], wanted: Sequence[str] | None) -> list[Entry]:
    from cntk2onnx_runtime.errors import quoted

    if not wanted:
        return entries
    known = {entry.id: entry for entry in entries} | {entry.name: entry for entry in entries}
    if unknown := [name for name in wanted if name not in known]:
        raise Error(f"the file has no output {quoted(unknown)}; it has {quoted(entry.name for entry in entries)}")
    return list({known[name].name: known[name] for name in wanted}.values())


def _run_batches(plan: _Plan, batches: Iterable[Batch], writer: Writer | None, path: str, show_progress: bool) -> None:
    from cntk2onnx_runtime import InputError, RunError

    inputs = [entry for entry in plan.session.signature.inputs if entry.role == "data" and entry.layout != "static"]
    counted = next((entry for entry in inputs if entry.id in plan.labels), inputs[0] if inputs else None)
    if show_progress:
        batches = _with_progress_bar(batches)
    for batch in batches:
        try:
            outputs = batch.run_on(plan.session)
        except (InputError, RunError) as error:
            raise Error(f"{path}, in the batch of sequences {batch.ids[0]} to {batch.ids[-1]}: {error}") from None
        for criterion in plan.criteria:
            criterion.add(outputs[criterion.entry.name], batch.sample_count(counted) if counted else 1)
        if writer:
            writer.write(batch.ids, outputs)


def _with_progress_bar(batches: Iterable[Batch]) -> Iterator[Batch]:
    from tqdm import tqdm

    with tqdm(total=1.0, leave=False, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        for batch in batches:
            yield batch
            bar.update(batch.progress - bar.n)


def _report(criteria: Sequence[_Criterion]) -> str:
    rows = [("criterion", "total", "samples", "per sample")]
    rows += [
        (
            printable(each.entry.name),
            f"{each.total:.10g}",
            str(each.samples),
            f"{each.total / max(each.samples, 1):.6g}",
        )
        for each in criteria
    ]
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{name:<{width}} {total:>16} {samples:>12} {mean:>12}" for name, total, samples, mean in rows)


def _refuse_overwriting(output: str, inputs: Sequence[str]) -> None:
    for path in inputs:
        if os.path.exists(output) and os.path.exists(path) and os.path.samefile(output, path):
            raise Error(f"the output {output} is the input {path}; choose another name")
