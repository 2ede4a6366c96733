"""Calls a function under test again and again, without a trace of it in the caller's state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import prim
from framework.core import tree
from framework.core.conversion import to_array
from framework.core.placement import on_place
from framework.core.places import default_place
from framework.core.random import STATE
from framework.core.tensor import Tensor, place_of_tensors, store, stored, wrap
from framework.dygraph import enable_grad
from framework.func.arguments import positions
from framework.ops.arguments import as_value
from prim.dtypes import is_complex, is_inexact
from prim.operand import recording


class CheckedCall:
    """The call `func(*args, **kwargs)`. `arrays` holds its tensors and arrays, by leaf number.

    The arrays are on the host. The function gets them in `place`, which is that of its tensors.
    """

    def __init__(
        self, func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None
    ) -> None:
        self.func = func
        self.kwargs = dict(kwargs or {})
        self.args = tuple(args) if isinstance(args, list | tuple) else (args,)
        self.leaves, self._structure = tree.flatten(self.args)
        self.positions = [k for k, arg in enumerate(self.args) for _ in tree.flatten(arg)[0]]
        with recording(None):
            self.place = place_of_tensors("A check", self.leaves) or default_place()
            self.arrays = {
                k: to_array(x)
                for k, x in enumerate(self.leaves)
                if isinstance(x, Tensor | np.ndarray)
            }

    def tensor(self, array: np.ndarray) -> Tensor:
        """Make a tensor in the place of the call."""
        return wrap(on_place(array, self.place))

    def arguments(self, replacements: Mapping[int, Any]) -> tuple[Any, ...]:
        """Return `args` with these leaves replaced."""
        leaves = [replacements.get(k, leaf) for k, leaf in enumerate(self.leaves)]
        return tree.unflatten(self._structure, leaves)

    def __call__(self, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        """Call with these tensors, and new constants for the other arrays. Flatten the results."""
        fresh = {k: self.tensor(array) for k, array in self.arrays.items()}
        results = tree.flatten(self.func(*self.arguments({**fresh, **tensors}), **self.kwargs))[0]
        return [wrap(as_value(result)) for result in results]

    def variables(self, caller: str, argnums: int | Sequence[int] | None) -> list[int]:
        """Find the leaves that a check differentiates."""
        floating = [leaf for leaf, array in self.arrays.items() if is_inexact(array.dtype)]
        if argnums is not None:
            count = len(self.args)
            chosen = set()
            for position in positions(f"{caller}: argnums", argnums):
                if not -count <= position < count:
                    raise ValueError(
                        f"{caller}: argnums has {position}, but there are {count} arguments."
                    )
                if position % count not in (self.positions[leaf] for leaf in floating):
                    raise ValueError(
                        f"{caller}: argument {position} holds no floating tensor, so it has no "
                        "gradient."
                    )
                chosen.add(position % count)
            floating = [leaf for leaf in floating if self.positions[leaf] in chosen]
        if not floating:
            raise ValueError(
                f"{caller}: there is no floating tensor or array among the arguments to "
                "differentiate."
            )
        return floating

    def refuse_captured(self, caller: str, ignored: int, captured: Iterable[Tensor]) -> None:
        """Raise if the function ignores a leaf but captures its tensor: no check could fail."""
        if any(self.leaves[ignored] is tensor for tensor in captured):
            raise ValueError(
                f"{caller}: `func` ignores {self.name(ignored)} but reads that tensor from "
                "elsewhere, so every derivative would be zero. Compute the result from the "
                "argument."
            )

    def name(self, leaf: int) -> str:
        """Name a leaf in a message."""
        position = self.positions[leaf]
        if self.args[position] is self.leaves[leaf]:
            return f"argument {position}"
        return f"argument {position} (item {leaf - self.positions.index(position)})"


class RealCall(CheckedCall):
    """A call whose complex arguments and results are pairs of reals, along one more axis.

    Its derivatives are those of a real function, and so hold for one that is not holomorphic.
    """

    def __init__(self, call: CheckedCall) -> None:
        vars(self).update(vars(call))
        self._paired = {k for k, array in call.arrays.items() if is_complex(array)}
        self.arrays = call.arrays | {k: prim.as_real.kernel(call.arrays[k]) for k in self._paired}

    def arguments(self, replacements: Mapping[int, Any]) -> tuple[Any, ...]:
        joined = {k: prim.as_complex(replacements[k]) for k in self._paired}
        return super().arguments({**replacements, **joined})

    def __call__(self, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        return [prim.as_real(y) if is_complex(y) else y for y in super().__call__(tensors)]


@contextmanager
def isolated(decompose: bool, tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Run eagerly with gradients on, and then restore the tensors and the RNG state."""
    saved = [(tensor, stored(tensor)) for tensor in (STATE, *tensors)]
    numpy_state = np.random.get_state()
    try:
        with recording(None), enable_grad(), prim.prim_guard(decompose):
            yield
    finally:
        np.random.set_state(numpy_state)
        for tensor, value in saved:
            store(tensor, value)


def setting(decompose: bool) -> str:
    """Name the prim switch in a message."""
    return "prim on" if decompose else "prim off"
