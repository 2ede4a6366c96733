"""Calls the methods of a `PyLayer` on any engine's values, and checks what they return."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import prim
from framework.core import tree
from framework.core.levels import innermost
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, wrap
from framework.dygraph import no_grad
from framework.ops.arguments import as_value
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import astype, zeros_like
from prim.operand import RECORDER
from prim.value import Value


class PyLayerContext:
    """Carries what `forward` saves, or sets as attributes, to `backward` and `jvp`."""

    def __init__(self) -> None:
        self._saved: tuple[Any, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Any) -> None:
        """Keep these for `saved_tensor`. One that is neither an argument nor a result is a constant from then on."""
        self._saved = tensors

    def saved_tensor(self) -> tuple[Any, ...]:
        """What was given to `save_for_backward`."""
        return self._saved

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """`saved_tensor()`, as torch spells it."""
        return self._saved

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Make these results constants."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None instead of zeros for a result that has no gradient."""
        self._materialize = value


class _Place(NamedTuple):
    """Stands for a tensor: an operand of the op or, if `is_result`, one of its results."""

    is_result: bool
    position: int


def _is_place(node: Any) -> bool:
    return type(node) is _Place


def _replaced(nest: Any, replace: Callable[[Any], Any]) -> Any:
    """`nest` with its leaves replaced. It is the very same object if none changes."""
    leaves, structure = tree.flatten(nest, _is_place)
    new = [replace(leaf) for leaf in leaves]
    return (
        nest
        if all(a is b for a, b in zip(leaves, new, strict=True))
        else tree.unflatten(structure, new)
    )


class Invocation(NamedTuple):
    """A call of `layer.apply`, with its tensors taken out."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(
        layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Invocation, list[Tensor]]:
        tensors: list[Tensor] = []

        def take_out(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            tensors.append(leaf)
            return _Place(False, len(tensors) - 1)

        named = {key: _replaced(arg, take_out) for key, arg in [*enumerate(args), *kwargs.items()]}
        return Invocation(layer, tuple(named.pop(k) for k in range(len(args))), named), tensors  # type: ignore[arg-type]

    @property
    def has_jvp(self) -> bool:
        return hasattr(self.layer, "jvp")

    def forward(self, tensors: list[Tensor]) -> Memory:
        def put_back(arg: Any) -> Any:
            return _replaced(arg, lambda leaf: tensors[leaf.position] if _is_place(leaf) else leaf)

        context, before = PyLayerContext(), [tensor._held for tensor in tensors]
        with no_grad():
            result = self.layer.forward(
                context,
                *map(put_back, self.args),
                **{k: put_back(x) for k, x in self.kwargs.items()},
            )
        unchanged = {x: _Place(False, k) for k, x in enumerate(tensors) if x._held is before[k]}
        return Memory(self, context, unchanged, result)


class Memory:
    """What a forward pass leaves for the derivatives. The tensors in it are places, so it serves any values.

    The op's `results` are the `count` tensors that `forward` returned, then any other symbols that it saved.
    """

    def __init__(
        self,
        invocation: Invocation,
        context: PyLayerContext,
        places: dict[Tensor, _Place],
        result: Any,
    ) -> None:
        self._layer, self._arguments = (
            invocation.layer,
            sum(map(_is_place, tree.flatten(invocation[1:], _is_place)[0])),
        )
        self.results: list[Value] = []
        self._constant: list[bool] = []

        def as_result(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            self.results.append(innermost(leaf.value))
            self._constant.append(any(leaf is marked for marked in context._constant))
            places.setdefault(leaf, place := _Place(True, len(self.results) - 1))
            return place

        def as_saved(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            data = innermost(leaf._held)
            if leaf not in places and type(data) is Symbol and data.graph is RECORDER.get():
                as_result(leaf)
            return places.get(leaf, leaf)

        self._returned = _replaced(result, as_result)
        self.count = len(self.results)
        context._constant = ()
        vars(context).update(
            {name: _replaced(kept, as_saved) for name, kept in vars(context).items()}
        )
        self._context = context

    def take_results(self) -> tuple[Value, ...]:
        """The results, which from now on only the tape keeps."""
        results, self.results = self.results, []
        return tuple(results)

    def returned(self, outputs: Sequence[Value]) -> Any:
        """What `apply` returns, given the op's results."""
        return _replaced(self._returned, lambda leaf: self._tensor(leaf, (), outputs))

    def backward(
        self, operands: Sequence[Value], outputs: Sequence[Value], cotangents: Sequence[Value]
    ) -> list[Value]:
        """The cotangent, or None, of each tensor argument."""
        grads = self._filled(cotangents[: self.count], outputs)
        found = self._layer.backward(self._restored(operands, outputs), *grads)
        return self._checked("backward", "argument", found, operands[: self._arguments])

    def jvp(
        self, operands: Sequence[Value], outputs: Sequence[Value], tangents: Sequence[Value]
    ) -> list[Value]:
        """The tangent, or None, of each tensor result."""
        if not hasattr(self._layer, "jvp"):
            raise no_jvp(self._layer.__name__)
        found = self._layer.jvp(
            self._restored(operands, outputs), *self._filled(tangents[: self._arguments], operands)
        )
        return self._checked("jvp", "result", found, outputs[: self.count])

    def _tensor(self, leaf: Any, operands: Sequence[Value], outputs: Sequence[Value]) -> Any:
        if not _is_place(leaf):
            return leaf
        if not leaf.is_result:
            return wrap(operands[leaf.position])
        is_constant = leaf.position >= self.count or self._constant[leaf.position]
        return wrap(
            prim.stop_gradient(outputs[leaf.position]) if is_constant else outputs[leaf.position]
        )

    def _restored(self, operands: Sequence[Value], outputs: Sequence[Value]) -> PyLayerContext:
        context = copy.copy(self._context)
        for name, kept in vars(self._context).items():
            setattr(
                context, name, _replaced(kept, lambda leaf: self._tensor(leaf, operands, outputs))
            )
        return context

    def _filled(self, changes: Sequence[Value], likes: Sequence[Value]) -> list[Tensor | None]:
        pairs = zip(changes, likes, strict=False)
        filled = [
            zeros_like(like) if x is None and self._context._materialize else x for x, like in pairs
        ]
        return [x if x is None else wrap(x) for x in filled]

    def _checked(self, method: str, role: str, found: Any, likes: Sequence[Value]) -> list[Value]:
        what, listed = (
            f"{self._layer.__name__}.{method}",
            tree.flatten(found, lambda node: node is None)[0],
        )
        if len(listed) != len(likes):
            raise ValueError(
                f"{what} must return a value for each tensor {role}: {len(likes)}, not {len(listed)}."
            )
        checked = []
        for k, (item, like) in enumerate(zip(listed, likes, strict=True)):
            value = (
                None
                if item is None or like.dtype.kind != "f"
                else astype(as_value(item), like.dtype)
            )
            if value is not None and (
                value.ndim != like.ndim or not all(map(may_equal, value.shape, like.shape))
            ):
                raise ShapeError(
                    f"{what} returned shape {list(value.shape)} for {role} {k}, of shape {list(like.shape)}."
                )
            checked.append(value)
        return checked


def no_jvp(name: str) -> NotImplementedError:
    """The error for forward mode through a layer that has only a `backward`."""
    return NotImplementedError(
        f"{name} has no forward derivative. Give it a static method jvp(ctx, *tangents)."
    )
