"""The op that calls back into Python. Its derivatives are calls too, of the eager engine on the same function."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from framework.calculus.forward import make_dual, split_dual
from framework.calculus.graph_rules import given, present, spread, types_of
from framework.control.blocks import on_own_tape
from framework.control.graph_op import GraphOp, Runner
from framework.core import tree
from framework.core.bodies import Body
from framework.core.graph import Graph
from framework.core.levels import innermost, new_level
from framework.core.random import STATE
from framework.core.tensor import Tensor, wrap
from framework.func.reverse import Pullback
from framework.func.scope import Call
from prim.dims import Dim, Size
from prim.errors import NotConcreteError, ShapeError
from prim.layout import batch_all, expand_dims, zeros_like
from prim.op import Flags
from prim.operand import Attrs
from prim.primitives import concat, gather
from prim.shapes import Type, type_of
from prim.value import Value

Function = Callable[..., Sequence[Value]]
# Sizes that stand in for unknown ones in a trial run, unlikely to be mistaken for a known one.
_TRIAL_SIZES = (13, 17, 19, 23, 29, 31, 37, 41)


class Callback(GraphOp):
    """`function` of the operands, which gives results of these `shapes` and `dtypes`."""

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(map(Type, attrs["shapes"], attrs["dtypes"]))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return []

    def execute(
        self, prepare: Callable[[Graph], Runner], arrays: list[np.ndarray], attrs: Attrs
    ) -> Sequence[Value]:
        expected = list(self.infer([], attrs))
        # An empty batch has no row to call the function on.
        if expected and all(0 in t.shape for t in expected):
            return [np.zeros(t.shape, t.dtype) for t in expected]
        # The function may keep what it is given, and compiled code reuses its buffers.
        with on_own_tape(None):
            results = [
                np.asarray(innermost(x))
                for x in attrs["function"](*(array.copy() for array in arrays))
            ]
        if (found := types_of(results)) != expected:
            returned, built = (", ".join(map(str, types)) for types in (found, expected))
            raise ShapeError(
                f"{attrs['name']} returned {returned}, but the Program was built for {built}."
            )
        return results

    def has_jvp(self, attrs: Attrs) -> bool:
        return attrs["forward_mode"]

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        function = partial(_pull_back, attrs["function"], wanted, present(cotangent))
        return spread(
            self._derived(
                function, [*operands, *given(cotangent)], compress(operands, wanted), attrs
            ),
            wanted,
        )

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        function, moved = (
            partial(_push_forward, attrs["function"], present(tangents)),
            _floating(out),
        )
        return spread(
            self._derived(function, [*operands, *given(tangents)], compress(out, moved), attrs),
            moved,
        )

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        stacks = batch_all(operands, batched)
        types = [Type((stacks[0].shape[0], *t.shape), t.dtype) for t in self.infer([], attrs)]
        return self._derived(partial(_over_rows, attrs["function"]), stacks, types, attrs)

    def _derived(
        self, function: Function, operands: Sequence[Value], likes: Any, attrs: Attrs
    ) -> Sequence[Value]:
        return self(*operands, **{**attrs, "function": function, **_declared(types_of(likes))})


callback = Callback("callback")


def call_back(
    name: str, function: Callable[..., Any], values: Sequence[Value], forward_mode: bool
) -> Any:
    """`function` of tensors, run eagerly whenever the Program runs. One trial run on ones shows its results' types."""
    unknown = list(dict.fromkeys(size for x in values for size in x.shape if isinstance(size, Dim)))
    trial: dict[Size, int] = dict(zip(unknown, _TRIAL_SIZES, strict=False))
    position = STATE._held
    with on_own_tape(None), np.errstate(all="ignore"):
        examples = [
            wrap(_example([trial.get(size, size) for size in x.shape], x.dtype)) for x in values
        ]
        leaves, structure = tree.flatten(function(*examples))
        is_tensor = tuple(isinstance(leaf, Tensor) for leaf in leaves)
        found = [type_of(leaf.value) for leaf in compress(leaves, is_tensor)]
    if STATE._held is not position:
        STATE._held = position
        raise NotConcreteError(
            f"{name} cannot both read tensors in Python and draw random numbers in a Program"
        )
    restored: dict[Size, Size] = {size: dim for dim, size in trial.items()}
    types = [Type(tuple(restored.get(size, size) for size in t.shape), t.dtype) for t in found]

    def on_values(*values: Value) -> list[Value]:
        return [
            leaf.value
            for leaf in compress(tree.flatten(function(*map(wrap, values)))[0], is_tensor)
        ]

    results = callback(
        *values, name=name, function=on_values, forward_mode=forward_mode, **_declared(types)
    )
    tensors = spread(map(wrap, results), is_tensor)
    return tree.unflatten(
        structure,
        [leaf if tensor is None else tensor for leaf, tensor in zip(leaves, tensors, strict=True)],
    )


def _example(shape: Sequence[Any], dtype: Any) -> np.ndarray:
    """Positive floats, whose square matrices are positive definite, or zeros, which are valid indices."""
    if dtype.kind != "f":
        return np.zeros(shape, dtype)
    return (np.full(shape, 0.25) + (0.5 * np.eye(*shape[-2:]) if len(shape) > 1 else 0)).astype(
        dtype
    )


def _pull_back(function: Function, wanted: Flags, seeded: Flags, *values: Value) -> list[Value]:
    def of_wanted(*tensors: Tensor) -> list[Tensor]:
        inputs = [
            x if t is None else t.value
            for x, t in zip(values, spread(tensors, wanted), strict=False)
        ]
        return [wrap(y) for y in compress(function(*inputs), seeded)]

    call = Call.of_all("vjp", of_wanted, [wrap(x) for x in compress(values, wanted)])
    return Pullback("vjp", call, is_readable=True)(values[len(wanted) :])


def _push_forward(function: Function, moving: Flags, *values: Value) -> list[Value]:
    level, tangents = new_level(), spread(values[len(moving) :], moving)
    results = function(*(make_dual(x, t, level) for x, t in zip(values, tangents, strict=False)))
    pairs = [split_dual(y, level) for y in compress(results, _floating(results))]
    return [zeros_like(y) if t is None else t for y, t in pairs]


def _floating(values: Sequence[Value]) -> Flags:
    return tuple(x.dtype.kind == "f" for x in values)


def _declared(types: Sequence[Type]) -> dict[str, Any]:
    return {"shapes": tuple(t.shape for t in types), "dtypes": tuple(t.dtype for t in types)}


def _over_rows(function: Function, *stacks: Value) -> list[Value]:
    rows = [
        function(*(gather(x, np.asarray(k)) for x in stacks)) for k in range(stacks[0].shape[0])
    ]
    return [
        concat(*(expand_dims(x, 0) for x in column), axis=0) for column in zip(*rows, strict=True)
    ]
