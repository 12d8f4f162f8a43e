"""The domain cntk2onnx.sampling: random draws as pure functions of a state.

ONNX Runtime's own generators cannot resume, and their streams are correlated across seeds. Here `rng` is int64 [2],
a seed and an offset, and `key` is an int64 scalar that tells one node from another. Every (seed, offset, key) names an
independent stream. A third number in `rng`, if there is one, says how many draws of the stream to skip.
Arithmetic is in double; a result takes the type of its parameters.
"""

import math

from onnx import helper
from onnxscript import DOUBLE, INT64, UINT64, script
from onnxscript import opset18 as op
from onnxscript.values import Opset

from cntk2onnx_custom_ops.library import DOMAINS, SAMPLING
from cntk2onnx_custom_ops.tensor_types import Real

domain = Opset(SAMPLING, DOMAINS[SAMPLING])

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed numbers.
GAMMA = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64

# A literal in a script is a float32, which holds a power of two exactly, but not this.
TWO_PI = helper.make_tensor("two_pi", DOUBLE.dtype, [], [math.tau])
GRID_STEP = 2.0**-52
ZERO = helper.make_tensor("zero", DOUBLE.dtype, [1, 1], [0.0])

# How many runs of its rejection sampler CNTK's RandomSampleInclusionFrequencyNode averages.
EXPERIMENTS = 10


@script(domain)
def Mix(counter: INT64) -> INT64:
    """The output of SplitMix64 in the state `counter`."""
    # Shifts need an unsigned type, and older runtimes multiply only signed ones, which wrap to the same bits.
    x = op.Cast(counter, to=UINT64.dtype)
    x = op.BitwiseXor(x, op.BitShift(x, 30, direction="RIGHT"))
    x = op.Cast(op.Cast(x, to=INT64.dtype) * FIRST_MULTIPLIER, to=UINT64.dtype)
    x = op.BitwiseXor(x, op.BitShift(x, 27, direction="RIGHT"))
    x = op.Cast(op.Cast(x, to=INT64.dtype) * SECOND_MULTIPLIER, to=UINT64.dtype)
    return op.Cast(op.BitwiseXor(x, op.BitShift(x, 31, direction="RIGHT")), to=INT64.dtype)


@script(domain)
def Unit(rng: INT64, key: INT64, shape: INT64) -> DOUBLE:
    """Uniform draws strictly between 0 and 1, so that their logarithms are finite and never zero."""
    # Seed, key and offset are hashed in turn: streams that were merely shifted would repeat each other's draws.
    start = Mix(Mix(Mix(op.Gather(rng, 0) + GAMMA) + key) + op.Gather(rng, 1))
    size = op.Cast(op.ReduceProd(op.Cast(shape, to=DOUBLE.dtype), keepdims=0), to=INT64.dtype)  # CUDA lacks int64.
    skipped = op.Gather(op.Concat(rng, [0], axis=0), 2)
    counters = (op.Range(0, size, 1) + skipped) * GAMMA + start
    top_bits = op.BitShift(op.Cast(Mix(counters), to=UINT64.dtype), 12, direction="RIGHT")
    return op.Reshape((op.Cast(top_bits, to=DOUBLE.dtype) + 0.5) * GRID_STEP, shape, allowzero=1)


@script(domain)
def Uniform(rng: INT64, key: INT64, shape: INT64, low: Real, high: Real) -> Real:
    """Uniform draws in [low, high)."""
    origin = op.Cast(low, to=DOUBLE.dtype)
    draws = op.CastLike(origin + (op.Cast(high, to=DOUBLE.dtype) - origin) * Unit(rng, key, shape), low)
    # Rounding can reach the end that the interval excludes.
    return op.Where(draws < high, draws, low)


@script(domain)
def Normal(rng: INT64, key: INT64, shape: INT64, mean: Real, scale: Real) -> Real:
    """Normal draws with standard deviation `scale`, by the Box-Muller transform."""
    radius = op.Sqrt(op.Log(Unit(rng, key, shape)) * -2.0)
    angle = Unit(rng, Mix(key + GAMMA), shape) * op.Constant(value=TWO_PI)
    return op.CastLike(radius * op.Sin(angle), mean) * scale + mean


@script(domain)
def Gumbel(rng: INT64, key: INT64, shape: INT64, location: Real, scale: Real) -> Real:
    """Draws from the Gumbel distribution of maxima."""
    return location - op.CastLike(op.Log(-op.Log(Unit(rng, key, shape))), location) * scale


@script(domain)
def Bernoulli(rng: INT64, key: INT64, shape: INT64, mean: Real) -> Real:
    """1 with probability `mean`, otherwise 0."""
    return op.CastLike(Unit(rng, key, shape) < op.Cast(mean, to=DOUBLE.dtype), mean)


@script(domain)
def Probabilities(weights: Real, needed: INT64) -> DOUBLE:
    """Weights over their sum. The run fails unless all are finite, none is negative and `needed` are positive."""
    wide = op.Cast(weights, to=DOUBLE.dtype)
    # Each check reshapes a zero to [1 + faults, 1 + faults]. Optimizers drop a Reshape with only one unknown size.
    zero = op.Constant(value=ZERO)
    unusable = op.ReduceSum(op.Cast(op.Or(op.Not(wide >= 0.0), op.IsInf(wide)), to=INT64.dtype))
    weights_must_be_finite_and_not_negative = op.Reshape(zero, op.Add(unusable, [1, 1]))
    shares = wide / (op.ReduceSum(wide) + op.ReduceSum(weights_must_be_finite_and_not_negative, keepdims=0))
    missing = op.Max(needed - op.ReduceSum(op.Cast(shares > 0.0, to=INT64.dtype)), 0)
    too_few_classes_have_weight = op.Reshape(zero, op.Add(missing, [1, 1]))
    return shares + op.ReduceSum(too_few_classes_have_weight, keepdims=0)


@script(domain)
def Sample(rng: INT64, key: INT64, weights: Real, count: INT64) -> INT64:
    """`count` independent draws of a class, each with probability proportional to its weight."""
    shape = op.Unsqueeze(count, [0])
    cumulative = op.CumSum(Probabilities(weights, op.Constant(value_int=1)), 0)
    targets = Unit(rng, key, shape) * op.Gather(cumulative, -1)
    # Bisect for the first class that reaches each target; comparing all pairs would take classes x count memory.
    classes = op.Size(cumulative)
    low = op.Expand(0, shape)
    high = op.Expand(classes - 1, shape)
    halvings = op.Cast(op.Log(op.Cast(classes, to=DOUBLE.dtype)) * 1.5, to=INT64.dtype) + 1  # 1.5 > 1 / ln 2
    for _ in range(halvings):
        middle = (low + high) / 2
        falls_short = op.Gather(cumulative, middle) < targets
        low = op.Where(falls_short, middle + 1, low)
        high = op.Where(falls_short, high, middle)
    return low


@script(domain)
def Race(rng: INT64, key: INT64, probabilities: DOUBLE, count: INT64) -> INT64:
    """In each row, the first `count` different classes that repeated draws would yield, in that order."""
    # Each class first turns up after an exponential wait at its own rate, so no draw has to be rejected.
    speeds = probabilities / -op.Log(Unit(rng, key, op.Shape(probabilities)))
    _, winners = op.TopK(speeds, op.Unsqueeze(count, [0]))
    return winners


@script(domain)
def SampleDistinct(rng: INT64, key: INT64, weights: Real, count: INT64) -> INT64:
    """`count` different classes, each drawn by weight from those that are left."""
    return Race(rng, key, Probabilities(weights, count), count)


@script(domain)
def LogComplement(p: DOUBLE) -> DOUBLE:
    """log(1 - p), accurate for a tiny p too. ONNX has no log1p."""
    rest = 1.0 - p
    return op.Where(rest < 1.0, op.Log(rest) * (p / (1.0 - rest)), -p)


@script(domain)
def Frequency(weights: Real, count: INT64) -> Real:
    """How often Sample is expected to draw each class."""
    return op.CastLike(Probabilities(weights, op.Constant(value_int=1)) * op.Cast(count, to=DOUBLE.dtype), weights)


@script(domain)
def FrequencyDistinct(rng: INT64, key: INT64, weights: Real, count: INT64) -> Real:
    """CNTK's estimate of the chance that SampleDistinct includes each class: 1 - (1 - p) ^ tries.

    `tries` is the mean, over ten experiments, of the number of draws it takes to see `count` different classes.
    """
    p = Probabilities(weights, count)
    rows = op.Expand(p, op.Constant(value_ints=[EXPERIMENTS, 1]))
    winners = Race(rng, key, rows, count)
    # The mass still unseen before each winner is summed from its parts: 1 minus the rest would cancel.
    losers = op.ScatterElements(rows, winners, op.Expand(op.CastLike(0.0, p), op.Shape(winners)), axis=1)
    unseen = op.Min(op.CumSum(op.Gather(p, winners), 1, reverse=1) + op.ReduceSum(losers, [1]), 1.0)
    # The repeats before each winner are geometric, so they are drawn in one step however many they are.
    repeats = op.Floor(op.Log(Unit(rng, Mix(key + GAMMA), op.Shape(winners))) / LogComplement(unseen))
    tries = op.ReduceSum(repeats + 1.0, keepdims=0) / EXPERIMENTS
    # 1 - exp(-x) = 2 t / (1 + t) with t = tanh(x / 2), which keeps the digits of rare classes.
    t = op.Tanh(LogComplement(p) * tries * -0.5)
    return op.CastLike(2.0 * t / (1.0 + t), weights)
