"""Functions that run before and after a layer's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

Hooks: TypeAlias = dict["HookHandle", Callable[..., Any]]


class HookHandle:
    """Keeps a hook in a layer's table until `remove` is called."""

    with_kwargs = False
    always_call = False

    def __init__(
        self,
        hooks: Hooks,
        hook: Callable[..., Any],
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> None:
        self._hooks = hooks
        self.with_kwargs = with_kwargs
        self.always_call = always_call
        later = list(hooks) if prepend else []
        hooks[self] = hook
        for handle in later:
            hooks[handle] = hooks.pop(handle)

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self, None)


def call_with_hooks(layer: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the layer's pre-hooks, its `forward` and its post-hooks."""
    output = None
    called = set()

    def call_post_hook(handle: HookHandle, hook: Callable[..., Any]) -> Any:
        called.add(handle)
        arguments = (inputs, kwargs) if handle.with_kwargs else (inputs,)
        return hook(layer, *arguments, output)

    try:
        for handle, hook in list(layer._forward_pre_hooks.items()):
            if not handle.with_kwargs:
                if (replaced := hook(layer, inputs)) is not None:
                    inputs = replaced if isinstance(replaced, tuple) else (replaced,)
            elif (replaced := hook(layer, inputs, kwargs)) is not None:
                if not isinstance(replaced, tuple) or len(replaced) != 2:
                    raise TypeError("A pre-hook with_kwargs must return None or (inputs, kwargs).")
                inputs, kwargs = replaced
        output = layer.forward(*inputs, **kwargs)
        for handle, hook in list(layer._forward_post_hooks.items()):
            if (replaced := call_post_hook(handle, hook)) is not None:
                output = replaced
    except Exception:
        for handle, hook in list(layer._forward_post_hooks.items()):
            if handle.always_call and handle not in called:
                call_post_hook(handle, hook)
        raise
    return output
