"""Readers: they turn data files into minibatches."""

from typing import Any, NoReturn

from cntk.core import MinibatchData, Value
from cntk.io import transforms
from cntk.io.binary import CBFDeserializer
from cntk.io.images import Base64ImageDeserializer, ImageDeserializer
from cntk.io.source import DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS, MinibatchSource
from cntk.io.streams import (
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    StreamConfiguration,
    StreamDef,
    StreamDefs,
    StreamInformation,
)
from cntk.io.text import CTFDeserializer, sequence_to_cntk_text_format
from cntk.io.user_deserializer import UserDeserializer
from cntk.io.user_source import MinibatchSourceFromData, UserMinibatchSource
from cntk2onnx.errors import UnsupportedError

__all__ = [
    "DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS",
    "FULL_DATA_SWEEP",
    "INFINITELY_REPEAT",
    "Base64ImageDeserializer",
    "CBFDeserializer",
    "CTFDeserializer",
    "HTKFeatureDeserializer",
    "HTKMLFBinaryDeserializer",
    "HTKMLFDeserializer",
    "ImageDeserializer",
    "LatticeDeserializer",
    "MinibatchData",
    "MinibatchSource",
    "MinibatchSourceFromData",
    "StreamConfiguration",
    "StreamDef",
    "StreamDefs",
    "StreamInformation",
    "UserDeserializer",
    "UserMinibatchSource",
    "Value",
    "sequence_to_cntk_text_format",
    "transforms",
]


def _speech_reader(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "CNTK's speech readers (HTK features, MLF labels and lattices) are not available; read the files in a "
        "UserDeserializer, or write their data out with sequence_to_cntk_text_format and use CTFDeserializer"
    )


HTKFeatureDeserializer = HTKMLFDeserializer = HTKMLFBinaryDeserializer = LatticeDeserializer = _speech_reader
