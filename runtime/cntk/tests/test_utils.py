"""CNTK's tutorials, and the many scripts that began as one, import this module in their first lines."""

import os

from cntk.device import cpu, gpu, try_set_default_device


def set_device_from_pytest_env() -> None:
    """If the environment variable TEST_DEVICE is set, "cpu" chooses the CPU and anything else the first GPU."""
    if (wanted := os.environ.get("TEST_DEVICE")) is not None:
        try_set_default_device(cpu() if wanted == "cpu" else gpu(0))
