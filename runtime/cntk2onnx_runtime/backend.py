"""The one place that talks to ONNX Runtime."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import numpy as np

from cntk2onnx_runtime.errors import RunError, SetupError
from cntk2onnx_runtime.signature import METADATA_KEY, Signature
from cntk2onnx_runtime.values import is_resident

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_LOG_ONLY_FATAL = 4  # Errors reach the caller as exceptions.
PROBE_MODEL = bytes.fromhex(
    "08073a88010a2a0a0178120170220b41766572616765506f6f6c2a130a0c6b65726e656c5f73686170654001a001073a000a130a01700a01"
    "7812016d22064d61744d756c3a000a100a016d0a017812017922034d756c3a001201675a170a017812120a100801120c0a0208010a020801"
    "0a02080162170a017912120a100801120c0a0208010a0208010a02080142040a00100d"
)
"""Mul(MatMul(AveragePool(x), x), x), which uses ONNX Runtime's own kernels, cuBLAS and cuDNN.

It is stored as bytes because this package does not depend on `onnx`.
"""


class Serializable(Protocol):
    def SerializeToString(self) -> bytes: ...


Model = str | os.PathLike[str] | bytes | bytearray | memoryview | Serializable


class Backend(Protocol):
    """What a Session runs: tensors in, tensors out, both by their ONNX names. It must be safe from many threads."""

    @property
    def signature(self) -> Signature: ...

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> Mapping[str, Any]:
        """Returns every output. Those named in `resident` may come back as OrtValues, and be fed again as such."""


def import_onnxruntime() -> Any:
    """ONNX Runtime, with its telemetry off unless the user has decided otherwise."""
    decided = "ORT_DISABLE_TELEMETRY" in os.environ
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise SetupError(
            f'running a model needs ONNX Runtime ({error}). Install one of the two: pip install "cntk2onnx[cpu]", '
            'or for CUDA pip install "cntk2onnx[gpu]"'
        ) from error
    if not decided:
        onnxruntime.disable_telemetry_events()  # The variable comes too late if the program imported it before us.
    return onnxruntime


class OrtBackend:
    """One ONNX file on one device: "cpu", "cuda" or "cuda:N".

    `configure` may change ONNX Runtime's SessionOptions before the model loads. `session` is the InferenceSession.
    """

    def __init__(
        self,
        model: Model,
        device: str = "cpu",
        threads: int | None = None,
        *,
        configure: Callable[[Any], None] | None = None,
    ) -> None:
        self.device_type, self.device_id = parse_device(device)
        if threads is not None and threads < 1:
            raise SetupError(f"threads must be at least 1, not {threads}")
        source = _source(model)
        self._label = source if isinstance(source, str) else "the model"
        check_device(device)
        options = _options(threads)
        if configure:
            configure(options)
        self.session = _load(source, self._label, device, options)
        self._ort_value = import_onnxruntime().OrtValue.ortvalue_from_numpy
        self.required_inputs = {each.name for each in self.session.get_inputs()}
        self._outputs = [output.name for output in self.session.get_outputs()]

    @property
    def signature(self) -> Signature:
        text = self.session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if text is None:
            raise SetupError(f"{self._label} was not exported by cntk2onnx: it has no {METADATA_KEY} in its metadata")
        return Signature.from_json(text)

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> dict[str, Any]:
        if self.device_type == "cpu":
            for tensor in tensors.values():
                if type(tensor) is not np.ndarray:
                    tensors = {name: _on_host(each) for name, each in tensors.items()}
                    break
        try:
            results = self._run_bound(tensors, resident) if resident else self.session.run(self._outputs, tensors)
        except Exception as error:
            raise RunError(f"ONNX Runtime failed on these inputs: {error}") from error
        return dict(zip(self._outputs, results, strict=True))

    def _run_bound(self, tensors: Mapping[str, Any], resident: Collection[str]) -> list[Any]:
        binding = self.session.io_binding()
        # bind_cpu_input does not know inputs that have an initializer. These borrow the arrays for the whole run.
        values = {
            name: tensor if is_resident(tensor) else self._ort_value(np.asarray(tensor, order="C"))
            for name, tensor in tensors.items()
        }
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, *((self.device_type, self.device_id) if name in resident else ("cpu", 0)))
        self.session.run_with_iobinding(binding)
        results = zip(self._outputs, binding.get_outputs(), strict=True)
        return [value if name in resident else value.numpy() for name, value in results]


def _on_host(tensor: Any) -> Any:
    """A CUDA session copies its inputs from any device. A CPU session would take a GPU's address for its own."""
    return tensor.numpy() if is_resident(tensor) and tensor.device_name() != "cpu" else tensor


def parse_device(device: str) -> tuple[str, int]:
    """The kind, which is "cpu" or "cuda", and the device's number."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise SetupError(f"unknown device {device!r}: use cpu, cuda, or cuda:N for GPU number N")
    kind, _, number = device.partition(":")
    return kind, int(number or 0)


@functools.cache
def check_device(device: str) -> None:
    """Raises SetupError unless models can run on the device. A GPU that passes is not tried again.

    ONNX Runtime opens any session without cuDNN, and on a GPU that it has no kernels for. Only a run shows either.
    """
    if parse_device(device)[0] == "cpu":
        return
    ort = import_onnxruntime()
    if _CUDA not in ort.get_available_providers():
        raise _no_cuda(device, "this ONNX Runtime is built for the CPU only")
    if hasattr(ort, "preload_dlls"):
        with contextlib.redirect_stdout(sys.stderr):  # It prints its complaints, and `run` prints results.
            ort.preload_dlls()
    probe = _load(PROBE_MODEL, "a trial model", device, _options(1))
    try:
        probe.run(None, {"x": np.ones((1, 1, 1), np.float32)})
    except Exception as error:
        raise SetupError(
            f"cannot run on {device}: cuDNN is missing, or this build of ONNX Runtime does not support the GPU "
            f'(1.29 and later need compute capability 7.5). pip install "onnxruntime-gpu[cuda,cudnn]" brings the '
            f"libraries. A trial run failed with: {error}"
        ) from error


def _options(threads: int | None) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL
    options.intra_op_num_threads = threads or 0
    return options


def _load(source: str | bytes, label: str, device: str, options: Any) -> Any:
    kind, number = parse_device(device)
    providers = [(_CUDA, {"device_id": number, "use_tf32": 0}), _CPU] if kind == "cuda" else [_CPU]
    ort = import_onnxruntime()
    try:
        session = ort.InferenceSession(source, options, providers=providers, enable_fallback=0)
    except Exception as error:  # Its exceptions share no narrower base.
        raise SetupError(f"ONNX Runtime cannot load {label} on {device}: {error}") from error
    # It falls back to the CPU without raising.
    if kind == "cuda" and _CUDA not in session.get_providers():
        raise _no_cuda(device, "ONNX Runtime found no such GPU, or no usable CUDA and cuDNN libraries")
    return session


def _source(model: Model) -> str | bytes:
    if isinstance(model, str | os.PathLike):
        open(model, "rb").close()  # The operating system's error says more than ONNX Runtime's.
        return os.fspath(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if hasattr(model, "SerializeToString"):
        return model.SerializeToString()
    raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")


def _no_cuda(device: str, cause: str) -> SetupError:
    return SetupError(
        f"cannot run on {device}: {cause}. CUDA needs an NVIDIA driver and the gpu extra in place of the cpu one: "
        'pip uninstall onnxruntime onnxruntime-gpu, then pip install "cntk2onnx[gpu]"'
    )
