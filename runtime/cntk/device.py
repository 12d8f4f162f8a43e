"""The names of `cntk.device` that scripts pass around. `eval` runs on the CPU; `Session` can use a GPU."""

from __future__ import annotations

__all__ = ["all_devices", "cpu", "gpu", "try_set_default_device", "use_default_device"]


def cpu() -> str:
    return "cpu"


def gpu(device_id: int) -> str:
    """The device as `Session` takes it."""
    return f"cuda:{device_id}"


def all_devices() -> tuple[str, ...]:
    return (cpu(),)


def use_default_device() -> str:
    return cpu()


def try_set_default_device(new_default_device: str, acquire_device_lock: bool = False) -> bool:
    """Whether `eval` runs on this device."""
    return new_default_device == cpu()
