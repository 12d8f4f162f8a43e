"""Runs the tests that `cntk2onnx export-cases` wrote on another ONNX runtime, which must be installed.

    cntk2onnx export-cases conformance/cases -o onnx-tests --all-outputs --target portable
    python conformance/other_runtimes.py openvino onnx-tests --at-least 150

A runtime may reject a file, as long as enough others are right. It may never give a wrong number.
"""

import argparse
import importlib
import json
import multiprocessing
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

SECONDS_PER_TEST = 120
RIGHT, REJECTED, WRONG = 0, 1, 3
"""The exit status of a test's process. A crash, which has another, counts as a rejection."""


def run_openvino(openvino, path, inputs, count):
    results = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
    return [results[position] for position in range(count)]


def run_tract(tract, path, inputs, count):
    """tract compiles for the shapes of one call."""
    model = tract.onnx().load(path)
    for position, array in enumerate(inputs.values()):
        model.set_input_fact(position, ",".join([*map(str, array.shape), f"{array.dtype.kind}{8 * array.itemsize}"]))
    for position in range(count):
        model.set_output_fact(position, None)
    return [result.to_numpy() for result in model.into_model().into_runnable().run(list(inputs.values()))]


# For each runtime, how to call it and the smallest rtol that it can meet. OpenVINO computes doubles in float32.
RUNTIMES = {"openvino": (run_openvino, 1e-4), "tract": (run_tract, 0)}


def tensors(data_set, side):
    count = len(list(data_set.glob(f"{side}_*.pb")))
    stored = (onnx.load_tensor(data_set / f"{side}_{position}.pb") for position in range(count))
    return {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in stored}


def run_test(runtime, test):
    run, finest_rtol = RUNTIMES[runtime]
    tolerances = json.loads((test / "data.json").read_text())
    widening = finest_rtol / tolerances["rtol"] if tolerances["rtol"] < finest_rtol else 1
    rtol, atol = tolerances["rtol"] * widening, tolerances["atol"] * widening
    for data_set in sorted(test.glob("test_data_set_*")):
        inputs, outputs = tensors(data_set, "input"), tensors(data_set, "output")
        try:
            results = run(sys.modules[runtime], str(test / "model.onnx"), inputs, len(outputs))
        except Exception as error:  # Each runtime has its own.
            print(f"rejected {test}: {' '.join(str(error).split())[:300]}", flush=True)
            sys.exit(REJECTED)
        for (name, expected), result in zip(outputs.items(), results, strict=True):
            if result.shape != expected.shape or not np.allclose(result, expected, rtol, atol, equal_nan=True):
                found, wanted = (f"{array.shape} {array.ravel()[:4]}" for array in (result, expected))
                print(f"WRONG {data_set}: {name} is {found}, expected {wanted}", flush=True)
                sys.exit(WRONG)


def status_of(runtime, test):
    """Each test has a process of its own, because a runtime may crash or hang on a file."""
    process = multiprocessing.get_context("fork").Process(target=run_test, args=(runtime, test))
    process.start()
    process.join(SECONDS_PER_TEST)
    process.kill()
    process.join()
    if process.exitcode < 0:
        print(f"rejected {test}: the runtime crashed or ran out of time", flush=True)
    return process.exitcode


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--at-least", type=int, default=1, metavar="N", help="how many tests must be right")
    options = parser.parse_args(argv)
    sys.modules["openvino.tools.ovc"] = None  # OpenVINO's converter, which is the part that sends telemetry.
    importlib.import_module(options.runtime)
    tests = sorted(model.parent for model in options.folder.rglob("model.onnx"))
    counts = Counter(status_of(options.runtime, test) for test in tests)
    right, wrong = counts[RIGHT], counts[WRONG]
    print(f"{options.runtime}: {right} right, {wrong} wrong, {len(tests) - right - wrong} rejected")
    if right < options.at_least:
        print(f"At least {options.at_least} must be right.")
    return int(wrong > 0 or right < options.at_least)


if __name__ == "__main__":
    sys.exit(main())
