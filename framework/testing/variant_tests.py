"""`variants`: one test, run in each of the ways that a function can be run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from framework import static, tree
from framework.core.tensor import Tensor, place_of_tensors
from framework.func.arguments import as_tensors, positions
from framework.jit import to_static
from framework.parallel import device_count, pmap

_Function = Callable[..., Any]


class Variant:
    """Turns a function into that function in one mode: "eager", "static", "jit" or "pmap".

    In every mode, arrays among the arguments become tensors, except at `static_argnums`. Under
    "pmap" each device gets all the arguments, the axis is `axis_name`, and the result is the
    first's.
    """

    def __init__(self, type: str) -> None:
        self.type = type
        self.was_used = False

    def __call__(
        self,
        fn: _Function | None = None,
        *,
        static_argnums: int | Sequence[int] = (),
        axis_name: str = "i",
    ) -> _Function:
        if fn is None:
            return functools.partial(self, static_argnums=static_argnums, axis_name=axis_name)
        self.was_used = True
        fixed = positions("variant: static_argnums", static_argnums)

        # Calls go through one tree of the varying arguments, so that keywords are shared and not
        # mapped.
        def packed(varying: Any, kwargs: Any, constants: Any) -> Any:
            args = varying | dict(constants)
            return fn(*(args[k] for k in sorted(args)), **kwargs)

        run: _Function = packed
        if self.type == "static":
            run = functools.partial(_as_program, packed)
        elif self.type == "jit":
            run = to_static(packed, static_argnums=2, full_graph=True)
        elif self.type == "pmap":
            shared: dict[str, Any] = {
                "in_axes": None,
                "out_axes": None,
                "axis_size": device_count(),
            }
            run = pmap(packed, axis_name, static_broadcasted_argnums=2, **shared)

        @functools.wraps(fn, updated=())
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            constants = tuple(
                (k, x) for k, x in enumerate(args) if k in fixed or k - len(args) in fixed
            )
            varying = {k: x for k, x in enumerate(args) if k not in dict(constants)}
            return run(*as_tensors((varying, kwargs)), constants)

        return in_mode

    def __repr__(self) -> str:
        return f"<variant {self.type}>"


def _as_program(packed: _Function, varying: Any, kwargs: Any, constants: Any) -> Any:
    leaves, structure = tree.flatten((varying, kwargs))
    given = {k: leaf for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    declared = {k: (x.shape, x.dtype, x.stop_gradient) for k, x in given.items()}
    program = static.Program()
    program.place = place_of_tensors("variant", given.values())
    startup = static.Program()
    with static.program_guard(program, startup):
        for k, (shape, dtype, stop_gradient) in declared.items():
            leaves[k] = static.data(f"input_{k}", shape, dtype)
            leaves[k].stop_gradient = stop_gradient
        results, structure = tree.flatten(packed(*tree.unflatten(structure, leaves), constants))
    executor = static.Executor(program.place)
    executor.run(startup)
    feed = {f"input_{k}": x.numpy() for k, x in given.items()}
    fetches = [x for x in results if isinstance(x, Tensor)]
    fetched = iter(executor.run(program, feed, fetches, return_numpy=False))
    return tree.unflatten(
        structure, [next(fetched) if isinstance(x, Tensor) else x for x in results]
    )


def variants(
    test: _Function | None = None,
    *,
    without_jit: bool = False,
    with_static: bool = False,
    with_jit: bool = False,
    with_pmap: bool = False,
) -> Any:
    """Make one test of the decorated one for each chosen mode. Used bare, choose all four.

    A test gets its `Variant` as the argument `variant`; a method also finds it at `self.variant`.
    """
    flags = {"eager": without_jit, "static": with_static, "jit": with_jit, "pmap": with_pmap}
    modes = [mode for mode, is_chosen in flags.items() if is_chosen]
    if test is None:
        if not modes:
            raise ValueError(
                "variants: choose at least one of without_jit, with_static, with_jit and with_pmap."
            )
        return functools.partial(_expanded, modes=modes)
    return _expanded(test, modes or list(flags))


def all_variants(
    test: _Function | None = None,
    *,
    without_jit: bool = True,
    with_static: bool = True,
    with_jit: bool = True,
    with_pmap: bool = True,
) -> Any:
    """Apply `variants` with every mode that is not switched off."""
    decorate = variants(
        without_jit=without_jit, with_static=with_static, with_jit=with_jit, with_pmap=with_pmap
    )
    return decorate if test is None else decorate(test)


def _expanded(test: _Function, modes: list[str]) -> Any:
    names = list(inspect.signature(test).parameters)
    if names[:1] == ["self"]:
        return _MethodExpander(test, modes)
    if "variant" not in names:
        raise TypeError(
            f"variants: {test.__name__} must take an argument named `variant`, or be a method."
        )
    import pytest

    @functools.wraps(test)
    def parametrized(*args: Any, variant: str, **kwargs: Any) -> None:
        _run(test, variant, lambda chosen: test(*args, variant=chosen, **kwargs))

    return pytest.mark.parametrize("variant", modes)(parametrized)


class _MethodExpander:
    """Replaces itself in the class with a method for each mode, for any test runner to find."""

    def __init__(self, test: _Function, modes: list[str]) -> None:
        functools.update_wrapper(self, _method(test, modes[0]))
        self.__name__ = test.__name__
        self._test = test
        self._modes = modes

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Run every mode in one test, under a decorator such as `parameterized.expand`."""
        for mode in self._modes:
            _method(self._test, mode)(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        for mode in self._modes:
            method = _method(self._test, mode)
            # Marks from above `variants` too.
            vars(method).update(pytestmark=getattr(self, "pytestmark", []))
            setattr(owner, f"{name}_{mode}", method)


def _method(test: _Function, mode: str) -> _Function:
    signature = inspect.signature(test)

    @functools.wraps(test)
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        def call(variant: Variant) -> None:
            self.variant = variant
            extra = {"variant": variant} if "variant" in signature.parameters else {}
            test(self, *args, **kwargs, **extra)

        _run(test, mode, call)

    # Hidden, or pytest would look for a fixture of that name.
    others = [
        parameter for parameter in signature.parameters.values() if parameter.name != "variant"
    ]
    vars(method).update(__signature__=signature.replace(parameters=others))
    method.__name__ = f"{test.__name__}_{mode}"
    return method


def _run(test: _Function, mode: str, call: Callable[[Variant], Any]) -> None:
    variant = Variant(mode)
    try:
        call(variant)
    except Exception as error:
        error.add_note(f"In the {mode} variant.")
        raise
    if not variant.was_used:
        raise RuntimeError(
            f"{test.__name__} never applied its variant to a function, so every mode ran the same "
            "code."
        )
