import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import coo_matrix, csr_array, csr_matrix

import cntk2onnx
from cntk2onnx.execution.session import options_for
from cntk2onnx.export.options import Options
from cntk2onnx_runtime import InputError, OrtBackend, PackedValue, Session, SetupError
from cntk2onnx_runtime.backend import PROBE_MODEL
from cntk2onnx_runtime.signature import METADATA_KEY
from cntk2onnx_runtime.values import to_array
from tests.runtime import models

EYE = np.eye(4, dtype=np.float32)
IDS = [[3, 0, 2], [1]]
ONE_HOT = [EYE[ids] for ids in IDS]
PADDED = np.stack([ONE_HOT[0], np.pad(ONE_HOT[1], [(0, 2), (0, 0)], constant_values=np.nan)])
ENCODINGS = ["dense", "sparse", "ids"]
SEQUENCE_LAYOUTS = ["frames", "sequence", "packed"]
ALL_SEQUENCE_LAYOUTS = [*SEQUENCE_LAYOUTS, "uniform"]
HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


@cache
def doubler(*arguments, **options):
    return Session(models.doubler(*arguments, **options), threads=1)


def assert_doubled(result, sequences):
    assert isinstance(result, PackedValue)
    assert [each.tolist() for each in result] == [(2 * np.asarray(each)).tolist() for each in sequences]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layout", ALL_SEQUENCE_LAYOUTS)
def test_every_form_of_sequences(layout, encoding):
    unpacked = PackedValue.from_sequences(ONE_HOT)
    unpacked.unpack()
    forms = [
        ONE_HOT,
        tuple(ONE_HOT),
        [ONE_HOT[0], ONE_HOT[1][0]],
        [each.tolist() for each in ONE_HOT],
        [each.astype(int) for each in ONE_HOT],
        np.array(ONE_HOT, object),
        [csr_matrix(each) for each in ONE_HOT],
        [csr_matrix(each).todense() for each in ONE_HOT],
        [csr_array(ONE_HOT[0]), coo_matrix(ONE_HOT[1])],
        PackedValue.from_sequences(ONE_HOT),
        PackedValue(csr_matrix(np.concatenate(ONE_HOT)), [3, 1]),
        unpacked,
        (PADDED, [3, 1]),
        (np.concatenate([PADDED, PADDED], axis=1), np.int32([3, 1])),
    ]
    if encoding != "dense":
        forms += [IDS, [np.uint8(each) for each in IDS], (np.array([[3, 0, 2], [1, -1, 99]]), [3, 1])]
    for form in forms:
        assert_doubled(doubler(layout, encoding).run({"x": form})["y"], ONE_HOT)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layout", ["batch", "frames"])
def test_every_form_of_samples(layout, encoding):
    samples = ONE_HOT[0]
    forms = [
        samples,
        samples.astype(bool),
        list(samples),
        samples.tolist(),
        csr_matrix(samples),
        np.asfortranarray(samples),
    ]
    if layout == "batch":
        forms += [[csr_matrix(row) for row in samples], samples.astype(int), list(samples[:, None])]
    if encoding != "dense":
        forms += [IDS[0], np.int32(IDS[0])]
    for form in forms:
        result = doubler(layout, encoding).run({"x": form})["y"]
        assert isinstance(result, np.ndarray)
        assert_array_equal(result, 2 * samples)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_static_inputs(encoding):
    for form in [EYE[2], EYE[2].tolist(), csr_matrix(EYE[2]), *([] if encoding == "dense" else [2])]:
        assert_array_equal(doubler("static", encoding).run({"x": form})["y"], 2 * EYE[2], strict=True)


def test_an_array_lacks_the_outer_dynamic_axes_as_in_cntk():
    assert_doubled(doubler("packed").run({"x": EYE})["y"], [EYE])
    assert_doubled(doubler("packed").run({"x": list(EYE)})["y"], EYE[:, None])
    assert_doubled(doubler("packed").run({"x": [EYE[0], EYE]})["y"], [EYE[:1], EYE])
    assert_doubled(doubler("frames").run({"x": np.stack([EYE, -EYE])})["y"], [EYE, -EYE])
    assert_array_equal(doubler("batch").run({"x": EYE[1]})["y"], 2 * EYE[1:2], strict=True)


@pytest.mark.parametrize("layout", SEQUENCE_LAYOUTS)
@pytest.mark.parametrize("shape", [(), (1,)])
def test_samples_of_one_number_need_no_axis(layout, shape):
    sequences = [[1.0], [2.0, 3.0]]
    result = doubler(layout, shape=shape).run({"x": sequences})["y"]
    assert_doubled(result, [np.reshape(each, (-1, *shape)) for each in sequences])


@pytest.mark.parametrize("encoding", ["dense", "sparse"])
def test_sparse_samples_of_several_axes(encoding):
    samples = np.arange(12.0).reshape(2, 2, 3) % 5
    for matrix in (samples.reshape(2, 6), samples.reshape(4, 3)):
        result = doubler("packed", encoding, (2, 3)).run({"x": [csr_matrix(matrix)]})["y"]
        assert_array_equal(result[0].reshape(2, 2, 3), 2 * samples)


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=5),
    st.sampled_from(ALL_SEQUENCE_LAYOUTS),
    st.sampled_from(["dense", "sparse"]),
    st.sampled_from([np.asarray, csr_matrix]),
)
def test_any_batch_of_partly_empty_rows(lengths, layout, encoding, form):
    random = np.random.default_rng(lengths)
    sequences = [random.integers(-3, 4, (length, 4)) * (random.random((length, 4)) < 0.3) * 1.0 for length in lengths]
    assert_doubled(doubler(layout, encoding).run({"x": [form(each) for each in sequences]})["y"], sequences)


def test_inputs_by_id_and_lengths_by_tensor_name():
    assert_doubled(doubler("packed").run({"x_id": ONE_HOT})["y"], ONE_HOT)
    assert_doubled(doubler("sequence").run({"x": PADDED, "time_lengths": [3, 1]})["y"], ONE_HOT)
    assert_doubled(doubler("packed", "ids").run({"x": np.int64([3, 0, 2, 1]), "time_lengths": [3, 1]})["y"], ONE_HOT)


@pytest.mark.parametrize("layout", SEQUENCE_LAYOUTS)
def test_one_model_feeds_the_next_without_a_copy(layout):
    fed = []

    class Spy(OrtBackend):
        def run(self, tensors, resident=()):
            fed.append(tensors["x"])
            return super().run(tensors, resident)

    first = doubler(layout).run({"x": ONE_HOT})["y"]
    second = Session.from_backend(Spy(models.doubler(layout))).run({"x": first})["y"]
    assert np.shares_memory(fed[0], first[0])
    assert first.is_packed
    assert_doubled(second, first)


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (("batch",), np.zeros((2, 3)), r"'x' got an array of float64 with shape \(2, 3\).*takes \[batch, 4\] float32"),
        (("batch",), np.zeros((2, 3, 4)), "number of axes"),
        (("batch",), np.zeros((0, 4)), "batch is empty"),
        (("batch",), [], "batch is empty"),
        (("batch",), None, "NoneType"),
        (("batch",), [["a"] * 4], "cannot be converted"),
        (("batch",), EYE * 1j, "complex64 cannot be converted"),
        (("batch",), [[1, 2, 3, 4], [1]], "'x' got a list of 2"),
        (("batch",), [0, 1, 2], "shape"),
        (("batch",), PackedValue(EYE, [4]), "no sequence axis"),
        (("batch", "sparse"), csr_matrix(np.eye(5)), "5 wide, not 4"),
        (("batch", "sparse"), csr_matrix(([1.0], [7], [0, 1]), shape=(1, 4)), "index 7 is outside 0 to 3"),
        (("batch", "ids"), EYE * 2, "row 0 is not one-hot"),
        (("batch", "ids"), np.float32([[0, 1, 0, 0], [0, 0, 0, 0]]), "row 1 is not one-hot"),
        (("packed", "ids"), [[1, 4]], "index 4 is outside 0 to 3"),
        (("packed", "sparse"), [[1], [-1]], "index -1 is outside 0 to 3"),
        (("packed", "sparse"), EYE.astype(int), "could be token ids, or samples"),
        (("packed", "ids"), [[0, 1, 0, 0]], "could be token ids, or samples"),
        (("packed", "ids"), [[1], []], "sequence 1 is empty"),
        (("packed",), [EYE[:0], EYE], "sequence 0 is empty"),
        (("packed",), [EYE, np.eye(3)], "'x' got a list of 2"),
        (("packed",), [csr_matrix(EYE), csr_matrix(np.eye(3))], "different widths"),
        (("packed",), [csr_matrix(EYE), EYE], "sparse and dense"),
        (("packed",), PackedValue(EYE[:0], []), "batch is empty"),
        (("sequence",), np.zeros((2, 0, 4)), "sequence 0 is empty"),
        (("sequence",), (PADDED, [4, 1]), "does not fit 2 sequences"),
        (("sequence",), (PADDED, [3]), "does not fit 1 sequences"),
        (("static",), EYE, r"a sample has shape \(4, 4\)"),
    ],
)
def test_bad_values_are_named_before_the_call(model, value, message):
    with pytest.raises(InputError, match=message):
        doubler(*model).check({"x": value})


@pytest.mark.parametrize(
    ("layouts", "inputs", "message"),
    [
        (("batch", "batch"), {"a": np.ones((1, 2))}, "no value for input 'b'; the model takes 'a', 'b'"),
        (("batch", "batch"), {"a": 0, "c": 0}, "unknown input 'c' and no value for input 'b'"),
        (("batch", "batch"), np.ones((1, 2)), "a dictionary with the keys 'a', 'b'"),
        (
            ("batch", "packed"),
            {"a": np.ones((1, 2)), "b": np.ones((2, 3, 2))},
            "'b' got a batch of 2, but 'a' got .* 1",
        ),
        (("frames", "frames"), {"a": np.ones((1, 2)), "b": np.ones((3, 2))}, "'b' got 3 frames, but 'a' got 1"),
        (
            ("packed", "packed"),
            {"a": PackedValue(np.ones((3, 2)), [1, 2]), "b": PackedValue(np.ones((3, 2)), [2, 1])},
            r"'b' got sequences of lengths \[2 1\], but it shares its axis with 'a'",
        ),
    ],
)
def test_inputs_must_agree(layouts, inputs, message):
    with pytest.raises(InputError, match=message):
        Session(models.adder(*layouts)).run(inputs)


def test_each_axis_has_its_own_lengths():
    sequences = [np.ones((1, 2)), np.ones((3, 2))]
    outputs = Session(models.adder("frames", "frames", "other")).run({"a": np.ones((5, 2)), "b": sequences})
    assert outputs["y"].shape == (5, 2)
    assert_doubled(outputs["z"], sequences)


def test_fixed_batch_size_and_free_dimensions():
    with pytest.raises(InputError, match="exported for a batch of 2"):
        doubler("batch", batch_size=2).run({"x": EYE})
    assert doubler("batch", shape=(None, 2)).run({"x": np.ones((1, 7, 2))})["y"].shape == (1, 7, 2)


def test_many_threads():
    def call(seed):
        sequences = [np.full((1 + seed % 5, 4), seed), np.full((2, 4), -seed)]
        assert_doubled(doubler("sequence").run({"x": sequences})["y"], sequences)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(call, range(200)))) == 200


def test_state_is_carried_and_no_thread_loses_an_update():
    session = Session(models.counter())
    with ThreadPoolExecutor(8) as pool:
        totals = pool.map(lambda _: session.run({"x": [1]})["y"].item(), range(200))
    assert sorted(totals) == list(range(11, 211))
    assert {name: value.tolist() for name, value in session.save_state().items()} == {"total": [210], "rng": [7, 700]}


def test_state_is_saved_and_restored(tmp_path):
    session, other = Session(models.counter()), Session(models.counter())
    session.run({"x": [5]})
    np.savez(tmp_path / "state.npz", **session.save_state())
    with np.load(tmp_path / "state.npz") as state:
        other.restore_state(state)
    for bad, message in [({"totl": [0]}, "no state 'totl'"), ({"total": [0, 0]}, "'total' got a list of 2")]:
        with pytest.raises(InputError, match=message):
            other.restore_state(bad)
    assert other.run({"x": [1]}) == {"y": [16]}
    other.restore_state({})
    assert other.run({"x": [1]}) == {"y": [11]}
    assert other.save_state()["rng"].tolist() == [7, 103]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=4))
def test_chunks_give_the_result_of_whole_sequences(sizes):
    stream = Session(models.running_sum()).stream()
    chunks = [[np.random.default_rng(size).integers(0, 9, (length, 2)) for length in size] for size in sizes]
    results = [stream.feed({"x": chunk})["y"] for chunk in chunks]
    for row in range(2):
        whole = np.concatenate([chunk[row] for chunk in chunks])
        assert_array_equal(np.concatenate([result[row] for result in results]), whole.cumsum(0))


def test_only_a_stream_carries_recurrent_state():
    session, chunk = Session(models.running_sum()), {"x": np.ones((1, 2))}
    stream = session.stream()
    assert [stream.feed(chunk)["y"][0][0, 0] for _ in range(2)] == [1, 2]
    assert [session.run(chunk)["y"][0][0, 0] for _ in range(2)] == [1, 1]
    with pytest.raises(InputError, match="holds 1 sequences and got 3"):
        stream.feed({"x": np.ones((3, 1, 2))})
    stream.reset()
    assert stream.feed(chunk)["y"][0][0, 0] == 1
    with pytest.raises(SetupError, match="--streaming"):
        doubler("packed").stream()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    try:
        Session(models.doubler("batch"), request.param)
    except SetupError:
        pytest.skip("needs a GPU")
    return request.param


@pytest.mark.parametrize("layout", SEQUENCE_LAYOUTS)
def test_values_stay_on_the_device(device, layout):
    session = Session(models.doubler(layout), device)
    kept = session.run({"x": ONE_HOT}, keep_on_device=True)["y"]
    result = session.run({"x": kept})["y"]
    assert [part.device_name() for part in kept.held() if part is not None] == [device]
    assert_doubled(result, [2 * each for each in ONE_HOT])
    assert_doubled(kept, ONE_HOT)


def test_state_works_with_values_on_the_device(device):
    session = Session(models.counter(), device)
    kept = session.run({"x": [1]}, keep_on_device=True)["y"]
    assert session.run({"x": kept}, keep_on_device=True)["y"].numpy() == [22]
    assert session.save_state()["total"] == [22]


@pytest.mark.skipif(HAS_CUDA, reason="needs a build without CUDA")
def test_cuda_never_falls_back_to_the_cpu(monkeypatch):
    with pytest.raises(SetupError, match=r"CPU only.*cntk2onnx\[gpu\]"):
        Session(models.doubler("batch"), "cuda")

    # The GPU build lists CUDA even where it cannot use it.
    asked, create = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda model, _, providers, **__: asked.extend(providers) or create(model)
    )
    with pytest.raises(SetupError, match="cuda:1: ONNX Runtime found no such GPU"):
        Session(models.doubler("batch"), "cuda:1")
    assert asked[0] == ("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})


def test_a_gpu_that_cannot_run_is_found_on_opening(monkeypatch):
    class WithoutCudnn:
        def __init__(self, *_, **__):
            self.get_providers = lambda: ["CUDAExecutionProvider"]

        def run(self, *_):
            raise RuntimeError("dlopen failed for libcudnn.so")

    trial = onnxruntime.InferenceSession(PROBE_MODEL, providers=["CPUExecutionProvider"])
    assert trial.run(None, {"x": np.float32([[[2]]])})[0] == 8
    assert [node.op_type for node in onnx.load_from_string(PROBE_MODEL).graph.node] == ["AveragePool", "MatMul", "Mul"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(onnxruntime, "InferenceSession", WithoutCudnn)
    with pytest.raises(SetupError, match=r"cuda:77: cuDNN is missing.*libcudnn\.so"):
        Session(models.doubler("batch"), "cuda:77")


def test_a_cpu_session_copies_a_result_from_a_gpu():
    on_gpu = SimpleNamespace(
        device_name=lambda: "cuda", shape=lambda: [4, 4], data_type=lambda: "tensor(float)", numpy=EYE.copy
    )
    for keep in (False, True):
        assert_array_equal(to_array(doubler("batch").run({"x": on_gpu}, keep_on_device=keep)["y"]), 2 * EYE)


def test_a_cntk_model_is_converted_for_its_device(monkeypatch):
    monkeypatch.setattr("cntk2onnx.execution.session.check_device", lambda device: None)
    asked = [("cpu", {}), ("cuda:1", {}), ("cuda", {"opset": 12}), ("cuda", {"target": "onnxruntime"})]
    targets = [options_for(device, Options(**more)).resolved_target().name for device, more in asked]
    assert targets == ["onnxruntime", "cuda", "portable", "onnxruntime"]


def test_models_load_from_paths_and_bytes(tmp_path):
    path = tmp_path / "модель.onnx"
    path.write_bytes(models.doubler("batch").SerializeToString())
    for source in (path, str(path), path.read_bytes()):
        assert_array_equal(Session(source).run({"x": EYE})["y"], 2 * EYE)


def test_a_cntk_model_loads_from_bytes(pytestconfig):
    path, feed = pytestconfig.rootpath / "conformance/cases/example/model.cntk", {"words": [[3, 1, 4]]}
    sources = (path, path.read_bytes(), bytearray(cntk2onnx.convert(path).SerializeToString()))
    first, *others = (cntk2onnx.Session(source).run(feed)["tags"][0].tolist() for source in sources)
    assert others == [first, first]


def test_what_cannot_be_loaded(tmp_path, monkeypatch):
    model = models.doubler("batch")
    with pytest.raises(FileNotFoundError):
        Session(tmp_path / "missing.onnx")
    with pytest.raises(SetupError, match="cannot load"):
        Session(b"not a model")
    with pytest.raises(SetupError, match="unknown device 'gpu'"):
        Session(model, "gpu")
    signature = model.metadata_props[0].value
    for text, message in [
        ("{", "damaged"),
        ('{"version": 1, "inputs": [{}], "outputs": []}', "damaged"),
        (signature.replace('"version": 1', '"version": 2'), "newer"),
        (signature.replace('"batch"', '"tiled"'), "unknown layout"),
    ]:
        model.metadata_props[0].value = text
        with pytest.raises(SetupError, match=message):
            Session(model)
    del model.metadata_props[:]
    with pytest.raises(SetupError, match=f"no {METADATA_KEY}"):
        Session(model)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SetupError, match=r"cntk2onnx\[cpu\].*cntk2onnx\[gpu\]"):
        Session(model)


def test_imports_are_light_and_telemetry_is_off_before_onnxruntime_loads():
    script = """if True:
        import os, sys, types
        from cntk2onnx_runtime import Session, backend, data, files, signature
        assert not {"onnx", "onnxruntime", "scipy"} & set(sys.modules)
        calls = []
        sys.modules["onnxruntime"] = types.SimpleNamespace(disable_telemetry_events=lambda: calls.append("off"))
        os.environ["ORT_DISABLE_TELEMETRY"] = "0"
        backend.import_onnxruntime()
        assert (os.environ.pop("ORT_DISABLE_TELEMETRY"), calls) == ("0", [])
        backend.import_onnxruntime()
        assert (os.environ["ORT_DISABLE_TELEMETRY"], calls) == ("1", ["off"])
    """
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
