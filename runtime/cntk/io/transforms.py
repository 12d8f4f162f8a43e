"""What is done to each image after it is decoded, in the order of a stream's `transforms`.

An image is [height, width, channels], with the channels in the order blue, green, red.
"""

from __future__ import annotations

import functools
import math
import os
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cntk._extras import extra
from cntk2onnx.errors import Error
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.sparse import Array

__all__ = ["color", "crop", "mean", "scale"]

Range = tuple[float, float]
_INTERPOLATIONS = {
    "nearest": "INTER_NEAREST",
    "linear": "INTER_LINEAR",
    "cubic": "INTER_CUBIC",
    "lanczos": "INTER_LANCZOS4",
}


@functools.cache
def opencv() -> Any:
    return extra("cv2", "images")


class Dice:
    """The draws that CNTK makes with Boost's distributions and a 32-bit Mersenne twister."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @functools.cached_property
    def _bits(self) -> Callable[[int], int]:
        # NumPy seeds the twister as C++ does, and Python's is the fastest to draw single numbers from.
        state: Any = np.random.RandomState(self._seed).get_state()
        twister = random.Random(0)
        twister.setstate((3, (*state[1].tolist(), state[2]), None))
        return twister.getrandbits

    def real(self, low: float, high: float) -> float:
        return self._bits(32) / 2**32 * (high - low) + low

    def up_to(self, most: int) -> int:
        while most and (number := self._bits(32) // (2**32 // (most + 1))) > most:
            pass
        return most and number

    def toss(self) -> bool:
        return self._bits(32) < 2**31


Transform = Callable[[Array, Dice], Array]


def _rounded(number: float) -> int:
    """Halves go up, as in C."""
    return math.floor(number + 0.5)


def _option(number: float) -> float:
    """CNTK passes its options around as text with six digits."""
    return float(f"{number:.6g}")


def _range(name: str, value: float | Sequence[float]) -> Range:
    low, high = (float(np.float32(_option(each))) for each in np.broadcast_to(value, 2))
    if not 0 <= low <= high:
        raise Error(f"{name} is a number that is not negative, or a pair of a low and a high one, not {value}")
    return low, high


def _choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value.lower() not in choices:
        raise Error(f"{name} is one of {', '.join(choices)}, not {value!r}")
    return value.lower()


def crop(
    crop_type: str = "center",
    crop_size: int | Sequence[int] = 0,
    side_ratio: float | Sequence[float] = 0.0,
    area_ratio: float | Sequence[float] = 0.0,
    aspect_ratio: float | Sequence[float] = 1.0,
    jitter_type: str = "none",
) -> Transform:
    """Cuts out a part: the `center`, or for `randomside` and `randomarea` a random one that is mirrored half the time.

    Its size is `crop_size`, (width, height). Failing that it is a square, with `side_ratio` of the shorter side or
    `area_ratio` of the area, that is stretched by `aspect_ratio`. With `jitter_type="uniratio"` each ratio is drawn
    from its range; otherwise the low end is used.
    """
    width, height = np.broadcast_to(crop_size, 2).tolist()
    side, area = _range("side_ratio", side_ratio), _range("area_ratio", area_ratio)
    aspect = _range("aspect_ratio", aspect_ratio)
    if min(width, height) < 0 or not aspect[0] or any(high > 1 or high > low == 0 for low, high in (side, area)):
        raise Error("crop_size cannot be negative, a ratio must be above 0, and side_ratio and area_ratio at most 1")
    kind = _choice("crop_type", crop_type or "center", ["center", "randomside", "randomarea", "multiview10"])
    jitters = _choice("jitter_type", jitter_type or "none", ["none", "uniratio"]) == "uniratio"
    return Crop(kind, int(width), int(height), side, area, aspect, jitters)


@dataclass(frozen=True)
class Crop:
    kind: str
    width: int
    height: int
    side: Range
    area: Range
    aspect: Range
    jitters: bool

    def __call__(self, image: Array, dice: Dice) -> Array:
        rows, columns = image.shape[:2]
        width, height = self._size(columns, rows, dice)
        if self.kind == "multiview10":  # CNTK's Python library only ever makes the first of the ten views.
            return image[:height, :width]
        if self.kind == "center":
            left, top, mirrored = (columns - width) // 2, (rows - height) // 2, False
        else:
            left, top, mirrored = dice.up_to(columns - width), dice.up_to(rows - height), dice.toss()
        image = image[top : top + height, left : left + width]
        return opencv().flip(image, 1) if mirrored else image

    def _size(self, columns: int, rows: int, dice: Dice) -> tuple[int, int]:
        if self.width and self.height:
            return min(columns, self.width), min(rows, self.height)
        width, height = columns, rows
        for _ in range(10):
            if self.side[1]:
                width = height = _rounded(min(rows, columns) * self._ratio(self.side, dice))
            elif self.area[1]:
                width = height = _rounded(math.sqrt(rows * columns * self._ratio(self.area, dice)))
            if (aspect := self._ratio(self.aspect, dice)) != 1:
                stretched = int(math.sqrt(width * height * aspect)), int(math.sqrt(width * height / aspect))
                width, height = stretched if dice.toss() else stretched[::-1]
            if width <= columns and height <= rows:
                return max(width, 1), max(height, 1)
        return columns, rows

    def _ratio(self, bounds: Range, dice: Dice) -> float:
        return dice.real(*bounds) if self.jitters and bounds[0] != bounds[1] else bounds[0]


def scale(
    width: int,
    height: int,
    channels: int,
    interpolations: str = "linear",
    scale_mode: str = "fill",
    pad_value: int = -1,
) -> Transform:
    """Resizes: by stretching (`fill`), or in proportion and then cutting off (`crop`) or padding (`pad`) the rest.

    A `pad_value` of -1 repeats the edge. With one channel the image turns grey.
    """
    if min(width, height) < 1 or channels not in (1, 3) or pad_value < -1:
        raise Error("scale takes a positive width and height, 1 or 3 channels, and a pad_value of at least -1")
    if channels == 1:
        warnings.warn("with channels=1 images turn grey; CNTK gave the first third of their colour bytes", stacklevel=2)
    interpolation = _choice("interpolations", interpolations, list(_INTERPOLATIONS))
    mode = _choice("scale_mode", scale_mode, ["fill", "crop", "pad"])
    return Scale(int(width), int(height), channels, interpolation, mode, pad_value)


@dataclass(frozen=True)
class Scale:
    width: int
    height: int
    channels: int
    interpolation: str
    mode: str
    pad_value: int

    def __call__(self, image: Array, dice: Dice) -> Array:
        cv2, (rows, columns), width, height = opencv(), image.shape[:2], self.width, self.height
        if self.channels == 1 and image.ndim == 3:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        if self.mode != "fill":
            # CNTK chooses the side by the image's shape alone, and fails where the other one then does not fit.
            fitted = [(width, _rounded(rows * width / columns)), (_rounded(columns * height / rows), height)]
            fitted = fitted if (columns < rows if self.mode == "crop" else columns > rows) else fitted[::-1]
            spare = fitted[0][0] - width + fitted[0][1] - height
            width, height = (max(n, 1) for n in fitted[spare < 0 if self.mode == "crop" else spare > 0])
        if (columns, rows) != (width, height):
            image = cv2.resize(image, (width, height), interpolation=getattr(cv2, _INTERPOLATIONS[self.interpolation]))
        left, top = abs(width - self.width) // 2, abs(height - self.height) // 2
        if self.mode != "pad":
            return image[top : top + self.height, left : left + self.width]
        border = cv2.BORDER_REPLICATE if self.pad_value < 0 else cv2.BORDER_CONSTANT
        margins = top, self.height - height - top, left, self.width - width - left
        return np.asarray(cv2.copyMakeBorder(image, *margins, border, value=[self.pad_value] * 3))


def mean(filename: str | os.PathLike[str]) -> Transform:
    """Subtracts the image in an OpenCV XML file, which has the entries MeanImg, Channel, Row and Col."""
    return _Mean(os.fspath(filename))


@dataclass
class _Mean:
    path: str

    @functools.cached_property
    def _pixels(self) -> Array:
        with open(self.path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
        cv2 = opencv()
        try:
            storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
            rows, columns, channels = (int(storage.getNode(name).real()) for name in ("Row", "Col", "Channel"))
            shape = (rows, columns) if channels == 1 else (rows, columns, channels)
            return np.asarray(storage.getNode("MeanImg").mat(), np.float32).reshape(shape)
        except (cv2.error, SystemError, ValueError):
            raise DataError(f"{self.path} is not an OpenCV file with a MeanImg of Row x Col x Channel values") from None

    def __call__(self, image: Array, dice: Dice) -> Array:
        if not self.path:
            return image
        if self._pixels.shape != image.shape:
            message = (
                f"the mean in {self.path} has shape {self._pixels.shape}, not the image's, so as in CNTK it is unused"
            )
            warnings.warn(message, stacklevel=1)
            return image
        return np.subtract(image, self._pixels)


def color(brightness_radius: float = 0.0, contrast_radius: float = 0.0, saturation_radius: float = 0.0) -> Transform:
    """Changes brightness, contrast and saturation by random shares, each of at most its radius."""
    radii = brightness_radius, contrast_radius, saturation_radius
    if not all(0 <= radius <= 1 for radius in radii):
        raise Error(f"a radius of color is from 0 to 1, but they are {radii}")
    return _Color(*map(_option, radii))


@dataclass(frozen=True)
class _Color:
    brightness: float
    contrast: float
    saturation: float

    def __call__(self, image: Array, dice: Dice) -> Array:
        cv2 = opencv()
        if self.brightness or self.contrast:
            shift = (
                self.brightness and dice.real(-self.brightness, self.brightness) * sum(cv2.sumElems(image)) / image.size
            )
            gain = 1 + (self.contrast and dice.real(-self.contrast, self.contrast))
            image = image * np.float32(gain)
            image += np.float32(shift)
            image.clip(0, 255, out=image)
        if self.saturation and image.ndim == 3:
            hsv = cv2.cvtColor(image.astype(np.float32, copy=False), cv2.COLOR_BGR2HSV)
            hsv[..., 1] = np.minimum(hsv[..., 1] * (1 + dice.real(-self.saturation, self.saturation)), 1)
            image = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
        return image


def description(transform: Transform) -> dict[str, Any]:
    """The options of a transform under CNTK's names for them."""
    if isinstance(transform, Crop):
        ranges = {"sideRatio": transform.side, "areaRatio": transform.area, "aspectRatio": transform.aspect}
        return {
            "type": "Crop",
            "cropType": transform.kind,
            "cropSize": f"{transform.width}:{transform.height}",
            "jitterType": "uniratio" if transform.jitters else "none",
            **{name: f"{low:g}:{high:g}" for name, (low, high) in ranges.items()},
        }
    if isinstance(transform, Scale):
        return {
            "type": "Scale",
            **{name: getattr(transform, name) for name in ("width", "height", "channels")},
            "interpolations": transform.interpolation,
            "scaleMode": transform.mode,
            "padValue": transform.pad_value,
        }
    if isinstance(transform, _Color):
        return {"type": "Color", **{f"{name}Radius": radius for name, radius in vars(transform).items()}}
    if isinstance(transform, _Mean):
        return {"type": "Mean", "meanFile": transform.path}
    raise Error(f"{transform!r} is not a transform of cntk.io.transforms")
