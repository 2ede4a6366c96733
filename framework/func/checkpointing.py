"""Trades a second forward pass for the memory that a backward pass would hold."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from framework.control.blocks import Block, Closure
from framework.control.checkpoint import checkpoint as checkpoint_op
from framework.core import tree
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from framework.core.tensor import Tensor, stored, wrap
from framework.dygraph import is_grad_enabled
from framework.func.arguments import Function, transformed
from prim.errors import NotConcreteError
from prim.operand import RECORDER

_BODIES: LRUCache[Hashable, Graph] = LRUCache(32)


def checkpoint(fun: Function) -> Function:
    """Make a function that does what `fun` does, and keeps none of its intermediate values.

    The backward pass computes them again. It sees the same parameters and random draws as the first
    pass, and updates no state again.

    Args:
        fun: Any function of tensors. One that needs a tensor's value in Python is simply called.

    Example:
        >>> block = fw.func.checkpoint(lambda x: fw.sin(fw.sin(x)))
        >>> fw.func.grad(block)(0.0).item()
        1.0
    """

    @transformed("checkpoint", fun)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return _as_one_op(partial(fun, *args, **kwargs))

    return recomputed


def _as_one_op(call: Callable[[], Any]) -> Any:
    if not is_grad_enabled():
        return call()
    block = Block("recompute")
    try:
        with block.tracing():
            leaves, structure = tree.flatten(call())
            # Plain values and tensors from outside are returned as they are.
            made = [
                k
                for k, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor) and leaf.value is stored(leaf)
            ]
            block.finish([leaves[k].value for k in made])
    except NotConcreteError:
        return call()
    closure = Closure([block])
    body = _seen_before(closure.graph(block))
    results = checkpoint_op(*closure.initial_state, *closure.constants, body=body)
    for k, result in zip(made, closure.commit(results), strict=True):
        leaves[k] = wrap(result)
    return tree.unflatten(structure, leaves)


def _seen_before(body: Graph) -> Graph:
    """Find an equal body from an earlier eager call, whose code is then compiled already."""
    # An op that calls back into Python holds this call's objects, which must not outlive it.
    if RECORDER.get() is not None or any(node.op and node.op.reentrant for node in body.nodes):
        return body
    key = body.fingerprint(), *(node.line for node in body.nodes)
    return _BODIES.get(key) or _BODIES.put(key, body)
