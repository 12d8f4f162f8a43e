"""A reader's settings as an object, which is how CNTK's C++ library takes them, and as the dictionary made of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cntk.io.corpus import Deserializer
from cntk.io.source import DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS, MinibatchSource, check_settings
from cntk.io.streams import INFINITELY_REPEAT
from cntk.io.transforms import description

_IMAGE_KINDS = ("ImageDeserializer", "Base64ImageDeserializer")


class _Choice:
    """A setting that has a default of its own until `set` is called."""

    value: bool | None = None

    def set(self, value: bool) -> None:
        self.value = bool(value)


class MinibatchSourceConfig:
    """The arguments of `MinibatchSource` as attributes. `create_composite_minibatch_source` makes the source."""

    def __init__(self, deserializers: Sequence[Deserializer], randomize: bool = True) -> None:
        self.deserializers = list(deserializers)
        self.max_samples = self.max_sweeps = INFINITELY_REPEAT
        self.randomization_window_in_chunks = DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS if randomize else 0
        self.randomization_window_in_samples = self.randomization_seed = self.truncation_length = 0
        self.trace_level, self.is_frame_mode_enabled, self.is_multithreaded = 1, False, _Choice()

    def _settings(self) -> dict[str, Any]:
        return {
            "max_samples": self.max_samples,
            "max_sweeps": self.max_sweeps,
            "randomization_window_in_chunks": self.randomization_window_in_chunks,
            "randomization_window_in_samples": self.randomization_window_in_samples,
            "frame_mode": self.is_frame_mode_enabled,
            "truncation_length": self.truncation_length,
        }


def create_composite_minibatch_source(configuration: MinibatchSourceConfig) -> MinibatchSource:
    seed = configuration.randomization_seed
    return MinibatchSource(configuration.deserializers, randomization_seed=seed, **configuration._settings())


def to_dictionary(config: MinibatchSourceConfig) -> dict[str, Any]:
    """The settings, once checked, under the names that a BrainScript reader gives them."""
    check_settings(**config._settings())
    window = config.randomization_window_in_samples or config.randomization_window_in_chunks
    threads = config.is_multithreaded.value
    has_images = any(each.kind in _IMAGE_KINDS for each in config.deserializers)
    result = {
        "deserializers": [_described(each) for each in config.deserializers],
        "frameMode": config.is_frame_mode_enabled,
        "multiThreadedDeserialization": has_images if threads is None else threads,
        "randomize": bool(window),
        "traceLevel": config.trace_level,
    }
    if window:
        result["randomizationSeed"], result["randomizationWindow"] = config.randomization_seed, window
        result["sampleBasedRandomizationWindow"] = bool(config.randomization_window_in_samples)
    if config.truncation_length:
        result["truncated"], result["truncationLength"] = True, config.truncation_length
    return result


def _described(deserializer: Deserializer) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for name, stream in deserializer.streams.items():
        if deserializer.kind not in _IMAGE_KINDS:
            layout = {"dim": stream.get("dim", 0), "format": "sparse" if stream.is_sparse else "dense"}
            inputs[name] = {"alias": stream.stream_alias, "definesMBSize": stream.defines_mb_size, **layout}
        elif stream.stream_alias == "label":
            inputs[name] = {"labelDim": stream.dim}
        else:  # Every image is transposed last, which puts its channels first.
            inputs[name] = {"transforms": [*map(description, stream.get("transforms", ())), {"type": "Transpose"}]}
    return {"type": deserializer.kind, "file": deserializer.path, "input": inputs}
