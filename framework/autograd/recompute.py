"""`recompute`: trades a second forward pass for the memory that a backward pass would hold."""

from collections.abc import Callable, Hashable
from typing import Any

from framework.control.blocks import Block, Closure
from framework.control.checkpoint import checkpoint
from framework.core import tree
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from framework.core.tensor import Tensor, stored, wrap
from framework.dygraph import is_grad_enabled
from prim.errors import NotConcreteError
from prim.operand import RECORDER

_BODIES: LRUCache[Hashable, Graph] = LRUCache(32)


def recompute(
    function: Callable[..., Any],
    *args: Any,
    preserve_rng_state: bool = True,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """Return `function(*args, **kwargs)`, and keep none of its intermediate values.

    The backward pass computes them again. It sees the same parameters and random draws as the first
    pass, and updates no state again, whatever Paddle's two options say. A function that needs a
    tensor's value in Python is simply called.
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
                if isinstance(leaf, Tensor) and leaf.value is stored(leaf)
            ]
            block.finish([leaves[k].value for k in made])
    except NotConcreteError:
        return function(*args, **kwargs)
    closure = Closure([block])
    body = _seen_before(closure.graph(block))
    results = checkpoint(*closure.initial_state, *closure.constants, body=body)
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
