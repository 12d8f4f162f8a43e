"""What the name that a user gave a node says about its purpose. Only whole words count: `biometric` is no metric."""

from __future__ import annotations

import enum
import re

from cntk2onnx.graph.model import GraphVariable, Tag


class Hint(enum.Enum):
    LOSS = enum.auto()
    """A word that only training uses."""
    ERROR = enum.auto()
    """A loss or metric if it needs labels. Without them it may be an anomaly score, as `reconstruction_error` is."""
    PREDICTION = enum.auto()
    NONE = enum.auto()


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# The first row that has a word of the name decides.
_HINTS = (
    (Hint.LOSS, re.compile(r"loss(es)?|criteri(on|a)|objective|(train|total)loss|lossfunc(tion)?")),
    (Hint.ERROR, re.compile(r"acc(uracy)?|ce|pe|errs?|errors?|r?mse|mae|nll|cross")),
    (
        Hint.PREDICTION,
        re.compile(
            r"scores?|dist(ances?)?|(dis)?similarity|anomaly|anomalous|novelty|outlier|entropy|uncertainty|confidence"
            r"|surprise|surprisal|likelihood|prob(s|ability|abilities)?|pred(ictions?|icted)?|out(puts?)?|is|match"
        ),
    ),
    (Hint.ERROR, re.compile(r"metrics?|cost")),
)
_ANOMALY_WORD = re.compile(r"recon(struction)?|anomaly|novelty|outlier")
"""An autoencoder's anomaly score is often called its reconstruction loss."""
_LABEL_WORD = re.compile(r"labels?|targets?|truth|true|gt|y")


def hint_of(output: GraphVariable) -> Hint:
    if Tag.OUTPUT in output.tags:
        return Hint.ERROR if Tag.CRITERION in output.tags else Hint.PREDICTION
    words = _words(output.name)
    hint = next((hint for hint, pattern in _HINTS if any(map(pattern.fullmatch, words))), Hint.NONE)
    return Hint.ERROR if hint == Hint.LOSS and any(map(_ANOMALY_WORD.fullmatch, words)) else hint


def is_called_label(variable: GraphVariable) -> bool:
    return Tag.LABEL in variable.tags or any(map(_LABEL_WORD.fullmatch, _words(variable.name)))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
