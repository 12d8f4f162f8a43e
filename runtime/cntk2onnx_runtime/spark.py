"""Applies an exported model to a Spark DataFrame. It needs the `spark` extra, on the executors too."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from pathlib import Path
from urllib.parse import urlparse

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import SparkContext, SparkFiles
from pyspark.sql import Column, DataFrame, functions, types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

from cntk2onnx_runtime.columns import InputColumn, OutputColumn
from cntk2onnx_runtime.errors import InputError, SetupError, quoted
from cntk2onnx_runtime.independence import given_by_caller, keeps_state, obstacle_to_batching
from cntk2onnx_runtime.session import Session
from cntk2onnx_runtime.signature import Entry, Signature

_RESULTS = "__cntk2onnx_results"
_shipping = threading.Lock()


def score(
    frame: DataFrame,
    model: str | os.PathLike[str],
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    *,
    batch_size: int = 64,
    device: str = "cpu",
    threads: int | None = 1,
) -> DataFrame:
    """`frame` with a new column for each output. A row with a null input gets null outputs.

    Args:
        model: An ONNX file on the driver. It is sent to the executors, and each Python worker loads it once.
        inputs: The column for each input. The default is the column with the input's name.
        outputs: The outputs to add, each with the name of its column. The default is all, under their own names.
        batch_size: Rows in each call of the model.
        threads: Threads of each call. Spark runs a task on every core already.
    """
    signature = Session(model).signature
    if signature.batch_size == 1:
        batch_size = min(batch_size, 1)
    _check_rows_are_independent(signature, batch_size)
    sources = _input_columns(frame, given_by_caller(signature.inputs), inputs or {})
    targets = _output_columns(frame, given_by_caller(signature.outputs), outputs, sources)
    if any(source.entry.size is None for source in sources):
        batch_size = 1  # The rows may differ in their free dimensions.
    shipped = _ship(frame.sparkSession.sparkContext, Path(model))
    scorer = Scorer(sources, targets, batch_size)

    def apply_model(*columns: pa.Array) -> pa.Array:
        return scorer.apply(_worker_session(shipped, device, threads), columns)

    udf = functions.arrow_udf(apply_model, from_arrow_type(scorer.type))  # type: ignore[attr-defined]
    results = udf(*(_plain(frame, source.name) for source in sources))
    added = {target.name: functions.col(_RESULTS)[target.name] for target in targets}
    return frame.withColumn(_RESULTS, results).withColumns(added).drop(_RESULTS)


@dataclass(frozen=True)
class Scorer:
    """What a worker does with the columns of some rows."""

    sources: list[InputColumn]
    targets: list[OutputColumn]
    batch_size: int

    @property
    def type(self) -> pa.StructType:
        return pa.struct([(target.name, target.type) for target in self.targets])

    def apply(self, session: Session, columns: Iterable[pa.Array]) -> pa.StructArray:
        columns = list(columns)
        present = reduce(pc.and_, (column.is_valid() for column in columns))
        columns = [column.filter(present) for column in columns]
        for source, column in zip(self.sources, columns, strict=True):
            source.check(column)
        parts = [pa.array([], self.type)]
        for start in range(0, len(columns[0]), self.batch_size):
            batch = zip(self.sources, (column.slice(start, self.batch_size) for column in columns), strict=True)
            results = session.run({source.entry.name: source.read(column) for source, column in batch})
            written = [target.write(results[target.entry.name]) for target in self.targets]
            parts.append(pa.StructArray.from_arrays(written, fields=list(self.type)))
        scored = pa.concat_arrays(parts)
        if len(scored) == len(present):
            return scored
        mask = present.to_numpy(zero_copy_only=False)
        return scored.take(pa.array(mask.cumsum() - 1, mask=~mask))


def _check_rows_are_independent(signature: Signature, batch_size: int) -> None:
    """Spark decides which rows meet in a batch and in what order, and may compute a partition twice."""
    if batch_size < 1:
        raise SetupError(f"batch_size must be at least 1, not {batch_size}")
    if keeps_state(signature):
        raise SetupError("the model carries random or assigned state, so its results would depend on the partitions")
    if signature.batch_size not in (None, 1):
        raise SetupError(f"the model takes only batches of {signature.batch_size}; convert it without --batch-size")
    if batch_size > 1 and (obstacle := obstacle_to_batching(signature)):
        raise SetupError(f"rows cannot share a batch, because {obstacle}. Pass batch_size=1 to score each row alone")


def _input_columns(frame: DataFrame, entries: list[Entry], chosen: Mapping[str, str]) -> list[InputColumn]:
    if not entries:
        raise SetupError("the model has no inputs")
    _check_names("input", chosen, entries)
    columns = []
    for entry in entries:
        name = chosen.get(entry.name, entry.name)
        if name not in frame.columns:
            raise InputError(f"no column {name!r} for input {entry.name!r}; the columns are {quoted(frame.columns)}")
        columns.append(InputColumn.of(name, to_arrow_type(frame.schema[name].dataType), entry))
    return columns


def _output_columns(
    frame: DataFrame, entries: list[Entry], chosen: Mapping[str, str] | None, sources: list[InputColumn]
) -> list[OutputColumn]:
    chosen = chosen or {entry.name: entry.name for entry in entries}
    _check_names("output", chosen, entries)
    taken = {name.lower() for name in frame.columns}  # Spark ignores case, and would replace the column.
    for name in chosen.values():
        if name.lower() in taken:
            raise InputError(f"there is a column {name!r} already; give the output another name in `outputs`")
        taken.add(name.lower())
    axes = {source.entry.axis for source in sources if source.holds_sequences}
    by_name = {entry.name: entry for entry in entries}
    return [
        OutputColumn(column, by_name[name], by_name[name].keeps_sequences or by_name[name].axis in axes)
        for name, column in chosen.items()
    ]


def _check_names(side: str, names: Iterable[str], entries: list[Entry]) -> None:
    known = [entry.name for entry in entries]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the model has no {side} {quoted(unknown)}; it has {quoted(known)}")


def _plain(frame: DataFrame, name: str) -> Column:
    """The column, with Spark ML's vectors as the structs that store them."""
    column, column_type = frame["`{}`".format(name.replace("`", "``"))], frame.schema[name].dataType
    if isinstance(column_type, types.ArrayType) and isinstance(column_type.elementType, types.UserDefinedType):
        return functions.transform(column, functions.unwrap_udt)
    return functions.unwrap_udt(column) if isinstance(column_type, types.UserDefinedType) else column


def _ship(context: SparkContext, model: Path) -> str:
    """Returns the model's path among Spark's files. Those cannot be replaced, so the name comes from the content."""
    files = [path for path in (model, Path(f"{model}.data")) if path.exists()]
    digest = hashlib.sha256(os.fsencode(model.name))
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    name = f"cntk2onnx-{digest.hexdigest()[:32]}.zip"
    with _shipping:
        if not any(urlparse(address).path.endswith(name) for address in context.listArchives):
            # Executors fetch it whenever they start. Spark removes this folder when the application ends.
            archive = Path(tempfile.mkdtemp(dir=SparkFiles.getRootDirectory()), name)
            with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
                for path in files:
                    packed.write(path, path.name)
            context.addArchive(os.fspath(archive))
    return f"{name}/{model.name}"


@lru_cache(maxsize=8)
def _worker_session(shipped: str, device: str, threads: int | None) -> Session:
    return Session(SparkFiles.get(shipped), device, threads)
