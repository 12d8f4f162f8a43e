"""Times `Session.run` beside real CNTK, on the benchmark's own architectures or on given model files."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from timing import fastest

import cntk2onnx

HERE = Path(__file__).parent
BAG_SIZE = 30
TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-2
"""Rounding opens a ReLU here and there that it closes for CNTK."""


def lengths_of(size: int) -> np.ndarray:
    """Skewed, from 8 to 100 frames. A single sequence has the median length."""
    quantiles = (np.arange(size) + 0.5) / size
    return np.random.default_rng(0).permutation(np.rint(8 + 92 * quantiles**2).astype(np.int64))


def make_batch(session: cntk2onnx.Session, size: int) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """The same data as users give it to `Session`, and as arrays for cntk_time.py."""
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


def open_session(model: Path, **options: Any) -> cntk2onnx.Session:
    return cntk2onnx.Session(cntk2onnx.convert(model, sequences="packed", **options), threads=os.cpu_count())


def measure(cntk: str, model: Path, size: int, folder: Path, gradients: bool) -> tuple[float, float]:
    """Seconds for CNTK and for us, once both are seen to give the same answer."""
    session = open_session(model)
    feed, arrays = make_batch(session, size)
    np.savez(folder / "batch.npz", **arrays)
    output, loss = session.signature.outputs[0], folder / "loss"
    command = [cntk, "-B", HERE / "cntk_time.py", model, output.id, folder / "batch.npz", folder / "result.npz"]
    command += [loss] if gradients else []
    # Without this, the MKL inside CNTK takes a slow path on AMD processors.
    finished = subprocess.run(command, env=os.environ | {"MKL_DEBUG_CPU_TYPE": "5"}, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"CNTK failed on {model}:\n{finished.stderr.partition('[CALL STACK]')[0]}")
    with np.load(folder / "result.npz") as result:
        theirs = dict(result)
    if gradients:
        session = open_session(loss, gradients="all")
        feed |= {entry.name: 1.0 for entry in session.signature.inputs if entry.role == "output_gradient"}
        entries = [entry for entry in session.signature.outputs if entry.role == "gradient" and entry.id in theirs]
        results = session.run(feed)
        answer, expected = flat(results[e.name] for e in entries), flat(theirs[e.id] for e in entries)
    else:
        answer, expected = flat(session.run(feed)[output.name]), theirs["answer"]
    error = np.linalg.norm(answer - expected) / np.linalg.norm(expected)
    if not error <= (GRADIENT_TOLERANCE if gradients else TOLERANCE):
        sys.exit(f"our answer for {model} differs from CNTK's by {error:.1e}")
    return float(theirs["seconds"]), fastest([lambda: session.run(feed)])


def flat(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def chart(ratios: dict[str, float]) -> str:
    left, scale, row = 190, 440 / max(ratios.values()), 20
    height = row * len(ratios) + 34
    shapes = [
        f'<rect width="700" height="{height}" fill="white"/><text x="{left}" y="16">times the speed of CNTK</text>'
    ]
    for y, (label, ratio) in zip(range(26, height, row), ratios.items(), strict=False):
        shapes.append(
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(label)}</text>'
            f'<rect x="{left}" y="{y}" width="{ratio * scale:.0f}" height="15" fill="#3b75af"/>'
            f'<text x="{left + ratio * scale + 6:.0f}" y="{y + 12}">{ratio:.1f}</text>'
        )
    shapes.append(f'<path d="M{left + scale:.0f} 22V{height - 8}" stroke="black" stroke-dasharray="3"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" style="font: 12px sans-serif">'
    return "\n".join([head, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cntk", help="a Python interpreter that has CNTK 2.7")
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--gradients", action="store_true", help="time the gradients of all parameters instead")
    parser.add_argument("--chart", type=Path, help="where to write an SVG chart")
    arguments = parser.parse_args()
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.models:
            subprocess.run([arguments.cntk, "-B", HERE / "architectures.py", folder], check=True)
        print("| model | batch | CNTK ms | ours ms | times CNTK |\n|---|--:|--:|--:|--:|")
        for model in arguments.models or sorted(Path(folder).glob("*.model")):
            for size in arguments.sizes:
                theirs, ours = measure(arguments.cntk, model, size, Path(folder), arguments.gradients)
                ratios[f"{model.stem}, batch {size}"] = theirs / ours
                print(
                    f"| {model.stem} | {size} | {theirs * 1e3:.3f} | {ours * 1e3:.3f} | {theirs / ours:.1f} |",
                    flush=True,
                )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios.values()):.1f}, worst {min(ratios.values()):.1f}.")
    if arguments.chart:
        arguments.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
