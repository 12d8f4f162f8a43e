"""What recipes are written with: inputs that know their data, seeded parameters, and the step that records."""

import multiprocessing
import os
import tempfile
import zlib

import numpy as np

import cntk as C
from cntk2onnx_conformance import recorder

RECIPES = {}
RAGGED = ((4, 1, 3),)
RAGGED_THEN_SINGLE = (*RAGGED, (1,))
SECONDS_PER_CASE = 120


def case(variants=None, **options):
    """Registers `build(kit, **variant)`, which returns one output or a list. `options` are those of `Kit.record`."""

    def register(build):
        for suffix, variant in (variants or {"": {}}).items():
            name = "-".join(filter(None, [build.__name__.replace("_", "-"), suffix]))
            group = build.__module__.rpartition(".")[2]
            RECIPES[group + "/" + name] = (build, variant, options)
        return build

    return register


def uniform(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def among(*values):
    """For ties, indices and flags."""
    return lambda rng, shape: rng.choice(values, shape)


def cycling(*values):
    """For values that must all occur, in this order in every sequence."""
    return lambda rng, shape: np.resize(values, shape)


one_hot = recorder.one_hot_rows


def joined(*outputs):
    """The outputs behind one that holds them all, since a case has the gradient of its first output only."""
    flat = [output if len(output.shape) == 1 else C.reshape(output, (-1,)) for output in outputs]
    return [C.splice(*flat), *outputs]


class Kit:
    """Seeded by `name`. A recipe may set `dtype` and `save(function, path)`."""

    def __init__(self, name):
        self.rng = np.random.RandomState(zlib.crc32(name.encode()))
        self.dtype = np.float32
        self.save = C.Function.save
        self.draws = {}

    def input(self, axes, shape, draw=None, sparse=False, gradient=True, name=None):
        name = f"x{len(self.draws)}" if name is None else name
        variable = C.input_variable(shape, self.dtype, gradient and not sparse, sparse, axes, name)
        self.draws[variable.uid] = draw or (one_hot if sparse else uniform(-1, 1))
        return variable

    def batch(self, shape, draw=None, **options):
        return self.input([C.Axis.default_batch_axis()], shape, draw, **options)

    def sequence(self, shape, draw=None, axis=None, **options):
        axis = C.Axis(axis) if axis else C.Axis.default_dynamic_axis()
        return self.input([C.Axis.default_batch_axis(), axis], shape, draw, **options)

    def parameter(self, *shape, low=-0.8, high=0.8, name=""):
        return C.parameter(init=np.asarray(self.rng.uniform(low, high, shape), self.dtype), name=name)

    def constant(self, value):
        return C.constant(np.asarray(value, self.dtype))

    def scramble(self, function):
        """Layers start with zero biases, which would hide a bias that is lost or misplaced."""
        for parameter in function.parameters:
            parameter.value = np.asarray(self.rng.uniform(-0.8, 0.8, parameter.shape), parameter.dtype)
        return function

    def feeds(self, arguments, batches, free_size=6):
        def draw(variable, shape):
            return self.draws[variable.uid](self.rng, shape)

        return [recorder.made_up_feed(arguments, lengths, draw, free_size) for lengths in batches]

    def record(self, outputs, folder, batches=RAGGED, substitute=None, gradients=True, **options):
        function = C.combine(outputs) if isinstance(outputs, list) else outputs
        with tempfile.TemporaryDirectory() as scratch:
            path = os.path.join(scratch, "model")
            self.save(function, path)
            model = recorder.ModelFile(path, substitute=substitute)
            recorder.record(model, self.feeds(model.arguments, batches), folder, gradients, **options)


def in_own_process(job, *arguments):
    """Whether `job` succeeded. CNTK can crash, and it numbers its uids through the life of a process."""

    def run():
        C.cntk_py.set_max_num_cputhreads(1)
        job(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(SECONDS_PER_CASE)
    process.terminate()
    return process.exitcode == 0
