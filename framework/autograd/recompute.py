"""`recompute`: trades a second forward pass for the memory that a backward pass would hold."""

from collections.abc import Callable
from typing import Any

from framework.control.blocks import Block, Closure
from framework.control.checkpoint import checkpoint
from framework.core import tree
from framework.core.tensor import Tensor, stored, wrap
from framework.dygraph import is_grad_enabled
from prim.errors import NotConcreteError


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
    results = checkpoint(*closure.initial_state, *closure.constants, body=closure.graph(block))
    for k, result in zip(made, closure.commit(results), strict=True):
        leaves[k] = wrap(result)
    return tree.unflatten(structure, leaves)
