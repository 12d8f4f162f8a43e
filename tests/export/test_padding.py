"""An unpacked sequence is padded to the longest of its batch. `mixes_batch` says whether that shows in the results."""

import numpy as np
import pytest

import cntk2onnx as C
from cntk2onnx import sequence
from tests.recorded import CASES

SHORT, LONG = (np.random.default_rng(n).normal(size=(n, 2)).astype(np.float32) - 2 for n in (2, 5))


def scores(x):
    return C.reduce_sum(C.tanh(x), 1)


def attend(logits, x):
    return C.reduce_sum(C.softmax(logits, axis=0) * x, 0)


def column(mask):
    return C.reshape(mask, (1,), 1)


HIDDEN = {
    "sum": lambda x, mask: C.reduce_sum(C.times(x, C.constant(1, (2, 3))), 0),
    "masked sum": lambda x, mask: C.reduce_sum((x + 1) * column(mask), 0),
    "selected scores": lambda x, mask: attend(C.element_select(column(mask), scores(x), -1e30), x + 1),
    "lowered scores": lambda x, mask: attend(scores(x) + (column(mask) - 1) * 1e9, x + 1),
}
SHOWN = {
    "mean": lambda x, mask: C.reduce_mean(x, 0),
    "maximum": lambda x, mask: C.reduce_max(x, 0),
    "shifted sum": lambda x, mask: C.reduce_sum(x + 1, 0),
    "unmasked scores": lambda x, mask: attend(scores(x), x),
    "scores lowered too little": lambda x, mask: attend(scores(x) + (column(mask) - 1), x),
    "last row": lambda x, mask: C.slice(x, 0, -1, 0),
    "padded result": lambda x, mask: x * 2,
}


@pytest.mark.parametrize("name", HIDDEN | SHOWN)
def test_the_signature_tells_whether_a_longer_neighbour_changes_a_result(name):
    unpacked = sequence.unpack(sequence.input_variable(2, name="x"), 0)
    session = C.Session(C.convert((HIDDEN | SHOWN)[name](*unpacked.outputs)))
    alone, beside = (next(iter(session.run({"x": batch}).values()))[0] for batch in ([SHORT], [SHORT, LONG]))
    changes = alone.shape != beside.shape or not np.allclose(alone, beside, atol=1e-6)
    assert session.signature.mixes_batch == changes == (name in SHOWN)


def test_a_decoder_with_cntks_attention_model_does_not_mix():
    assert not C.Session(CASES / "recurrence" / "attention-decoder" / "model.cntk").signature.mixes_batch
