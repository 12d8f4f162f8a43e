"""Composes graphs at random and records them with their gradients. Run it with a Python that has CNTK 2.7.

    python conformance/random_graphs.py FOLDER --count 500
    cntk2onnx verify --quiet FOLDER

A seed always gives the same graph. It is dropped where a mismatch would prove nothing: if CNTK refuses it, if CNTK's
results in float32 and float64 are far apart, or if CNTK's gradient disagrees with finite differences.
"""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import cntk as C
from cntk2onnx_conformance import recorder
from recipes.kit import Kit, in_own_process
from recipes.moves import MOVES

LARGEST_SAMPLE = 150
AGREEMENT = 1e-5
"""A tenth of what `verify` allows."""
STEP = 1e-6


class RandomGraph(Kit):
    def __init__(self, seed, dtype):
        super().__init__(f"random {seed}")
        self.dtype = dtype
        self.values = []

    def between(self, low, high):
        return int(self.rng.randint(low, high + 1))

    def coin(self):
        return bool(self.between(0, 1))

    def pick(self, options):
        return options[self.between(0, len(options) - 1)]

    def shuffled(self, items):
        items = list(items)
        self.rng.shuffle(items)
        return items

    def axis(self, x):
        return self.between(0, len(x.shape) - 1)

    def layer(self, layer, x):
        return self.scramble(layer(x))

    def partner(self, x):
        """Something that broadcasts with `x`: an earlier value, a new input or a parameter."""
        earlier = [v for v in self.values if v.shape == x.shape and v.dynamic_axes == x.dynamic_axes and v != x]
        if earlier and self.coin():
            return self.pick(earlier)
        shape = tuple(n if self.between(0, 3) else 1 for n in x.shape[self.axis(x) :])
        return self.input(x.dynamic_axes, shape) if self.between(0, 2) == 0 else self.parameter(*shape)

    def start(self):
        make = self.pick([self.sequence, self.sequence, self.batch])
        if self.between(0, 5) == 0:
            return C.times(make(6, sparse=True), self.parameter(6, 3)).output
        spatial = [self.between(3, 6) for _ in range(self.pick([0, 0, 0, 1, 2, 2]))]
        return make((self.between(2, 4), *spatial))

    def compose(self):
        """The first output, whose gradient is recorded, is the end of a chain; the second is some link in it."""
        self.values.append(self.start())
        for _ in range(self.between(3, 9)):
            x = self.values[-1]
            moves = [apply for apply, weight, fits in MOVES if fits(x) for _ in range(weight)]
            result = self.pick(moves)(self, x).outputs[0]
            if 0 < len(result.shape) <= 4 and np.prod(result.shape) <= LARGEST_SAMPLE:
                self.values.append(result)
        last = self.values[-1]
        return [last * self.parameter(*last.shape, low=0.5, high=1.5), C.alias(self.pick(self.values))]


def record(seed, dtype, folder):
    graph = RandomGraph(seed, dtype)
    with C.default_options(dtype=dtype):
        outputs = graph.compose()
    ragged = tuple(graph.shuffled([1, graph.between(2, 6), graph.between(2, 6), graph.between(1, 4)]))
    graph.record(outputs, str(folder), (ragged, (graph.between(1, 5),) * 3), origin=f"random graph {seed}")


def is_well_conditioned(single, double):
    with np.load(str(single / "data.npz")) as rough, np.load(str(double / "data.npz")) as fine:
        for key in fine.files:
            scale = max(np.abs(fine[key]).max(), 0.1)
            if not (scale < 1e3 and np.allclose(rough[key], fine[key], AGREEMENT, AGREEMENT * scale)):
                return False
        return any(fine[key].any() for key in fine.files if "gradient" in key and "lengths" not in key)


def check_gradients(folder):
    """Exits with an error unless, along a random direction, the recorded gradients give the slope that CNTK shows."""
    case, rng = json.loads((folder / "case.json").read_text()), np.random.RandomState(0)
    with np.load(str(folder / "data.npz")) as file:
        arrays = dict(file)

    def score(feed, shifts):
        function = C.load_model(str(folder / case["model"]))
        for parameter in function.parameters:
            parameter.value = parameter.value + shifts.get(parameter.uid, 0)
        values = []
        for index, entry in enumerate(case["inputs"]):
            key = f"{feed}/input/{index}"
            value, lengths = arrays[key] + shifts.get(entry["id"], 0), arrays.get(key + ".lengths")
            values.append(value if lengths is None else np.split(value, lengths.cumsum()[:-1]))
        output = function.outputs[0]
        # Keeping the state for a backward pass is what puts batch normalization into training mode.
        results = function.forward(recorder.bind(function, function.arguments, values), [output], {output})[1]
        value = recorder.to_arrays("value", output, recorder.from_cntk(output, results[output]))["value"]
        return (value * arrays[f"{feed}/seed"]).sum()

    for feed in range(case["feeds"]):
        gradients = {entry["id"]: arrays[f"{feed}/gradient/{i}"] for i, entry in enumerate(case["gradients"])}
        shifts = {uid: STEP * rng.uniform(-1, 1, gradient.shape) for uid, gradient in gradients.items()}
        measured = (score(feed, shifts) - score(feed, {uid: -shift for uid, shift in shifts.items()})) / 2
        promised = sum((gradients[uid] * shift).sum() for uid, shift in shifts.items())
        if not np.isclose(measured / STEP, promised / STEP, AGREEMENT, AGREEMENT):
            sys.exit(f"CNTK's gradient disagrees with finite differences; ops: {' '.join(case['ops'])}")


def make(seed, folder):
    with tempfile.TemporaryDirectory() as scratch:
        single, double = Path(scratch, "single"), Path(scratch, "double")
        recorded = in_own_process(record, seed, np.float32, single) and in_own_process(record, seed, np.float64, double)
        if not (recorded and is_well_conditioned(single, double) and in_own_process(check_gradients, double)):
            return False
        shutil.copytree(str(double if seed % 8 == 0 else single), str(folder / f"random-{seed}"))
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=100, help="how many graphs to keep")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    kept = 0
    for seed in itertools.count(options.first_seed):
        if kept == options.count:
            break
        if make(seed, options.folder):
            kept += 1
        else:
            print(f"dropped seed {seed}", file=sys.stderr)


if __name__ == "__main__":
    main()
