"""Tests the axis map that an op declares. A false one would give wrong derivatives silently."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from framework.core.graph import trace
from framework.core.replay import Replay
from framework.core.symbol import GraphNode
from framework.testing.calls import CheckedCall, isolated
from framework.testing.comparison import NamedValues, Tolerance, largest, require_close
from prim.axis_maps import Followed, normalise_axis_map
from prim.dtypes import float16, float32, float64, is_inexact, real_dtype
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import Type, type_of, with_size
from prim.value import Value

# A kernel may round differently on other slices, as a blocked product does.
_ROUNDING = {float64: 1e-9, float32: 1e-4, float16: 1e-2}
# Of a longer axis, this many slices have their derivatives probed.
_PROBED_SLICES = 4


def check_declared_axes(call: CheckedCall) -> None:
    """Run `check_axis_map` if the function under test is an op, and not a wrapper of one."""
    op = call.func
    if not isinstance(op, Op) or not op.is_primitive:
        return

    def apply(*operands: Value) -> list[Any]:
        arguments = call.arguments(dict(zip(call.arrays, operands, strict=True)))
        return _as_list(op, op(*arguments, **call.kwargs))

    def check(node: GraphNode, replay: Replay) -> None:
        if node.op is op:
            check_axis_map(op, [np.asarray(x) for x in replay.operands(node)], node.attrs)

    # Recorded first, because a call turns numbers into operands and completes the attributes.
    arrays = list(call.arrays.values())
    with isolated(decompose=False):
        Replay(trace(apply, map(type_of, arrays)), arrays).run(check)


def check_axis_map(op: Op, arrays: Sequence[np.ndarray], attrs: Attrs) -> int:
    """Test each claim of the op's axis map at these operands, and return the number of claims.

    The op must commute with selecting slices along a followed axis, and its derivatives must link
    no slice to another. A failure is an `AssertionError`.
    """
    types = [type_of(array) for array in arrays]
    declared = op.axis_map(types, attrs)
    if declared is None:
        return 0
    results = _as_list(op, op(*arrays, **attrs))
    count = 0
    for index, axis_map in enumerate(_as_list(op, declared)):
        try:
            axis_map = normalise_axis_map(op.name, axis_map, types, type_of(results[index]))
        except ValueError as error:
            raise AssertionError(str(error)) from None
        for axis, followed in enumerate(axis_map):
            if any(source is not None for source in followed):
                claim = _Claim(op, arrays, attrs, results, index, axis, followed)
                claim.check_selections()
                claim.check_sparsity()
                count += 1
    return count


class _Claim:
    """That `axis` of result number `index` follows the `followed` axes of the operands."""

    def __init__(
        self,
        op: Op,
        arrays: Sequence[np.ndarray],
        attrs: Attrs,
        results: Sequence[np.ndarray],
        index: int,
        axis: int,
        followed: Followed,
    ) -> None:
        self.op = op
        self.arrays = arrays
        self.attrs = attrs
        self.results = results
        self.index = index
        self.axis = axis
        self.followed = followed
        self.result = np.asarray(results[index])
        self.size = self.result.shape[axis]
        self.rng = np.random.default_rng(0)
        sources = [f"axis {a} of operand {k}" for k, a in enumerate(followed) if a is not None]
        result = f"result {index}" if op.multiple else "the result"
        self.failure = (
            f"The axis_map of {op.name} is false: axis {axis} of {result} "
            f"does not follow {' and '.join(sources)}"
        )

    def check_selections(self) -> None:
        """Compare the op on a selection of slices with that selection of its result."""
        for selection in self._selections():
            operands = [
                array if axis is None else array.take(selection, axis)
                for array, axis in zip(self.arrays, self.followed, strict=True)
            ]
            where = f"{self.failure}. On slices {np.array2string(selection, threshold=8)}"
            if self._attrs_fix_the_size(operands, len(selection)):
                continue
            try:
                found = _as_list(self.op, self.op(*operands, **self.attrs))[self.index]
            except (ValueError, IndexError) as error:
                raise AssertionError(f"{where}, it raises {error!r}.") from error
            expected = self.result.take(selection, self.axis)
            require_close(
                where,
                NamedValues("the op", np.asarray(found)),
                NamedValues("its whole result", expected),
                _tolerance(self.result),
            )

    def _selections(self) -> Iterator[np.ndarray]:
        """Yield slice numbers: reordered, repeated, fewer, and more."""
        if not self.size:
            return
        every = np.arange(self.size)
        yield every[::-1]
        yield np.roll(every, 1)
        yield np.full(self.size, self.size - 1)
        yield every[-1:]
        yield np.append(every, 0)

    def _attrs_fix_the_size(self, operands: Sequence[np.ndarray], size: int) -> bool:
        """Tell whether an attribute, such as a shape, would have to change for `size` slices."""
        if size == self.size or not self.attrs:
            return False
        try:
            inferred = self.op.infer([type_of(x) for x in operands], self.attrs)
        except ValueError:
            return True
        result: Type = _as_list(self.op, inferred)[self.index]
        return result.shape != with_size(self.result.shape, self.axis, size)

    def check_sparsity(self) -> None:
        """Require the Jacobian, as each derivative rule has it, to be block diagonal."""
        if not self.op.differentiable or not is_inexact(self.result.dtype):
            return
        positions = np.linspace(0, self.size - 1, min(self.size, _PROBED_SLICES)).astype(int)
        for k, (array, axis) in enumerate(zip(self.arrays, self.followed, strict=True)):
            if axis is None or not is_inexact(array.dtype):
                continue
            for position in positions:
                cotangent = self._pull_back(k, self._in_slice(self.result, self.axis, position))
                self._require_confined("vjp", cotangent, axis, position)
                tangent = self._push_forward(k, self._in_slice(array, axis, position))
                self._require_confined("jvp", tangent, self.axis, position)

    def _in_slice(self, like: np.ndarray, axis: int, position: int) -> np.ndarray:
        """Make an array that is random in one slice and zero elsewhere."""
        array = np.zeros(like.shape, like.dtype)
        part = np.moveaxis(array, axis, 0)[position, ...]
        part[...] = self.rng.uniform(0.5, 1.5, part.shape)
        return array

    def _pull_back(self, k: int, cotangent: np.ndarray) -> np.ndarray | None:
        cotangents = [cotangent if j == self.index else None for j in range(len(self.results))]
        wanted = tuple(j == k for j in range(len(self.arrays)))
        seed = self._packed(cotangents)
        try:
            return self.op.vjp(seed, self.arrays, self._packed(self.results), wanted, self.attrs)[k]
        except NotImplementedError:
            return None

    def _push_forward(self, k: int, tangent: np.ndarray) -> np.ndarray | None:
        # Zeros and not None for the others, which a user's rule may not expect.
        tangents = [np.zeros_like(x) if is_inexact(x.dtype) else None for x in self.arrays]
        tangents[k] = tangent
        try:
            pushed = self.op.jvp(tangents, self.arrays, self._packed(self.results), self.attrs)
        except NotImplementedError:
            return None
        return _as_list(self.op, pushed)[self.index]

    def _packed(self, items: Sequence[Any]) -> Any:
        return items if self.op.multiple else items[0]

    def _require_confined(
        self, rule: str, derivative: np.ndarray | None, axis: int, position: int
    ) -> None:
        if derivative is None:
            return
        # A NaN may be only a zero times another slice's infinite derivative.
        is_nonzero = np.abs(derivative) > _tolerance(derivative).atol
        reached = set(np.nonzero(is_nonzero)[axis].tolist()) - {position}
        if reached:
            raise AssertionError(
                f"{self.failure}. Its {rule} links slice {position} to slice {min(reached)}."
            )


def _tolerance(array: np.ndarray) -> Tolerance:
    rounding = _ROUNDING.get(real_dtype(array.dtype), 0)
    return Tolerance(rounding * largest(array), rounding)


def _as_list(op: Op, results: Any) -> list[Any]:
    return list(results) if op.multiple else [results]
