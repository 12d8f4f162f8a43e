"""User functions for tests."""

import numpy as np

import cntk2onnx as C

SEQUENCES = [np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[-1, 2]])]


def like(x, name=""):
    return C.output_variable(x.shape, x.dtype, x.dynamic_axes, name=name)


def each(function, *values):
    """On arrays, or on each sequence of lists."""
    return list(map(function, *values)) if isinstance(values[0], list) else function(*values)


def assert_sequences(actual, expected):
    assert list(map(len, actual)) == list(map(len, expected))
    np.testing.assert_allclose(np.concatenate(list(actual)), np.concatenate(expected), rtol=1e-5, atol=1e-6)


class Custom(C.UserFunction):
    """One input and one output, with the parts given as functions."""

    def __init__(self, x, forward, backward=None, declare=like):
        super().__init__([x], name="custom")
        self.compute, self.pull, self.declare = forward, backward, declare

    def infer_outputs(self):
        return [self.declare(self.inputs[0])]

    def forward(self, argument, device=None, outputs_to_retain=None):
        return argument, self.compute(argument)

    def backward(self, state, root_gradients):
        return self.pull(state, root_gradients) if self.pull else super().backward(state, root_gradients)


def square(x):
    return C.user_function(Custom(x, lambda x: each(np.square, x), lambda x, g: each(lambda x, g: 2 * x * g, x, g)))


class SumAndProduct(C.UserFunction):
    def __init__(self, a, b, name=""):
        super().__init__([a, b], name=name)
        self.asked = []

    def infer_outputs(self):
        return [like(self.inputs[0], "sum"), like(self.inputs[0], "product")]

    def forward(self, arguments, outputs, device=None, outputs_to_retain=None):
        outputs[self.outputs[0]], outputs[self.outputs[1]] = each(np.add, *arguments), each(np.multiply, *arguments)
        return arguments

    def backward(self, state, root_gradients, variables):
        self.asked.append(set(variables))
        gradients = [root_gradients[output] for output in self.outputs]
        for x in variables:
            terms = [
                each(lambda other, of_sum, of_product: of_sum + of_product * other, state[1 - i], *gradients)
                for i in range(2)
                if self.inputs[i] == x
            ]
            variables[x] = each(lambda *parts: sum(parts), *terms)

    @staticmethod
    def deserialize(inputs, name, state):
        return SumAndProduct(*inputs, name)
