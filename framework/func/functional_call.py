"""A Layer as a function of its parameters."""

from collections.abc import Mapping
from typing import Any

from framework import tree
from framework.core.tensor import Tensor, store, stored, wrap
from framework.ops.arguments import as_argument
from framework.ops.write_back import refresh, write_back
from prim.errors import ShapeError
from prim.value import Value


def functional_call(
    layer: Any, state: Mapping[str, Any], args: Any = (), kwargs: Mapping[str, Any] | None = None
) -> Any:
    """Call `layer` with the named parameters and buffers standing in for its own.

    No other thread may use the layer during the call.

    Args:
        layer: Any `Layer`.
        state: Tensors or arrays, by names from `layer.state_dict()`. If the layer updates a buffer
            that was given, the given tensor gets the update.
        args: A tuple of the layer's arguments, or the only one.
        kwargs: Its keyword arguments.

    Example:
        >>> state = {"weight": fw.ones([2, 1]), "bias": fw.zeros([1])}
        >>> fw.func.functional_call(fw.nn.Linear(2, 1), state, fw.to_tensor([3.0, 4.0])).tolist()
        [7.0]
    """
    own: dict[str, Tensor] = {
        **dict(layer.named_parameters()),
        **dict(layer.named_buffers()),
        **layer.state_dict(),
    }
    replacements: dict[Tensor, tuple[Any, Value]] = {}
    for name, given in state.items():
        if name not in own:
            raise KeyError(
                f"functional_call: the layer has no parameter or buffer {name!r}; "
                f"it has {list(own)}."
            )
        tensor = own[name]
        value = as_argument(given)
        if value.shape != stored(tensor).shape:
            raise ShapeError(
                f"functional_call: {name!r} has shape {tensor.shape} "
                f"but was given {list(value.shape)}."
            )
        if tensor in replacements and replacements[tensor][0] is not given:
            raise ValueError(
                f"functional_call: {name!r} is tied to another name that was given too; "
                "pass only one."
            )
        replacements[tensor] = given, value

    def is_replaced(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf in replacements

    # Swapping values, not attributes, also reaches tied weights and other references.
    originals = {tensor: stored(tensor) for tensor in replacements}
    try:
        for tensor, (_, value) in replacements.items():
            store(tensor, value)
        result = layer(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
        # A parameter that is returned as it is would get its own value back below.
        if any(map(is_replaced, tree.leaves(result))):
            result = tree.map(lambda leaf: wrap(leaf.value) if is_replaced(leaf) else leaf, result)
        updates = [
            (given, stored(tensor))
            for tensor, (given, value) in replacements.items()
            if stored(tensor) is not value
        ]
    finally:
        for tensor, original in originals.items():
            store(tensor, original)
    for given, value in updates:
        if isinstance(given, Tensor):
            refresh(given)
            write_back(given, value, Tensor.rebind)
    return result
