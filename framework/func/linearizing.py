"""`linearize`: one run of a function, and then its derivative along any number of tangents."""

from collections.abc import Sequence
from typing import Any

from framework.calculus.excerpts import apply_again, is_repeatable
from framework.calculus.forward import Dual, result_streams, split_stream
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.streams import Stream
from framework.calculus.taylor import Series, Taylor
from framework.core.levels import new_level
from framework.core.placement import zeros_beside
from framework.core.tensor import Tensor, wrap
from framework.func.arguments import Function, as_tangents, tensors
from framework.func.forward import is_recording, jvp
from framework.func.scope import PartialCall, Scope
from prim.families import Composite
from prim.kernel_context import KernelSettings
from prim.op import Op
from prim.operand import LITERALS, Attrs
from prim.value import Value


class _Recorder(Taylor):
    """Only notes the ops that are applied."""

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if isinstance(op, Composite) and not op.is_pending:
            return op.decompose(operands, attrs)
        return self.record(op, operands, attrs)


class _Linearization:
    """The ops of one run. Its values are held as tensors, which the body of a loop can capture."""

    def __init__(self, recorder: _Recorder, arguments: list[Series], results: list[Value]) -> None:
        self._applications = list(dict.fromkeys(recorder.producers.values()))
        self._arguments = arguments
        self._results = results
        values = [x for node in self._applications for x in (*node.inputs, *node.outputs)]
        self._held = {
            id(x): wrap(recorder.primal(x))
            for x in (*values, *arguments, *results)
            if type(x) not in LITERALS
        }

    def __call__(self, tangents: Sequence[Value | None]) -> list[Value]:
        nodes = self._applications
        opaque = next((node.op.name for node in nodes if not is_repeatable(node.op)), None)
        if is_recording() and opaque is None:
            # The compiler merges the second run with the first, and may use Taylor mode.
            primals = [self._held[id(x)] for x in self._arguments]
            given = [None if x is None else wrap(x) for x in tangents]
            return [x.value for x in jvp(self._run_again, primals, given)[1]]
        note_expansion("linearize", Cause.OPAQUE_OP, opaque)
        pairs = zip(self._arguments, tangents, strict=True)
        streams = {id(x): None if tangent is None else Stream(tangent) for x, tangent in pairs}
        with KernelSettings():
            for node in nodes:
                if any(incoming := [streams.get(id(x)) for x in node.inputs]):
                    outputs = tuple(map(self._value, node.outputs))
                    result = outputs if node.op.multiple else outputs[0]
                    operands = list(map(self._value, node.inputs))
                    found = _push(node.op, incoming, operands, result, node.attrs)
                    streams.update(zip(map(id, node.outputs), found, strict=True))
        ends = [(streams.get(id(y)), y) for y in self._results]
        return [stream.value if stream else zeros_beside(y) for stream, y in ends]

    def _run_again(self, *arguments: Tensor) -> list[Tensor]:
        computed = {id(out) for node in self._applications for out in node.outputs}
        outside = {key: x.value for key, x in self._held.items() if key not in computed}
        outside |= {id(x): new.value for x, new in zip(self._arguments, arguments, strict=True)}
        return list(map(wrap, apply_again(self._applications, self._results, outside)))

    def _value(self, x: Any) -> Any:
        return x if type(x) in LITERALS else self._held[id(x)].value


def _push(
    op: Op, streams: Sequence[Stream | None], operands: Sequence[Any], result: Any, attrs: Attrs
) -> list[Stream | None]:
    if not isinstance(op, Composite):
        return result_streams(op, streams, operands, result, attrs)
    # A pending derivative has no rule but its decomposition.
    level = new_level()
    pairs = zip(operands, streams, strict=True)
    duals = [Dual(x, stream.value, level, stream.live) if stream else x for x, stream in pairs]
    return [split_stream(y, level)[1] for y in op(*duals, **attrs)]


def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Compute `fun(*primals)`, and a function that gives its derivative along any tangents.

    Args:
        fun: A function of tensors, or of trees of them.
        primals: Its arguments.
        has_aux: Whether `fun` returns `(result, aux)`. Then `aux` comes back as a third item.

    Returns:
        The result, and a function of a tangent for each primal, which does not call `fun` again.

    Example:
        >>> value, push_forward = fw.func.linearize(lambda x: x**3, 2.0)
        >>> push_forward(1.0).item(), push_forward(0.5).item()
        (12.0, 6.0)
    """
    call = PartialCall.of_all("linearize", fun, primals)
    with Scope("linearize") as scope:
        scope.level.differentiating = "linearize"
        recorder = _Recorder(scope.level)
        arguments = [Series(x, recorder, frozenset({0})) for x in call.values]
        structure, results, aux = call.run(scope, arguments, has_aux)
        results = list(map(scope.release, results))
        aux = scope.release_all(aux, recorder.primal)
    linearization = _Linearization(recorder, arguments, results)

    def push_forward(*tangents: Any) -> Any:
        given = as_tangents("linearize: tangents", tangents, call.structure, call.values)
        return tensors(structure, linearization(given))

    result = tensors(structure, map(recorder.primal, results))
    return (result, push_forward, aux) if has_aux else (result, push_forward)
