import os
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession, functions

import cntk2onnx
from cntk2onnx_runtime import InputError, Session, SetupError
from cntk2onnx_runtime.columns import InputColumn, OutputColumn
from cntk2onnx_runtime.spark import Scorer, score
from tests.doc_examples import run_examples
from tests.runtime import models

EXAMPLE = "conformance/cases/example/model.cntk"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    """Two executor processes. They have to fetch the model, as on a real cluster."""
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Spark needs Java, and there is none")
    folder = tmp_path_factory.mktemp("spark")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.executor.memory": "512m",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "5",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_HOSTNAME", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_DIRS", str(folder))
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")  # They start faster.
        session = SparkSession.builder.master("local-cluster[2,1,512]").config(map=settings).getOrCreate()
        yield session
        session.stop()


@pytest.fixture
def saved(tmp_path):
    def saved(model):
        (tmp_path / "a model.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "a model.onnx"

    return saved


def test_two_executors_give_the_results_of_a_session_and_load_the_model_once(spark, tmp_path, pytestconfig):
    path = tmp_path / "tagger.onnx"
    cntk2onnx.convert(pytestconfig.rootpath / EXAMPLE, path)
    session = Session(path)
    (words,), (tags,) = session.signature.inputs, session.signature.outputs
    random = np.random.default_rng(0)
    sentences = [random.integers(2, words.size, random.integers(1, 12)).tolist() for _ in range(60)]
    sentences[7] = sentences[30] = None
    frame = spark.createDataFrame(pa.table({"id": range(60), "words": sentences}))
    # Six keys leave some of the eight partitions empty.
    frame = frame.repartition(8, frame.id % 6)
    scored = score(frame, path, {words.name: "words"}, {tags.name: "tags"}, batch_size=3)
    path.unlink()

    assert scored.columns == ["id", "words", "tags"]
    found = sorted(scored.collect(), key=lambda row: row.id)
    assert [row.words for row in found] == sentences
    for row in found:
        if row.words is None:
            assert row.tags is None
        else:
            assert_allclose(row.tags, session.run({words.name: [row.words]})[tags.name][0], rtol=1e-5, atol=1e-6)

    @functions.arrow_udf("string")
    def loads(column: pa.Array) -> pa.Array:
        from cntk2onnx_runtime.spark import _worker_session

        return pa.array([f"{os.getcwd()} {_worker_session.cache_info().misses}"] * len(column))

    # Each executor has a folder of its own, and one worker that has stayed alive.
    workers = {row[0] for row in spark.range(8, numPartitions=8).select(loads("id")).collect()}
    assert [worker.split()[-1] for worker in workers] == ["1", "1"]


def test_the_manual(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = run_examples("spark.md")["tagged"].collect()
    assert sorted((row.id, np.shape(row.tags)) for row in rows) == [(1, (3, 3)), (2, (2, 3))]


def test_ml_vectors_and_a_file_that_changes(spark, saved):
    vectors = [Vectors.sparse(4, {3: 1.5}), Vectors.dense(1, 2, 3, 4), Vectors.sparse(4, {})]
    frame = spark.createDataFrame([(each, [each, each]) for each in vectors], ["a.b", "x"]).coalesce(1)
    frame = score(frame, saved(models.doubler("batch")), {"x": "a.b"}, {"y": "one.y"})
    path = saved(models.doubler("packed", "sparse"))
    frame = score(score(frame, path), path, outputs={"y": "again"})
    assert frame._jdf.queryExecution().executedPlan().toString().count("apply_model(") == 3
    for row, vector in zip(frame.collect(), vectors, strict=True):
        assert row["one.y"] == (2 * vector.toArray()).tolist()
        assert row.y == row.again == [row["one.y"]] * 2


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (models.doubler("batch", mixes_batch=True), {}, SetupError, "rest of its batch. Pass batch_size=1"),
        (models.counter(), {"batch_size": 1}, SetupError, "random or assigned state"),
        (models.doubler("batch", batch_size=2), {}, SetupError, "only batches of 2"),
        (models.doubler("batch"), {"batch_size": 0}, SetupError, "at least 1"),
        (models.doubler("batch"), {"inputs": {"x": "z"}}, InputError, "no column 'z' for input 'x'"),
        (models.doubler("batch"), {"inputs": {"w": "x"}}, InputError, "no input 'w'"),
        (models.doubler("batch"), {"inputs": {"x": "text"}}, InputError, "has the type string"),
        (models.doubler("batch"), {"outputs": {"y": "TEXT"}}, InputError, "column 'TEXT' already"),
        (models.doubler("packed"), {}, InputError, "takes a sequence of samples"),
    ],
)
def test_refusals_come_before_any_job(spark, saved, model, options, error, message):
    with pytest.raises(error, match=message):
        score(spark.createDataFrame([], "x array<float>, text string"), saved(model), **options)


def apply(model, rows, column_type=None, batch_size=2):
    """What a worker does, on a column that starts inside its buffers."""
    session = Session(model)
    column = pa.array([*rows[:1], *rows], column_type)[1:]
    source = InputColumn.of("c", column.type, session.signature.inputs[0])
    target = OutputColumn("y", session.signature.outputs[0], source.holds_sequences)
    return Scorer([source], [target], batch_size).apply(session, [column]).flatten()[0].to_pylist()


@pytest.mark.parametrize(
    ("model", "rows", "wanted"),
    [
        (models.doubler("batch", shape=(2, 1)), [[[1], [2]]], [[[2], [4]]]),
        (models.doubler("batch", shape=(2, 1)), [[1.0, 2.0]], [[[2], [4]]]),
        (models.doubler("batch", shape=()), [1.0, 2.0], [2, 4]),
        (models.doubler("frames", shape=()), [[1.0], [2.0, 3.0]], [[2], [4, 6]]),
        (models.doubler("packed", shape=(1,)), [[1.0], [2.0, 3.0]], [[[2]], [[4], [6]]]),
        (models.doubler("frames", shape=(2,)), [[1.0, 2.0]], [[2, 4]]),
        (models.doubler("frames", shape=(2,)), [[[1.0, 2.0]] * 2], [[[2, 4]] * 2]),
        (models.doubler("batch", "ids", (2,)), [1, 0], [[0, 2], [2, 0]]),
        (models.doubler("sequence", "sparse", (2,)), [[1, 0], [1]], [[[0, 2], [2, 0]], [[0, 2]]]),
        (models.doubler("batch", "sparse", (2,)), [[0.0, 3.0]], [[0, 6]]),
        (models.doubler("batch", "sparse", (2,)), [{"indices": [1], "values": [3.0]}], [[0, 6]]),
        (models.portable_sum("ids", batch_size=1), [[1], [0, 0]], [[[0, 1]], [[1, 0], [2, 0]]]),
        (models.doubler("static", shape=(None,)), [[1.0], [2.0, 3.0]], [[2], [4, 6]]),
    ],
)
def test_forms_of_columns(model, rows, wanted):
    assert apply(model, rows, batch_size=1) == wanted


@pytest.mark.parametrize(
    ("encoding", "rows", "message"),
    [
        ("dense", [[[1.0, 2.0]], []], "a sequence is empty"),
        ("dense", [[[1.0, None]]], "null inside"),
        ("dense", [[[1.0, 2.0], None]], "null inside"),
        ("dense", [[[1.0], [2.0, 3.0, 4.0]]], "differ in size"),
        ("dense", [[[1.0, 2.0, 3.0, 4.0]]], r"shape \(4,\), not \(2,\)"),
        ("ids", [[0, 2]], "index 2 is outside"),
        ("sparse", [[{"size": 3, "indices": [1], "values": [3.0]}]], "size 3, not 2"),
        ("sparse", [[{"indices": [0, 1], "values": [3.0]}, {"indices": [], "values": [3.0]}]], "one integer index"),
    ],
)
def test_bad_values(encoding, rows, message):
    with pytest.raises(InputError, match=message):
        apply(models.doubler("packed", encoding, (2,)), rows)


_FRAMES = st.lists(st.integers(-9, 9), min_size=2, max_size=2)


@given(st.lists(st.none() | st.lists(_FRAMES, min_size=1, max_size=4), max_size=9), st.integers(1, 4))
def test_each_row_gets_its_own_result(rows, batch_size):
    found = apply(models.running_sum(), rows, pa.list_(pa.list_(pa.float64())), batch_size)
    assert found == [row and np.cumsum(row, axis=0).tolist() for row in rows]
