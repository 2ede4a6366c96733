"""Traces the methods of a `PyLayer` into one op that holds a graph for each of them."""

from collections.abc import Callable, Sequence
from typing import Any

from framework.calculus.graph_rules import given, present, types_of
from framework.control.blocks import Block, Closure
from framework.control.custom_derivative import pylayer
from framework.core.taped import tape_of
from framework.func.custom.pylayer_call import Invocation
from prim.errors import NotConcreteError
from prim.op import Flags
from prim.shapes import Type, type_of
from prim.value import Value


def apply_traced(invocation: Invocation, values: Sequence[Value]) -> Any:
    """Record the layer's application, and return its result.

    Its derivatives are traced now too, while the tensors that they close over can be captured.
    """
    name = invocation.layer.__name__
    forward = Block(f"{name}.forward")
    with forward.tracing():
        arguments = [forward.parameter(type_of(x), tape_of(x) is not None) for x in values]
        residuals = invocation.forward(arguments)
        forward.finish(residuals.take_results())
    argument_types = types_of(values)
    result_types = types_of(forward.results)
    blocks = {"forward": forward}

    def trace_derivative(key: str, rule: Callable[..., Any], seed_types: Sequence[Type]) -> Flags:
        block = blocks[key] = Block(f"a derivative of {name}")
        with block.tracing():
            groups = [
                [block.parameter(value_type).value for value_type in types]
                for types in (argument_types, result_types, seed_types)
            ]
            derivatives = rule(*groups)
            block.finish(given(derivatives))
        if block.written:
            raise NotConcreteError(
                f"A derivative of {name} changes a tensor or draws random numbers"
            )
        return present(derivatives)

    needs_gradient = any(tape_of(x) is not None for x in values)
    pulled = trace_derivative("backward", residuals.vjp, result_types) if needs_gradient else ()
    pushed = (
        trace_derivative("tangent", residuals.jvp, argument_types) if invocation.has_jvp else ()
    )
    closure = Closure(list(blocks.values()))
    graphs = {key: closure.graph(block) for key, block in blocks.items()}
    start = len(closure.state)
    results = pylayer(
        *closure.initial_state,
        *values,
        *closure.constants,
        name=name,
        backward=graphs.get("backward"),
        tangent=graphs.get("tangent"),
        forward=graphs["forward"],
        start=start,
        stop=start + len(values),
        pulled=pulled,
        pushed=pushed,
    )
    return residuals.returned(closure.commit(results))
