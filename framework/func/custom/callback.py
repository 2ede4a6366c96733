"""The op that calls back into Python. Its derivatives call the eager engine on that function."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from framework.calculus.forward import make_dual, split_dual
from framework.calculus.graph_rules import given, present, spread, types_of
from framework.control.blocks import on_own_tape
from framework.control.graph_op import GraphOp, Prepare
from framework.core import tree
from framework.core.bodies import Body
from framework.core.levels import innermost, new_level
from framework.core.placement import Array, as_array, on_place, place_of, stack_arrays, zeros_beside
from framework.core.random import STATE
from framework.core.tensor import Tensor, store, stored, wrap
from framework.func.reverse import Pullback
from framework.func.scope import PartialCall
from prim.dims import Dim, Size
from prim.dtypes import is_inexact
from prim.errors import NotConcreteError, ShapeError
from prim.layout import batch_all
from prim.op import Flags
from prim.operand import Attrs
from prim.primitives import gather
from prim.primitives.complex_numbers import conjugates
from prim.shapes import Type, type_of
from prim.value import HasType, Value

OnValues: TypeAlias = Callable[..., Sequence[Value]]
# Sizes that stand in for unknown ones in a trial run, unlikely to be mistaken for a known one.
_TRIAL_SIZES = (13, 17, 19, 23, 29, 31, 37, 41)


class Callback(GraphOp):
    """Calls `function` on the operands. Its results have these `shapes` and `dtypes`."""

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(map(Type, attrs["shapes"], attrs["dtypes"]))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return []

    def execute(self, prepare: Prepare, arrays: list[Array], attrs: Attrs) -> Sequence[Array]:
        expected = list(self.infer([], attrs))
        # An empty batch has no row to call the function on.
        if expected and all(0 in shape for shape, _ in expected):
            return [np.zeros(shape, dtype) for shape, dtype in expected]
        # The function may keep what it is given, and compiled code reuses its buffers.
        copies = [x.copy() if type(x) is np.ndarray else x for x in arrays]
        with on_own_tape(None):
            results = [as_array(innermost(x)) for x in attrs["function"](*copies)]
        if (found := types_of(results)) != expected:
            raise ShapeError(
                f"{attrs['name']} returned {', '.join(map(str, found))}, "
                f"but the Program was built for {', '.join(map(str, expected))}."
            )
        return results

    def has_jvp(self, attrs: Attrs) -> bool:
        return attrs["forward_mode"]

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        function = partial(_pull_back, attrs["function"], wanted, present(cotangent))
        inputs = [*operands, *given(cotangent)]
        return spread(self._apply(function, inputs, compress(operands, wanted), attrs), wanted)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        function = partial(_push_forward, attrs["function"], present(tangents))
        inputs = [*operands, *given(tangents)]
        has_tangent = _inexact(out)
        return spread(self._apply(function, inputs, compress(out, has_tangent), attrs), has_tangent)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        stacks = batch_all(operands, batched)
        size = stacks[0].shape[0]
        types = [Type((size, *shape), dtype) for shape, dtype in self.infer([], attrs)]
        return self._apply(partial(_map_rows, attrs["function"]), stacks, types, attrs)

    def _apply(
        self,
        function: OnValues,
        operands: Sequence[Value],
        results_like: Iterable[HasType],
        attrs: Attrs,
    ) -> Sequence[Value]:
        return self(*operands, **{**attrs, "function": function, **_result_attrs(results_like)})


callback = Callback("callback")


def call_back(
    name: str, function: Callable[..., Any], values: Sequence[Value], forward_mode: bool
) -> Any:
    """Record a call of a function of tensors, to be run eagerly whenever the Program runs.

    One trial run on made-up values shows the types of its results.
    """
    unknown = dict.fromkeys(size for x in values for size in x.shape if isinstance(size, Dim))
    trial_sizes: dict[Size, int] = dict(zip(unknown, _TRIAL_SIZES, strict=False))
    rng_state = stored(STATE)
    with on_own_tape(None), np.errstate(all="ignore"):
        examples = [_example(x, trial_sizes) for x in values]
        leaves, structure = tree.flatten(function(*examples))
        is_tensor = tuple(isinstance(leaf, Tensor) for leaf in leaves)
        trial_types = [type_of(leaf.value) for leaf in compress(leaves, is_tensor)]
    if stored(STATE) is not rng_state:
        store(STATE, rng_state)
        raise NotConcreteError(
            f"{name} cannot both read tensors in Python and draw random numbers in a Program"
        )
    true_sizes: dict[Size, Size] = {size: dim for dim, size in trial_sizes.items()}
    types = [
        Type(tuple(true_sizes.get(size, size) for size in shape), dtype)
        for shape, dtype in trial_types
    ]

    def on_values(*values: Value) -> list[Value]:
        returned, _ = tree.flatten(function(*map(wrap, values)))
        return [leaf.value for leaf in compress(returned, is_tensor)]

    results = callback(
        *values, name=name, function=on_values, forward_mode=forward_mode, **_result_attrs(types)
    )
    tensors = spread(map(wrap, results), is_tensor)
    leaves = [leaf if x is None else x for leaf, x in zip(leaves, tensors, strict=True)]
    return tree.unflatten(structure, leaves)


def _example(like: Value, sizes: dict[Size, int]) -> Tensor:
    """Make positive floats, whose square matrices are positive definite, or zeros for indices."""
    shape: list[Any] = [sizes.get(size, size) for size in like.shape]
    array = np.zeros(shape, like.dtype)
    if is_inexact(like.dtype):
        array += 0.25 + (0.5 * np.eye(*shape[-2:]) if len(shape) > 1 else 0)
    return wrap(on_place(array, place_of(like)))


def _pull_back(function: OnValues, wanted: Flags, seeded: Flags, *values: Value) -> list[Value]:
    def of_wanted(*tensors: Tensor) -> list[Tensor]:
        pairs = zip(values, spread(tensors, wanted), strict=False)
        inputs = [value if tensor is None else tensor.value for value, tensor in pairs]
        return [wrap(y) for y in compress(function(*inputs), seeded)]

    call = PartialCall.of_all("vjp", of_wanted, [wrap(x) for x in compress(values, wanted)])
    pullback = Pullback("vjp", call, is_readable=True)
    return conjugates(pullback(conjugates(values[len(wanted) :])))


def _push_forward(function: OnValues, has_tangent: Flags, *values: Value) -> list[Value]:
    level = new_level()
    tangents = spread(values[len(has_tangent) :], has_tangent)
    results = function(*(make_dual(x, t, level) for x, t in zip(values, tangents, strict=False)))
    pairs = [split_dual(y, level) for y in compress(results, _inexact(results))]
    return [zeros_beside(y) if tangent is None else tangent for y, tangent in pairs]


def _map_rows(function: OnValues, *stacks: Value) -> list[Value]:
    rows = [
        function(*(gather(x, np.asarray(k)) for x in stacks)) for k in range(stacks[0].shape[0])
    ]
    return list(map(stack_arrays, zip(*rows, strict=True)))


def _inexact(values: Sequence[Value]) -> Flags:
    return tuple(is_inexact(x.dtype) for x in values)


def _result_attrs(results_like: Iterable[HasType]) -> dict[str, Any]:
    types = list(map(type_of, results_like))
    return {"shapes": tuple(t.shape for t in types), "dtypes": tuple(t.dtype for t in types)}
