"""The devices that `eval` and training run on: the CPU, and each GPU that ONNX Runtime's CUDA provider can use."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import operator
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from cntk2onnx.errors import Error
from cntk2onnx_runtime.backend import check_device
from cntk2onnx_runtime.errors import SetupError

__all__ = [
    "DeviceDescriptor", "DeviceKind", "all_devices", "cpu", "get_gpu_properties", "gpu", "set_excluded_devices",
    "try_set_default_device", "use_default_device",
]  # fmt: skip

_CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# Members of the driver's CUdevice_attribute.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


class DeviceKind(enum.IntEnum):
    CPU = 0
    GPU = 1


def cpu() -> DeviceDescriptor:
    return DeviceDescriptor("cpu")


def gpu(device_id: int) -> DeviceDescriptor:
    """Raises unless a small model really runs on this GPU."""
    device = f"cuda:{operator.index(device_id)}"
    try:
        check_device(device)
    except SetupError as error:
        raise Error(f"Specified GPU device id ({device_id}) is invalid: {error}") from None
    return DeviceDescriptor(device)


def all_devices() -> tuple[DeviceDescriptor, ...]:
    return *(DeviceDescriptor(f"cuda:{number}") for number in range(_gpu_count())), cpu()


def use_default_device() -> DeviceDescriptor:
    """What `try_set_default_device` chose. Otherwise it is the CPU, or if that is excluded, the first allowed GPU."""
    chosen: DeviceDescriptor | None = _settings.default
    if chosen is not None:
        return chosen
    if cpu() not in _settings.excluded:
        return cpu()
    if allowed := [device for device in all_devices() if device not in _settings.excluded]:
        return allowed[0]
    raise Error("every device is excluded; see set_excluded_devices")


def try_set_default_device(new_default_device: DeviceDescriptor, acquire_device_lock: bool = False) -> bool:
    """Whether it worked. It does not for an excluded device, or with a lock, since we never lock a device."""
    device = DeviceDescriptor(session_device(new_default_device))
    if acquire_device_lock or device in _settings.excluded:
        return False
    _settings.default = device
    return True


def set_excluded_devices(excluded_devices: Iterable[DeviceDescriptor]) -> None:
    """Keeps these devices from becoming the default."""
    _settings.excluded = set(excluded_devices)


def get_gpu_properties(device: DeviceDescriptor) -> SimpleNamespace:
    """`device_id`, `name`, `total_memory` in MiB, `version_major`, `version_minor` and `multiprocessors`."""
    if device.type() != DeviceKind.GPU:
        raise Error("only a GPU has GPU properties")
    driver, handle = ctypes.CDLL(_CUDA_DRIVER), ctypes.c_int()
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(handle), device.id())
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    return SimpleNamespace(
        device_id=device.id(),
        name=name.value.decode(),
        total_memory=memory.value >> 20,
        version_major=attribute(_CAPABILITY_MAJOR),
        version_minor=attribute(_CAPABILITY_MINOR),
        multiprocessors=attribute(_MULTIPROCESSOR_COUNT),
    )


class DeviceDescriptor(str):
    """A device. It is also the string "cpu" or "cuda:N", so `Session` takes it, but it prints as in CNTK."""

    cpu_device = staticmethod(cpu)
    gpu_device = staticmethod(gpu)
    all_devices = staticmethod(all_devices)
    use_default_device = staticmethod(use_default_device)
    try_set_default_device = staticmethod(try_set_default_device)
    set_excluded_devices = staticmethod(set_excluded_devices)
    get_gpu_properties = staticmethod(get_gpu_properties)

    def __call__(self) -> DeviceDescriptor:
        """The values that CNTK hands to a user function have `device()` as a method, and others as a property."""
        return self

    def id(self) -> int:
        return int(self.partition(":")[2] or 0)

    def type(self) -> DeviceKind:
        return DeviceKind.CPU if self == "cpu" else DeviceKind.GPU

    def is_locked(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "CPU" if self == "cpu" else f"GPU[{self.id()}]"

    as_string = __str__ = __repr__


_settings = SimpleNamespace(default=None, excluded=set())


def session_device(device: Any) -> str:
    """The "cpu" or "cuda:N" for the `device` argument of any call, where None stands for the default device."""
    device = use_default_device() if device is None else device
    if not isinstance(device, DeviceDescriptor) and device != "cpu":
        raise TypeError(f"a device comes from cpu() or gpu(n), unlike {device!r:.80}")
    return str.__str__(device)


@functools.cache
def _gpu_count() -> int:
    """Only the first GPU is tried, because a trial takes memory on a GPU for as long as the process lives."""
    try:
        gpu(0)
    except Error:
        return 0
    count = ctypes.c_int(1)
    with contextlib.suppress(OSError, AttributeError):  # If the driver does not tell, one GPU is known to work.
        ctypes.CDLL(_CUDA_DRIVER).cuDeviceGetCount(ctypes.byref(count))
    return count.value
