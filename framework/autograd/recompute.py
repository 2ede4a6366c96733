"""`recompute`: Paddle's form of `fw.func.checkpoint`."""

from collections.abc import Callable
from typing import Any

from framework import func
from framework.control.checkpoint import checkpoint as checkpoint  # Released pickles find it here.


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
    return func.checkpoint(function)(*args, **kwargs)
