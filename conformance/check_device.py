"""Checks this project on a GPU in a few minutes: the recorded cases, streaming, a training run, and the benchmark.

The exit status is 1 if any step fails.
"""

import argparse
import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import cntk
import cntk2onnx
from cntk2onnx_conformance.cases import Case
from cntk2onnx_runtime import RunError, SetupError

HERE = Path(__file__).resolve().parent
EXAMPLE = HERE / "cases" / "example"
TRAINING_STEPS = 20


def recorded_cases(device: str) -> None:
    """Outputs and gradients against CNTK's, in both layouts."""
    for sequences in ("padded", "packed"):
        python("-m", "cntk2onnx", "verify", HERE / "cases", "--quiet", "--device", device, "--sequences", sequences)


def streaming(device: str) -> None:
    """The example tagger in chunks of two frames, against what CNTK made of the whole sentences."""
    target = "onnxruntime" if device == "cpu" else "cuda"
    session = cntk2onnx.Session(cntk2onnx.convert(EXAMPLE / "model.cntk", streaming=True, target=target), device)
    words, tags = example_sequences("inputs", "words"), example_sequences("outputs", "tags")
    stream = session.stream()
    for start in range(0, max(map(len, words)), 2):
        found = stream.feed({"words": [sentence[start : start + 2] for sentence in words]})["tags"]
        for chunk, wanted in zip(found, tags, strict=True):
            np.testing.assert_allclose(chunk, wanted[start : start + 2], rtol=1e-4, atol=1e-3)


def training(device: str) -> None:
    """The losses of a short run, against those on the CPU, which the tests compare with CNTK's."""
    there = cntk.cpu() if device == "cpu" else cntk.gpu(int(device.partition(":")[2] or 0))
    np.testing.assert_allclose(list(losses(there)), list(losses(cntk.cpu())), rtol=1e-3)


def benchmark(device: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise SetupError("the benchmark's peer is PyTorch: pip install torch")
    python(HERE / "benchmark" / "run.py", "--device", device)
    python(HERE / "benchmark" / "run.py", "--device", device, "--training", "--sizes", "32")


def example_sequences(side: str, name: str) -> list[np.ndarray]:
    place = [variable.name for variable in getattr(Case.read(EXAMPLE), side)].index(name)
    with np.load(EXAMPLE / "data.npz") as data:
        key = f"0/{side.removesuffix('s')}/{place}"
        return np.split(data[key], data[f"{key}.lengths"].cumsum()[:-1])


def losses(device: Any) -> Iterator[float]:
    model = cntk.load_model(EXAMPLE / "model.cntk")
    for parameter in model.parameters:
        parameter.value = parameter.value / 4  # It is trained already, and must have something to learn.
    loss = cntk.combine([output for output in model.outputs if output.name == "loss"])
    trainer = cntk.Trainer(None, loss, cntk.momentum_sgd(model.parameters, 1.0, 0.5))
    batch = {x: example_sequences("inputs", x.name) for x in loss.arguments}
    for _ in range(TRAINING_STEPS):
        trainer.train_minibatch(batch, device=device)
        yield trainer.previous_minibatch_loss_average


def python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, *arguments], check=True)


def main() -> int:
    steps = {step.__name__: step for step in (recorded_cases, streaming, training, benchmark)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu (default: cuda)")
    parser.add_argument("--steps", nargs="+", choices=steps, default=list(steps), help="(default: all)")
    arguments = parser.parse_args()
    failed = False
    for name in arguments.steps:
        try:
            steps[name](arguments.device)
            print(f"{name}: passed", flush=True)
        except (AssertionError, ValueError, RunError, SetupError, subprocess.CalledProcessError) as error:
            failed = True
            print(f"{name}: FAILED: {error}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
