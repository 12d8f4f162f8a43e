"""What the server accepts, and how it says no."""

from __future__ import annotations

from dataclasses import dataclass

from cntk2onnx_runtime.errors import SetupError


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 64 * 2**20
    """The size of one request, both as sent and decompressed."""
    max_sequence_length: int = 16_384
    max_frames: int = 65_536
    """The samples of one request, or its sequences times the longest of them."""
    max_queue: int = 1024
    """Requests that have arrived in full and have no result yet."""
    max_batch_size: int = 64
    """Samples or sequences of different requests in one call. At 1, nothing is batched."""
    body_timeout: float = 60
    """Seconds in which a body has to arrive, and for which a client may leave its answer unread."""
    header_timeout: float = 20
    """Seconds in which a request's headers have to arrive, from when the connection opened or was last answered."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value <= 0:
                raise SetupError(f"{name} must be above 0, not {value}")

    @property
    def max_held_bytes(self) -> int:
        """The total size of all the bodies that have no answer yet."""
        return 16 * self.max_body_bytes


class RefusalError(Exception):
    """A request that gets an error as its answer."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
