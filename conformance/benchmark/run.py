"""Times this project beside real CNTK on the CPU, or beside PyTorch on any device."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from chart import chart
from measurement import HERE, Measurement


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cntk", nargs="?", help="a Python interpreter that has CNTK 2.7")
    parser.add_argument("models", nargs="*", type=Path, help="files to time instead of the benchmark's architectures")
    parser.add_argument("--device", help="cuda, cuda:N or cpu: time there beside PyTorch, which must be installed")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--chart", type=Path, help="where to write an SVG chart")
    modes = parser.add_mutually_exclusive_group()
    for mode, meaning in (
        ("gradients", "time the gradients of all parameters"),
        ("training", "time a Trainer's step"),
        ("int8", "time our int8 file"),
    ):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=meaning)
    parser.set_defaults(mode="inference")
    arguments = parser.parse_args()
    if bool(arguments.cntk) == bool(arguments.device):
        parser.error("name either an interpreter that has CNTK, or a --device")
    if arguments.device and arguments.mode not in ("inference", "training"):
        parser.error("beside PyTorch, only inference and --training are timed")
    return arguments


def main() -> None:
    arguments, ratios = parse(), {}
    peer = "CNTK" if arguments.cntk else "PyTorch"
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.models:
            subprocess.run([arguments.cntk or sys.executable, "-B", HERE / "architectures.py", folder], check=True)
        print(f"| model | batch | {peer} ms | ours ms | times {peer} |\n|---|--:|--:|--:|--:|")
        for model in arguments.models or sorted(Path(folder).glob("*.model")):
            for size in arguments.sizes:
                row = Measurement(model, size, arguments.mode, Path(folder))
                theirs, ours = (
                    row.beside_cntk(arguments.cntk) if arguments.cntk else row.beside_pytorch(arguments.device)
                )
                ratio = ratios[f"{model.stem}, batch {size}"] = theirs / ours
                print(f"| {model.stem} | {size} | {theirs * 1e3:.3f} | {ours * 1e3:.3f} | {ratio:.1f} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios.values()):.1f}, worst {min(ratios.values()):.1f}.")
    if arguments.chart:
        arguments.chart.write_text(chart(ratios, peer))


if __name__ == "__main__":
    main()
