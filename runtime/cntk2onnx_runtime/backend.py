"""The one place that talks to ONNX Runtime."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from cntk2onnx_runtime.errors import RunError, SetupError
from cntk2onnx_runtime.signature import METADATA_KEY, Signature
from cntk2onnx_runtime.values import is_resident

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_LOG_ONLY_FATAL = 4  # Errors reach the caller as exceptions.


class Serializable(Protocol):
    def SerializeToString(self) -> bytes: ...


Model = str | os.PathLike[str] | bytes | Serializable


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
    """One ONNX file on one device: "cpu", "cuda" or "cuda:N"."""

    def __init__(self, model: Model, device: str = "cpu", threads: int | None = None) -> None:
        self._device, self._device_id = _parse_device(device)
        if threads is not None and threads < 1:
            raise SetupError(f"threads must be at least 1, not {threads}")
        source = _source(model)
        self._label = source if isinstance(source, str) else "the model"
        ort = import_onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        options.intra_op_num_threads = threads or 0
        providers: list[Any] = [_CPU]
        if self._device == "cuda":
            if _CUDA not in ort.get_available_providers():
                raise _no_cuda(device, "this ONNX Runtime is built for the CPU only")
            if hasattr(ort, "preload_dlls"):
                ort.preload_dlls()
            providers.insert(0, (_CUDA, {"device_id": self._device_id, "use_tf32": 0}))
        try:
            self._session = ort.InferenceSession(source, options, providers=providers, enable_fallback=0)
        except Exception as error:  # Its exceptions share no narrower base.
            raise SetupError(f"ONNX Runtime cannot load {self._label} on {device}: {error}") from error
        # It falls back to the CPU without raising.
        if self._device == "cuda" and _CUDA not in self._session.get_providers():
            raise _no_cuda(device, "ONNX Runtime found no such GPU, or no usable CUDA and cuDNN libraries")
        self._ort_value = ort.OrtValue.ortvalue_from_numpy
        self._outputs = [output.name for output in self._session.get_outputs()]

    @property
    def signature(self) -> Signature:
        text = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if text is None:
            raise SetupError(f"{self._label} was not exported by cntk2onnx: it has no {METADATA_KEY} in its metadata")
        return Signature.from_json(text)

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> dict[str, Any]:
        try:
            results = self._run_bound(tensors, resident) if resident else self._session.run(self._outputs, tensors)
        except Exception as error:
            raise RunError(f"ONNX Runtime failed on these inputs: {error}") from error
        return dict(zip(self._outputs, results, strict=True))

    def _run_bound(self, tensors: Mapping[str, Any], resident: Collection[str]) -> list[Any]:
        binding = self._session.io_binding()
        # bind_cpu_input does not know inputs that have an initializer. These borrow the arrays for the whole run.
        values = {
            name: tensor if is_resident(tensor) else self._ort_value(np.asarray(tensor, order="C"))
            for name, tensor in tensors.items()
        }
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, *((self._device, self._device_id) if name in resident else ("cpu", 0)))
        self._session.run_with_iobinding(binding)
        results = zip(self._outputs, binding.get_outputs(), strict=True)
        return [value if name in resident else value.numpy() for name, value in results]


def _parse_device(device: str) -> tuple[str, int]:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise SetupError(f"unknown device {device!r}: use cpu, cuda, or cuda:N for GPU number N")
    kind, _, number = device.partition(":")
    return kind, int(number or 0)


def _source(model: Model) -> str | bytes:
    if isinstance(model, str | os.PathLike):
        open(model, "rb").close()  # The operating system's error says more than ONNX Runtime's.
        return os.fspath(model)
    if isinstance(model, bytes):
        return model
    if hasattr(model, "SerializeToString"):
        return model.SerializeToString()
    raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")


def _no_cuda(device: str, cause: str) -> SetupError:
    return SetupError(
        f"cannot run on {device}: {cause}. CUDA needs an NVIDIA driver and the gpu extra in place of the cpu one: "
        'pip uninstall onnxruntime onnxruntime-gpu, then pip install "cntk2onnx[gpu]"'
    )
