"""Decorators that give public functions their keyword aliases and complete error messages."""

import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from framework.core.cuda_driver import DEVICES
from framework.core.placement import CALL_PLACE, moved, requested_place
from framework.core.places import Place, default_place
from framework.core.tensor import Tensor, place_of_tensors, wrap
from prim.errors import DTypeError, ShapeError, user_line
from prim.observers import OBSERVERS, Activity, observe
from prim.operand import RECORDER

P = ParamSpec("P")
R = TypeVar("R")

# Another library's keyword, and the parameter of ours that it stands for.
_ALIASES = {
    "dim": "axis",
    "dims": "axis",
    "axis": "dim",
    "keepdims": "keepdim",
    "input": "x",
    "other": "y",
    "size": "shape",
    "ord": "p",
    "tensors": "x",
    "target": "label",
    "steps": "num",
    "eps": "epsilon",
    "epsilon": "eps",
    "start_dim": "start_axis",
    "end_dim": "stop_axis",
}

# With torch's `dim`, these would run and silently return something other than what torch does.
_UNLIKE_TORCH = {
    "max": "it returns only the values; argmax gives the indices",
    "min": "it returns only the values; argmin gives the indices",
    "median": "it returns only the values",
    "sort": "it returns only the values; argsort gives the indices",
    "split": "an int is the number of pieces, not their size",
    "nanmedian": "it returns only the values",
    "gather": "it selects whole slices; torch's gather is take_along_axis(x, indices, axis)",
}


def in_one_place(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` refuse tensors in two places, and make all its own in the place of those."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if DEVICES and CALL_PLACE.get() is None:
            place = place_of_tensors(function.__name__, [*args, *kwargs.values()])
            if place is not None:
                return _call_in(place, function, *args, **kwargs)
        return function(*args, **kwargs)

    return call


def _call_in(place: Place, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if RECORDER.get() is not None:
        return function(*args, **kwargs)
    token = CALL_PLACE.set(place)
    try:
        return _results_in(place, function(*args, **kwargs))
    finally:
        CALL_PLACE.reset(token)


def _results_in(place: Place, result: Any) -> Any:
    """Move the results that were computed from constants alone, and so are on the host."""
    if type(result) in (list, tuple):
        return type(result)(_results_in(place, item) for item in result)
    if isinstance(result, Tensor) and result.place != place:
        return wrap(moved(result.value, place))
    return result


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` accept torch's and NumPy's keywords, and give its errors context.

    A shape, dtype or index error then names the function, the operands' types and the user's line.
    Observers see the call as one activity, so `detect_anomaly` allows a NaN that it makes and
    masks.
    """
    name = function.__name__
    placed = in_one_place(function)
    parameters = inspect.signature(function).parameters
    aliases = {
        alias: own
        for alias, own in _ALIASES.items()
        if own in parameters and alias not in parameters
    }

    # `np.sum(tensor)` calls the method of that name, with None for options that NumPy's own has.
    ignored_if_none = {"out", "dtype"} - parameters.keys()
    positional = [
        key
        for key, parameter in parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    name_position = positional.index("name") if "name" in positional else sys.maxsize

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if kwargs:
            for option in ignored_if_none:
                if kwargs.get(option, 0) is None:
                    del kwargs[option]
            for alias in aliases.keys() & kwargs.keys():
                if alias == "dim" and name in _UNLIKE_TORCH:
                    raise TypeError(
                        f"{name}: write axis= for dim=. "
                        f"Unlike torch's {name}, {_UNLIKE_TORCH[name]}."
                    )
                if aliases[alias] in kwargs:
                    raise TypeError(
                        f"{name}: {alias}= is another name for {aliases[alias]}=; give only one."
                    )
                kwargs[aliases[alias]] = kwargs.pop(alias)
        try:
            run = placed if DEVICES else function
            if OBSERVERS:
                result = observe(Activity("call", name, args), run, *args, **kwargs)
            else:
                result = run(*args, **kwargs)
        except (ShapeError, DTypeError, IndexError) as error:
            raise _with_context(error, name, [*args, *kwargs.values()]) from None
        # Otherwise flip(x, 0, 1) would take the 1 for a name. This comes last because the function
        # itself may have better advice.
        if len(args) > name_position and not isinstance(args[name_position], str | None):
            expected = ", ".join(positional[:name_position])
            raise TypeError(f"{name} takes ({expected}). Give several values as one list.")
        return result

    return call


def factory(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Apply `checked` to a function that makes a tensor, and add `device` and `requires_grad`."""
    inner = checked(function)
    takes_shape = list(inspect.signature(function).parameters)[:2] == ["shape", "dtype"]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if takes_shape and len(args) > 1 and isinstance(args[1], int):
            raise TypeError(f"{function.__name__}: give the sizes as one list, {list(args)}.")
        if not (kwargs or DEVICES):
            return inner(*args, **kwargs)
        device = kwargs.pop("device", None)
        requires_grad = kwargs.pop("requires_grad", False)
        if device is None:
            place = place_of_tensors(function.__name__, [*args, *kwargs.values()])
        else:
            place = requested_place(device)
        tensor = _call_in(place or default_place(), inner, *args, **kwargs)
        if requires_grad:
            tensor.stop_gradient = False
        return tensor

    return call


def check_name(name: Any) -> None:
    """Refuse an operand too many, which would be taken for the `name` of the op and dropped."""
    if name is not None and not isinstance(name, str):
        raise TypeError(
            f"There is one positional argument too many: a {type(name).__name__} stands where the "
            f"op's name belongs (at {user_line()})."
        )


def took_names_place(
    parameter: str, choices: Container[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Let a call still give `name` by position, where Paddle has `parameter` before it.

    A string in that place is a name, unless it is one of the parameter's `choices`.
    """

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        position = list(inspect.signature(function).parameters).index(parameter)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            last = args[-1] if len(args) == position + 1 else 0
            if last is None or (isinstance(last, str) and last not in choices):
                args = args[:-1]
            return function(*args, **kwargs)

        return call

    return decorate


def _with_context(error: Exception, name: str, arguments: Iterable[Any]) -> Exception:
    """Restate `error` with the function's name, its operands' types and the user's line."""
    cause = getattr(error, "cause", str(error)).removeprefix(f"{name}: ").removesuffix(".")
    error_type = type(error) if isinstance(error, ShapeError | DTypeError) else IndexError
    types = ", ".join(_operand_types(arguments))
    restated = error_type(f"{name}({types}): {cause} (at {user_line()})")
    # An enclosing public function restates the bare cause, not this whole message.
    vars(restated)["cause"] = cause
    return restated


def _operand_types(arguments: Iterable[Any]) -> list[str]:
    """Format the type of each tensor or array among `arguments`, or in a list among them."""
    items = [
        item
        for argument in arguments
        for item in (argument if type(argument) in (list, tuple) else [argument])
    ]
    return [f"{x.dtype}{list(x.shape)}" for x in items if isinstance(x, Tensor | np.ndarray)]
