"""Runs each step's op on operands, from the leaves to the chosen outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from cntk2onnx import core
from cntk2onnx.errors import Error, GraphError, UnsupportedError
from cntk2onnx.graph.attributes import check_attributes
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx.lowering import loops
from cntk2onnx.lowering.crops import Crops
from cntk2onnx.lowering.idioms import IDIOMS
from cntk2onnx.lowering.ops import user
from cntk2onnx.lowering.ops.context import Call, Context
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import Op, all_ops
from cntk2onnx.lowering.origins import Origins
from cntk2onnx.lowering.steps import Step, Steps, components
from cntk2onnx.lowering.streaming import check_streams


def find_op(step: Step) -> Op | None:
    if step.op == user.USER_FUNCTION and user.implementation(step.attributes) is None:
        return None
    return all_ops().get(step.op) or IDIOMS.get(step.op)


def unsupported(index: GraphIndex, steps: Steps) -> list[str]:
    return [index.describe(step.function) + _advice(step) for step in steps.values() if find_op(step) is None]


def _advice(step: Step) -> str:
    if step.op != user.USER_FUNCTION:
        return ""
    if user.is_reshape_batch(step.function):
        return f": Keras did not save the shape of its result. Give it with --shape {step.function.uid}=N,..."
    return f": its code is not in the file. {user.ways_out(step.attributes['op_name'])}"


class Walk:
    def __init__(self, index: GraphIndex, steps: Steps, context: Context) -> None:
        if missing := unsupported(index, steps):
            raise UnsupportedError(
                f"{len(missing)} of the nodes that the outputs need cannot be exported:\n  "
                + "\n  ".join(missing)
                + "\nChoose other nodes with --outputs, or cut the graph after these with --inputs."
            )
        self.index, self.steps, self.context = index, steps, context
        self.values: dict[GraphVariable, Operand] = {}
        self._crops = Crops(self)
        self.origins = Origins(index)

    def op(self, step: Step) -> Op:
        op = find_op(step)
        assert op is not None
        return op

    def call(self, step: Step) -> Call:
        """What the op is told, once the step is known to have inputs and attributes of the kinds that it takes."""
        self.op(step).check_count(len(step.inputs))
        check_attributes(step.op, step.attributes)
        attributes = self._crops.attributes(step) if step.op == "Crop" else step.attributes
        function, ids = step.function, [x.uid for x in step.inputs]
        return Call(
            function.uid, attributes, self.context, ids, len(function.outputs), function in self.context.carrying
        )

    def assigned(self) -> list[GraphVariable]:
        """The variables that some step overwrites."""
        targets: dict[GraphVariable, None] = {}
        for step in self.steps.values():
            op = self.op(step)
            places = op.assigns + (op.assigns_in_training if self.context.training else ())
            for variable in (step.inputs[i] for i in places if i < len(step.inputs)):
                if variable.kind not in (Kind.PARAMETER, Kind.CONSTANT):
                    raise GraphError(
                        f"{self.index.describe(step.function)} assigns to {variable.uid}, which is not stored"
                    )
                targets[variable] = None
        return list(targets)

    def run(self, leaf: Callable[[GraphVariable], Operand]) -> Mapping[GraphVariable, Operand]:
        self.values.update((variable, leaf(variable)) for variable in self.steps.leaves)
        for component in components(self.steps.values(), self.needs):
            if len(component) > 1 or component[0] in self.needs(component[0]):
                loops.translate_cycle(self, component)
            else:
                self.values.update(self.apply(component[0], self.values))
        if self.context.streaming:
            check_streams(self)
        return self.values

    def needs(self, step: Step) -> list[Step]:
        return self.steps.producers(step.inputs)

    def apply(self, step: Step, values: Mapping[GraphVariable, Operand]) -> dict[GraphVariable, Operand]:
        with self.blame(step), core.originating(self.origins.label(step.function)):
            call = self.call(step)
            operands = same_type(step.inputs, [values[x] for x in step.inputs])
            if operands and operands[0].dtype.kind != "f" and step.op != "Cast":
                raise UnsupportedError(f"it computes on {operands[0].dtype}, a type that CNTK only stores")
            result = self.op(step).translate(call, *operands)
            results = result if isinstance(result, tuple) else (result,)
            if len(results) != len(step.function.outputs):
                raise GraphError(f"the number of its outputs must be {len(results)}, not {len(step.function.outputs)}")
            return dict(zip(step.function.outputs, results, strict=True))

    @contextmanager
    def blame(self, step: Step) -> Iterator[None]:
        """Names the node in an error. Only an `Error` is the model's fault; any other is a bug, and keeps its type."""
        try:
            yield
        except Error as error:
            error.args = (f"{self.index.describe(step.function)}: {error}",)
            raise
        except OverflowError as error:
            raise GraphError(f"{self.index.describe(step.function)}: a size or an offset is beyond 64 bits") from error
        except Exception as error:
            error.add_note(f"It happened while translating {self.index.describe(step.function)}.")
            raise


def same_type(variables: Sequence[GraphVariable], operands: Sequence[Operand]) -> list[Operand]:
    """CNTK converts constants to the type of the other operands, and float16 batch norm has float32 parameters."""
    ranked = sorted(zip(variables, operands, strict=True), key=lambda pair: pair[0].kind == Kind.CONSTANT)
    return [
        x if x.dtype == ranked[0][1].dtype else x.with_value(core.cast(x.value, ranked[0][1].dtype)) for x in operands
    ]
