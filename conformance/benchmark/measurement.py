"""One model and one batch, timed here and in a peer. Each function gives the peer's seconds and then ours."""

import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.sparse import csr_matrix
from timing import fastest

import cntk2onnx

Mode = Literal["inference", "int8", "gradients", "training"]
HERE = Path(__file__).parent
BAG_SIZE = 30
TOLERANCES = {"inference": 1e-4, "int8": 5e-2, "gradients": 1e-2, "training": 1e-3}
"""In norm. In a gradient, rounding opens a ReLU here and there that it closes for the other side."""


def lengths_of(size: int) -> np.ndarray:
    """Skewed, from 8 to 100 frames. A single sequence has the median length."""
    quantiles = (np.arange(size) + 0.5) / size
    return np.random.default_rng(0).permutation(np.rint(8 + 92 * quantiles**2).astype(np.int64))


def make_batch(session: cntk2onnx.Session, size: int) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """The same data as users give it to `Session`, and as arrays for the peers."""
    rng, feed, arrays = np.random.default_rng(1), {}, {}
    for entry in (entry for entry in session.signature.inputs if entry.role == "data"):
        lengths = lengths_of(size) if entry.layout == "packed" else np.ones(size, np.int64)
        count = int(lengths.sum())
        if entry.encoding == "dense":
            stored = rows = rng.uniform(0, 1, (count, *entry.shape)).astype(entry.dtype)
        else:
            slots = 1 if entry.layout == "packed" else min(BAG_SIZE, entry.shape[0])
            stored = np.sort([rng.choice(entry.shape[0], slots, replace=False) for _ in range(count)])
            parts = np.ones(stored.size, entry.dtype), stored.ravel(), np.arange(count + 1) * slots
            rows = csr_matrix(parts, (count, entry.shape[0]))
        arrays |= {entry.id: stored, f"{entry.id}.lengths": lengths}
        sequences = [rows[end - length : end] for end, length in zip(lengths.cumsum(), lengths, strict=True)]
        feed[entry.name] = sequences if entry.layout == "packed" else rows
    return feed, arrays


def open_session(model: Path, device: str = "cpu", **options: Any) -> cntk2onnx.Session:
    target = "onnxruntime" if device == "cpu" else "cuda"
    exported = cntk2onnx.convert(model, sequences="packed", target=target, **options)
    return cntk2onnx.Session(exported, device, os.cpu_count())


def flat(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


@dataclass
class Measurement:
    model: Path
    size: int
    mode: Mode
    folder: Path

    def __post_init__(self) -> None:
        self.session = open_session(self.model)
        self.output = self.session.signature.outputs[0]
        self.feed, self.arrays = make_batch(self.session, self.size)
        np.savez(self.folder / "batch.npz", **self.arrays)

    def beside_cntk(self, python: str) -> tuple[float, float]:
        if self.mode == "training":
            theirs, ours = (self._script(each, "step_time.py") for each in (python, sys.executable))
            self._agree(ours["answer"], theirs["answer"])
            return float(theirs["seconds"]), float(ours["seconds"])
        session, feed = self.session, self.feed
        if self.mode == "gradients":
            theirs = self._script(python, "cntk_time.py", self.folder / "loss")
            session = open_session(self.folder / "loss", gradients="all")
            feed = feed | {entry.name: 1.0 for entry in session.signature.inputs if entry.role == "output_gradient"}
            entries = [entry for entry in session.signature.outputs if entry.role == "gradient" and entry.id in theirs]
            results = session.run(feed)
            self._agree(flat(results[e.name] for e in entries), flat(theirs[e.id] for e in entries))
        else:
            theirs = self._script(python, "cntk_time.py")
            if self.mode == "int8":
                session = open_session(self.model, quantize="int8", calibrate=self._typical_images())
            self._agree(self._answer(session), theirs["answer"])
        return float(theirs["seconds"]), fastest([lambda: session.run(feed)])

    def beside_pytorch(self, device: str) -> tuple[float, float]:
        """The twin has other weights, so our answer is compared with our own on the CPU."""
        import pytorch_twins

        inputs = [entry for entry in self.session.signature.inputs if entry.role == "data"]
        lengths = lengths_of(self.size).tolist() if inputs[0].layout == "packed" else None
        twin, arrays = pytorch_twins.TWINS[self.model.stem](), {entry.name: self.arrays[entry.id] for entry in inputs}
        peer = pytorch_twins.call_of(twin, arrays, lengths, device, training=self.mode == "training")
        if self.mode == "training":
            gpu = [] if device == "cpu" else [device.partition(":")[2] or "0"]
            ours = self._script(sys.executable, "step_time.py", *gpu)
            self._agree(ours["answer"], self._script(sys.executable, "step_time.py")["answer"])
            return fastest([peer]), float(ours["seconds"])
        session, expected = open_session(self.model, device), self._answer(self.session)
        self._agree(self._answer(session), expected)
        if peer().size != expected.size:
            sys.exit(f"the PyTorch twin of {self.model} gives a result of another size")
        return fastest([peer]), fastest([lambda: np.asarray(_frames(session.run(self.feed)[self.output.name]))])

    def _answer(self, session: cntk2onnx.Session) -> np.ndarray:
        return flat(session.run(self.feed)[self.output.name])

    def _typical_images(self) -> Path | None:
        (entry, *_) = self.session.signature.inputs
        if len(entry.shape) < 3:
            return None
        np.save(self.folder / "typical.npy", np.random.default_rng(2).uniform(0, 1, (16, *entry.shape)))
        return self.folder / "typical.npy"

    def _script(self, python: str, name: str, *extra: str | Path) -> dict[str, np.ndarray]:
        batch, result = self.folder / "batch.npz", self.folder / "result.npz"
        command = [python, "-B", HERE / name, self.model, self.output.id, batch, result, *extra]
        # Without this, the MKL inside CNTK takes a slow path on AMD processors.
        finished = subprocess.run(command, env=os.environ | {"MKL_DEBUG_CPU_TYPE": "5"}, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{python} failed on {self.model}:\n{finished.stderr.partition('[CALL STACK]')[0]}")
        with np.load(result) as arrays:
            return dict(arrays)

    def _agree(self, answer: np.ndarray, expected: np.ndarray) -> None:
        error = np.linalg.norm(answer - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCES[self.mode]:
            sys.exit(f"our answer for {self.model} is off by {error:.1e}")


def _frames(result: Any) -> Any:
    return result.frames_of(0, len(result)) if isinstance(result, cntk2onnx.PackedValue) else result
