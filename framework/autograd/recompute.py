"""`recompute`: trades a second forward pass for the memory that a backward pass would hold."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.calculus.graph_rules import (
    batch_graph,
    example_types,
    given,
    jvp_graph,
    present,
    spread,
    types_of,
)
from framework.calculus.reverse import graph_vjp
from framework.control.blocks import Block, Closure
from framework.control.graph_op import GraphOp, Runner
from framework.core import tree
from framework.core.bodies import Body
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.replay import evaluate
from framework.core.tensor import Tensor, wrap
from framework.dygraph import is_grad_enabled
from prim.errors import NotConcreteError
from prim.layout import batch_size
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import Value


class Checkpoint(GraphOp):
    """`body` of the operands, which are all that is kept for its gradient."""

    takes_masks = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(types_of(attrs["body"].outputs))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body("body", attrs["body"], types)]

    def execute(
        self, prepare: Callable[[Graph], Runner], arrays: list[np.ndarray], attrs: Attrs
    ) -> Sequence[Value]:
        return prepare(attrs["body"])(arrays)

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        body = prune(expand_gradients(attrs["body"]), keep_effects=False)
        return graph_vjp(body, operands, cotangent, wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        both, moved = jvp_graph(attrs["body"], types_of(operands), present(tangents))
        pushed = prune(both, both.outputs[len(moved) :], keep_effects=False)
        return spread(evaluate(pushed, [*operands, *given(tangents)]), moved)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        types, every = example_types(operands, batched), (True,) * len(attrs["body"].outputs)
        return self(
            *operands,
            body=batch_graph(attrs["body"], types, batched, batch_size(operands, batched), every)[
                0
            ],
        )


checkpoint = Checkpoint("checkpoint")


def recompute(
    function: Callable[..., Any],
    *args: Any,
    preserve_rng_state: bool = True,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping none of its intermediate values: the backward pass computes them again.

    The second pass sees the same parameters and random draws as the first, and updates no state again,
    whatever Paddle's two options say. A function that needs a tensor's value in Python is simply called.
    """
    if not is_grad_enabled():
        return function(*args, **kwargs)
    block = Block("recompute")
    try:
        with block.tracing():
            leaves, structure = tree.flatten(function(*args, **kwargs))
            # Plain values and tensors from outside are returned as they are.
            made = [
                k
                for k, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor) and leaf.value is leaf._held
            ]
            block.finish([leaves[k].value for k in made])
    except NotConcreteError:
        return function(*args, **kwargs)
    closure = Closure([block])
    results = closure.commit(
        checkpoint(*closure.initial_state, *closure.constants, body=closure.graph(block))
    )
    for k, result in zip(made, results, strict=True):
        leaves[k] = wrap(result)
    return tree.unflatten(structure, leaves)
