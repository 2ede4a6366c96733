"""Restates random draws, which stay the same as in eager code to the last bit.

Generated code makes the uniform numbers. A normal draw needs NumPy's own logarithm and cosine, so a
scan makes those of all its steps before it starts.
"""

from collections.abc import Sequence

import numpy as np

import prim
from framework.calculus.batching import Batched, unbatch
from framework.compiler.native.guarded import Guarded
from framework.compiler.native.loop_algebra import Loop, rest_of
from framework.compiler.native.ops import DRAWS_PER_BLOCK, normal_from_uniform, philox
from framework.compiler.native.reasons import Lowered
from framework.compiler.passes.rewrites import constant_of
from framework.compiler.resizing import as_count
from framework.core.levels import new_level
from framework.core.pruning import prune
from framework.core.replay import evaluate
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import int64
from prim.families import Elementwise
from prim.layout import astype, expand_dims, reshaped
from prim.op import Rule
from prim.shapes import Shape, element_count, is_concrete
from prim.value import Value

# More would take over 100 MB on their way, and each step would then hide its return to Python.
_MOST_DRAWN_AHEAD = 2**22


def lower_draw(
    node: GraphNode, operands: Sequence[Symbol], to_normal: Rule = normal_from_uniform
) -> Guarded:
    """Restate a `random_uniform` or a `random_normal` node."""
    (key,) = operands
    shape = node.attrs["shape"]
    dtype = node.attrs["dtype"]
    if node.op is prim.random_normal:
        draws = to_normal(_uniform(key, (*shape, 2)), dtype=dtype)
    else:
        steps = 2.0 ** (np.finfo(dtype).nmant + 1)
        draws = astype(prim.floor(_uniform(key, shape) * steps) * (1 / steps), dtype)
    return Guarded([draws], [], Lowered.DRAWS.about(node))


def _uniform(key: Value, shape: Shape) -> Value:
    count = as_count(element_count(shape))
    (padded,) = philox(key, blocks=-(-count // DRAWS_PER_BLOCK))
    draws = prim.slice_axis(padded, axis=key.ndim - 1, start=0, size=count, step=1)
    return reshaped(draws, (*key.shape[:-1], *shape))


def with_normal_draws_outside(loop: Loop, length: int, reverse: bool) -> Loop:
    """Record, before a scan, the normal draws whose keys do not depend on what it computes."""
    body = loop.body
    carried = len(loop.carry)
    varying = carried + len(loop.stacks)
    steps = {x: _increment(x, y) for x, y in zip(body.inputs[:carried], body.outputs, strict=False)}
    foreseen = {x for x in body.inputs if steps.get(x, 0) is not None}
    draws = []
    for node in body.nodes:
        if foreseen.issuperset(node.inputs):
            if node.op is prim.random_normal and is_concrete(node.outputs[0].shape):
                draws.append(node.outputs[0])
            elif _is_arithmetic(node):
                foreseen.update(node.outputs)
    if not draws or length * sum(element_count(x.shape) for x in draws) > _MOST_DRAWN_AHEAD:
        return loop

    level = new_level()
    taken = prim.iota(size=length, dtype=int64)
    taken = length - 1 - taken if reverse else taken
    inputs: list[Value] = list(loop.operands)
    for k, x in enumerate(body.inputs[:varying]):
        if k >= carried:
            inputs[k] = Batched(inputs[k], level)
        elif (step := steps[x]) is not None:
            inputs[k] = Batched(expand_dims(taken, range(1, x.ndim + 1)) * step + inputs[k], level)
    drawn = evaluate(prune(body, draws, keep_effects=False), inputs)
    nodes = [node for node in body.nodes if node.outputs[0] not in draws]
    smaller = rest_of(body, [*body.inputs[:varying], *draws, *body.inputs[varying:]], nodes)
    stacks = [*loop.stacks, *(unbatch(x, level, length) for x in drawn)]
    return loop._replace(body=smaller, stacks=stacks)  # type: ignore[arg-type]


def _is_arithmetic(node: GraphNode) -> bool:
    is_layout = node.op in (prim.constant, prim.reshape, prim.broadcast_to)
    return is_layout or (isinstance(node.op, Elementwise) and node.outputs[0].dtype == int64)


def _increment(counter: Symbol, following: Symbol) -> np.ndarray | None:
    """Find the constant by which an int64 grows at each step, if it does nothing else."""
    if counter.dtype != int64:
        return None
    total = np.zeros((), int64)
    while following is not counter:
        if following.node.op is not prim.add:
            return None
        following, term = sorted(following.node.inputs, key=lambda x: constant_of(x) is not None)
        if (number := constant_of(term)) is None:
            return None
        total = np.add(total, number)
    return total
