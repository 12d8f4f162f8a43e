"""Whether unrelated inputs may share a call: the server's requests, or the rows of a DataFrame."""

from __future__ import annotations

from cntk2onnx_runtime.signature import Entry, Signature


def given_by_caller(entries: tuple[Entry, ...]) -> list[Entry]:
    """The inputs or outputs of `Session.run`, without the state that the session carries itself."""
    return [entry for entry in entries if not entry.is_carried]


def keeps_state(signature: Signature) -> bool:
    """Whether a call's result depends on the calls before it. Recurrent state does not count: `run` starts it anew."""
    return any(entry.is_carried and not entry.recurrent for entry in signature.inputs)


def obstacle_to_batching(signature: Signature) -> str | None:
    """Why the model cannot run on joined inputs and have its outputs cut apart again, if it cannot."""
    if signature.mixes_batch:
        return "a sample's result depends on the rest of its batch"
    if keeps_state(signature):
        return "the model carries random or assigned state from call to call"
    if signature.batch_size is not None:
        return f"the batch size is fixed at {signature.batch_size}"
    for entry in given_by_caller((*signature.inputs, *signature.outputs)):
        if entry.layout == "static":
            return f"{entry.name!r} has no batch axis"
    return None
