"""Calls the methods of a `PyLayer` on any engine's values, and checks what they return."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import prim
from framework.control.custom_derivative import no_jvp_error
from framework.core import tree
from framework.core.conversion import snapshot
from framework.core.levels import innermost
from framework.core.placement import zeros_beside
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, stored, wrap
from framework.dygraph import no_grad
from framework.ops.arguments import as_value
from prim.dtypes import is_inexact
from prim.errors import ShapeError
from prim.layout import astype
from prim.operand import RECORDER
from prim.primitives.complex_numbers import conjugates
from prim.shapes import same_shape
from prim.value import Value


class PyLayerContext:
    """Carries what `forward` saves, or sets as attributes, to `backward` and `jvp`."""

    def __init__(self) -> None:
        self._saved: tuple[Any, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Any) -> None:
        """Keep these for `saved_tensor`.

        One that is neither an argument nor a result is a constant from then on. A NumPy array is
        copied.
        """
        self._saved = tuple(map(snapshot, tensors))

    def saved_tensor(self) -> tuple[Any, ...]:
        """Return what was given to `save_for_backward`."""
        return self._saved

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What was given to `save_for_backward`, under torch's name."""
        return self._saved

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Make these results constants."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros, or None, for a result that has no gradient."""
        self._materialize = value


class _Placeholder(NamedTuple):
    """Stands for a tensor: an operand of the op or, if `is_result`, one of its results."""

    is_result: bool
    position: int


def _is_placeholder(node: Any) -> bool:
    return type(node) is _Placeholder


def _map_leaves(nest: Any, replace: Callable[[Any], Any]) -> Any:
    """Replace the leaves of a nest. If none changes, the result is the very same object."""
    old, structure = tree.flatten(nest, _is_placeholder)
    new = [replace(leaf) for leaf in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return nest
    return tree.unflatten(structure, new)


class Invocation(NamedTuple):
    """A call of `layer.apply`, with placeholders for its tensors."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(
        layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Invocation, list[Tensor]]:
        """Split a call into an invocation and its tensors."""
        tensors: list[Tensor] = []

        def take_out(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            tensors.append(leaf)
            return _Placeholder(False, len(tensors) - 1)

        return Invocation(layer, args, kwargs)._map_arguments(take_out), tensors

    @property
    def has_jvp(self) -> bool:
        return hasattr(self.layer, "jvp")

    def forward(self, tensors: list[Tensor]) -> Residuals:
        """Run the layer's `forward` on these tensors."""
        _, args, kwargs = self._map_arguments(
            lambda leaf: tensors[leaf.position] if _is_placeholder(leaf) else leaf
        )
        context = PyLayerContext()
        before = list(map(stored, tensors))
        with no_grad():
            result = self.layer.forward(context, *args, **kwargs)
        unchanged = {
            tensor: _Placeholder(False, k)
            for k, tensor in enumerate(tensors)
            if stored(tensor) is before[k]
        }
        return Residuals(self.layer, len(tensors), context, unchanged, result)

    def _map_arguments(self, replace: Callable[[Any], Any]) -> Invocation:
        args = tuple(_map_leaves(arg, replace) for arg in self.args)
        kwargs = {name: _map_leaves(arg, replace) for name, arg in self.kwargs.items()}
        return Invocation(self.layer, args, kwargs)


class Residuals:
    """What a forward pass leaves for the derivatives. It holds placeholders, so any values serve.

    The op's results are the tensors that `forward` returned, then any other symbols that it saved.
    """

    def __init__(
        self,
        layer: Any,
        argument_count: int,
        context: PyLayerContext,
        placeholders: dict[Tensor, _Placeholder],
        returned: Any,
    ) -> None:
        self._layer = layer
        self._argument_count = argument_count
        self._results: list[Value] = []
        self._is_constant: list[bool] = []
        # The arguments to which the latest `backward` gave None.
        self.withheld: list[int] = []

        def as_result(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            placeholder = _Placeholder(True, len(self._results))
            self._results.append(innermost(leaf.value))
            self._is_constant.append(any(leaf is marked for marked in context._constant))
            placeholders.setdefault(leaf, placeholder)
            return placeholder

        def as_saved(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            data = innermost(stored(leaf))
            if leaf not in placeholders and type(data) is Symbol and data.graph is RECORDER.get():
                as_result(leaf)
            return placeholders.get(leaf, leaf)

        self._returned = _map_leaves(returned, as_result)
        self._returned_count = len(self._results)
        context._constant = ()
        for name, attribute in list(vars(context).items()):
            vars(context)[name] = _map_leaves(attribute, as_saved)
        self._context = context

    def take_results(self) -> tuple[Value, ...]:
        """Hand over the op's results, which from now on only the tape keeps."""
        results = tuple(self._results)
        self._results = []
        return results

    def returned(self, outputs: Sequence[Value]) -> Any:
        """Build what `apply` returns from the op's results."""
        return _map_leaves(self._returned, lambda leaf: self._resolve(leaf, (), outputs))

    def vjp(
        self,
        operands: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Value | None],
    ) -> list[Value | None]:
        """Call `backward`, and return the cotangent, or None, of each tensor argument."""
        seeds = self._as_seeds(conjugates(cotangents[: self._returned_count]), outputs)
        found = self._layer.backward(self._restored_context(operands, outputs), *seeds)
        gradients = self._checked("backward", "argument", found, operands[: self._argument_count])
        self.withheld = [k for k, gradient in enumerate(gradients) if gradient is None]
        return conjugates(gradients)

    def jvp(
        self, operands: Sequence[Value], outputs: Sequence[Value], tangents: Sequence[Value | None]
    ) -> list[Value | None]:
        """Call `jvp`, and return the tangent, or None, of each tensor result."""
        if not hasattr(self._layer, "jvp"):
            raise no_jvp_error(self._layer.__name__)
        context = self._restored_context(operands, outputs)
        found = self._layer.jvp(
            context, *self._as_seeds(tangents[: self._argument_count], operands)
        )
        return self._checked("jvp", "result", found, outputs[: self._returned_count])

    def _resolve(self, leaf: Any, operands: Sequence[Value], outputs: Sequence[Value]) -> Any:
        if not _is_placeholder(leaf):
            return leaf
        if not leaf.is_result:
            return wrap(operands[leaf.position])
        value = outputs[leaf.position]
        is_constant = leaf.position >= self._returned_count or self._is_constant[leaf.position]
        return wrap(prim.stop_gradient(value) if is_constant else value)

    def _restored_context(
        self, operands: Sequence[Value], outputs: Sequence[Value]
    ) -> PyLayerContext:
        context = copy.copy(self._context)
        for name, attribute in vars(self._context).items():
            restored = _map_leaves(attribute, lambda leaf: self._resolve(leaf, operands, outputs))
            setattr(context, name, restored)
        return context

    def _as_seeds(
        self, seeds: Sequence[Value | None], primals: Sequence[Value]
    ) -> list[Tensor | None]:
        filled = [
            zeros_beside(primal) if seed is None and self._context._materialize else seed
            for seed, primal in zip(seeds, primals, strict=False)
        ]
        return [None if seed is None else wrap(seed) for seed in filled]

    def _checked(
        self, method: str, role: str, found: Any, primals: Sequence[Value]
    ) -> list[Value | None]:
        what = f"{self._layer.__name__}.{method}"
        items, _ = tree.flatten(found, lambda node: node is None)
        if len(items) != len(primals):
            raise ValueError(
                f"{what} must return a value for each tensor {role}: "
                f"{len(primals)}, not {len(items)}."
            )
        checked: list[Value | None] = []
        for k, (item, primal) in enumerate(zip(items, primals, strict=True)):
            if item is None or not is_inexact(primal.dtype):
                checked.append(None)
                continue
            value = astype(as_value(item), primal.dtype)
            if not same_shape(value.shape, primal.shape):
                raise ShapeError(
                    f"{what} returned shape {list(value.shape)} for {role} {k}, "
                    f"of shape {list(primal.shape)}."
                )
            checked.append(value)
        return checked
