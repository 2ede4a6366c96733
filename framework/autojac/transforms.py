"""The steps that Jacobian descent is built from. Each maps a `{tensor: tensor}` dict to another.

`a << b` is `a` after `b`, and `a | b` merges what both make of one input.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TypeAlias

import prim
from framework.autojac.aggregation.base import Aggregator, Weighting, aggregate_jacobians
from framework.calculus.batching import Batched, unbatch
from framework.core.levels import new_level
from framework.core.placement import beside, ones_beside, zeros_beside
from framework.core.tensor import Tensor, wrap
from framework.dygraph import grad
from framework.dygraph.accumulation import accumulate_into
from framework.dygraph.jacobian_slot import check_jacobian, get_jac, jacobian_slot
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import expand_dims, full, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value

__all__ = [
    "Accumulate",
    "AccumulateJac",
    "Aggregate",
    "Composition",
    "Conjunction",
    "Diagonalize",
    "Grad",
    "Init",
    "Jac",
    "RequirementError",
    "Select",
    "Stack",
    "Transform",
]

TensorDict: TypeAlias = Mapping[Tensor, Tensor]
Keys: TypeAlias = Set[Tensor]


class RequirementError(ValueError):
    """A transform cannot accept the keys that it would be given."""


class Transform(ABC):
    """A function on dicts whose keys are tensors, compared by identity."""

    @abstractmethod
    def __call__(self, input: TensorDict, /) -> TensorDict: ...

    @abstractmethod
    def check_keys(self, input_keys: Keys, /) -> Keys:
        """Return the result's keys without computing anything, or raise `RequirementError`."""

    def __lshift__(self, inner: Transform) -> Composition:
        return Composition(self, inner)

    def __or__(self, other: Transform) -> Conjunction:
        return Conjunction([self, other])

    def _require_exactly(self, input_keys: Keys, expected: Iterable[Tensor], what: str) -> None:
        keys = set(expected)
        if keys != input_keys:
            missing = len(keys - input_keys)
            extra = len(input_keys - keys)
            raise RequirementError(
                f"{type(self).__name__} takes {what}: {missing} missing, {extra} unexpected."
            )


class Composition(Transform):
    """Applies `outer` to the result of `inner`."""

    def __init__(self, outer: Transform, inner: Transform) -> None:
        self.outer = outer
        self.inner = inner

    def __call__(self, input: TensorDict, /) -> TensorDict:
        return self.outer(self.inner(input))

    def check_keys(self, input_keys: Keys, /) -> Keys:
        return self.outer.check_keys(self.inner.check_keys(input_keys))


class Conjunction(Transform):
    """Merges the results of several transforms on one input. They must have no key in common."""

    def __init__(self, transforms: Iterable[Transform]) -> None:
        self.transforms = list(transforms)

    def __call__(self, input: TensorDict, /) -> TensorDict:
        return {
            key: value for transform in self.transforms for key, value in transform(input).items()
        }

    def check_keys(self, input_keys: Keys, /) -> Keys:
        keys = [key for transform in self.transforms for key in transform.check_keys(input_keys)]
        if len(set(keys)) != len(keys):
            raise RequirementError("Conjunction: two of its transforms give the same key.")
        return set(keys)


class Init(Transform):
    """Makes ones shaped like each of `values`."""

    def __init__(self, values: Iterable[Tensor]) -> None:
        self.values = list(values)

    def __call__(self, input: TensorDict, /) -> TensorDict:
        return {key: wrap(ones_beside(key.value)) for key in self.values}

    def check_keys(self, input_keys: Keys, /) -> Keys:
        self._require_exactly(input_keys, (), "no keys")
        return set(self.values)


class Select(Transform):
    """Keeps only the entries of `keys`."""

    def __init__(self, keys: Iterable[Tensor]) -> None:
        self.keys = list(keys)

    def __call__(self, input: TensorDict, /) -> TensorDict:
        return {key: input[key] for key in self.keys}

    def check_keys(self, input_keys: Keys, /) -> Keys:
        if missing := set(self.keys) - input_keys:
            raise RequirementError(f"Select: {len(missing)} of its keys are not in the input.")
        return set(self.keys)


class Diagonalize(Transform):
    """Puts all the input's elements on a diagonal, and cuts it into a Jacobian for each key."""

    def __init__(self, key_order: Iterable[Tensor]) -> None:
        self.key_order = list(key_order)

    def __call__(self, input: TensorDict, /) -> TensorDict:
        values = {key: input[key].value for key in self.key_order}
        rows: Size = sum(element_count(value.shape) for value in values.values())
        row = expand_dims(prim.iota(size=rows, dtype=int64), 1)
        start: Size = 0
        result = {}
        for key, value in values.items():
            size = element_count(value.shape)
            column = prim.iota(size=size, dtype=int64) + prim.size_value(size=start, dtype=int64)
            block = prim.select(prim.equal(row, column), reshaped(value, (size,)), 0)
            result[key] = wrap(beside(reshaped(block, (rows, *value.shape)), value))
            start += size
        return result

    def check_keys(self, input_keys: Keys, /) -> Keys:
        self._require_exactly(input_keys, self.key_order, "the keys in key_order")
        return set(input_keys)


class Grad(Transform):
    """Pulls gradients of `outputs` back to `inputs`, with zeros for an input that took no part.

    As with `fw.grad`, the graph is kept for as long as the outputs live, whatever `retain_graph`
    says.
    """

    def __init__(
        self,
        outputs: Iterable[Tensor],
        inputs: Iterable[Tensor],
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        self.outputs = list(outputs)
        self.inputs = list(inputs)
        self.create_graph = create_graph

    def __call__(self, input: TensorDict, /) -> TensorDict:
        pulled = self._pull_back([input[y].value for y in self.outputs])
        return dict(zip(self.inputs, map(wrap, pulled), strict=True))

    def check_keys(self, input_keys: Keys, /) -> Keys:
        self._require_exactly(input_keys, self.outputs, "its outputs as keys")
        return set(self.inputs)

    def _pull_back(self, seeds: Sequence[Value]) -> list[Value]:
        found = [None] * len(self.inputs)
        if self.outputs and self.inputs:
            given = [wrap(seed) for seed in seeds]
            found = grad(
                self.outputs, self.inputs, given, create_graph=self.create_graph, allow_unused=True
            )
        return [
            zeros_beside(x.value) if g is None else g.value
            for x, g in zip(self.inputs, found, strict=True)
        ]


class Jac(Grad):
    """Applies `Grad` to each row of the outputs' Jacobians, `chunk_size` rows or all at once."""

    def __init__(
        self,
        outputs: Iterable[Tensor],
        inputs: Iterable[Tensor],
        chunk_size: int | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size <= 0):
            raise ValueError(
                f"The chunk size must be None or a positive integer, not {chunk_size!r}."
            )
        super().__init__(outputs, inputs, retain_graph, create_graph)
        self.chunk_size = chunk_size

    def _pull_back(self, seeds: Sequence[Value]) -> list[Value]:
        for output, seed in zip(self.outputs, seeds, strict=True):
            if not seed.ndim or seed.shape != (seeds[0].shape[0], *output.value.shape):
                raise ShapeError(
                    f"Jac: an output of shape {output.shape} needs a Jacobian with one more axis, "
                    f"first, and as many rows as the others; got {list(seed.shape)}."
                )
        rows = seeds[0].shape[0] if seeds else 0
        if rows == 0:
            return [full((0, *x.value.shape), 0, x.dtype) for x in self.inputs]
        if self.chunk_size is None:
            return self._one_pass(seeds)
        chunks = []
        for start in range(0, rows, self.chunk_size):
            size = min(self.chunk_size, rows - start)
            chunk = [prim.slice_axis(s, axis=0, start=start, size=size, step=1) for s in seeds]
            chunks.append(self._one_pass(chunk))
        return [prim.concat(*pieces, axis=0) for pieces in zip(*chunks, strict=True)]

    def _one_pass(self, seeds: Sequence[Value]) -> list[Value]:
        rows = seeds[0].shape[0]
        if rows == 1:  # Unbatched, so that it serves for rules that cannot be batched.
            gradients = super()._pull_back([reshaped(seed, seed.shape[1:]) for seed in seeds])
            return [expand_dims(g, 0) for g in gradients]
        level = new_level()
        gradients = super()._pull_back([Batched(seed, level) for seed in seeds])
        return [unbatch(g, level, rows) for g in gradients]


class Stack(Transform):
    """Stacks the results of several transforms into Jacobians, with zeros for a missing key."""

    def __init__(self, transforms: Iterable[Transform]) -> None:
        self.transforms = list(transforms)

    def __call__(self, input: TensorDict, /) -> TensorDict:
        results = [transform(input) for transform in self.transforms]
        examples = {key: value for result in results for key, value in result.items()}
        stacked = {}
        for key, example in examples.items():
            rows = [
                result[key].value if key in result else zeros_beside(example.value)
                for result in results
            ]
            stacked[key] = wrap(prim.concat(*(expand_dims(row, 0) for row in rows), axis=0))
        return stacked

    def check_keys(self, input_keys: Keys, /) -> Keys:
        return {key for transform in self.transforms for key in transform.check_keys(input_keys)}


class Aggregate(Transform):
    """Turns Jacobians into gradients, by `aggregator` on them laid side by side in `key_order`."""

    def __init__(self, aggregator: Aggregator, key_order: Iterable[Tensor]) -> None:
        if isinstance(aggregator, type | Weighting) or not callable(aggregator):
            raise TypeError(
                "The aggregator must be an Aggregator instance, such as UPGrad(), not "
                f"{aggregator!r}."
            )
        self.aggregator = aggregator
        self.key_order = list(key_order)

    def __call__(self, input: TensorDict, /) -> TensorDict:
        return self.with_weights(input)[0]

    def with_weights(self, input: TensorDict) -> tuple[TensorDict, Tensor | None]:
        """Return the gradients, and the weight of each row if the aggregator has weights."""
        if not self.key_order:
            return {}, None
        jacobians = [input[key].value for key in self.key_order]
        gradients, weights = aggregate_jacobians(self.aggregator, jacobians)
        return dict(zip(self.key_order, map(wrap, gradients), strict=True)), weights

    def check_keys(self, input_keys: Keys, /) -> Keys:
        self._require_exactly(input_keys, self.key_order, "the keys in key_order")
        return set(input_keys)


class Accumulate(Transform):
    """Adds each value to `.grad` of its key. If one entry is refused, nothing changes."""

    def __call__(self, input: TensorDict, /) -> TensorDict:
        require_keeping(type(self).__name__, input)
        for key, value in input.items():
            self._check(key, value.value)
        for key, value in input.items():
            self._add(key, prim.stop_gradient(value.value))
        return {}

    def check_keys(self, input_keys: Keys, /) -> Keys:
        return set()

    def _check(self, key: Tensor, value: Value) -> None:
        if type_of(value) != type_of(key.value):
            raise ShapeError(
                f"Accumulate: the gradient of a {type_of(key.value)} tensor cannot be "
                f"{type_of(value)}."
            )

    def _add(self, key: Tensor, value: Value) -> None:
        accumulate_into(key.gradient_slot(), value)


class AccumulateJac(Accumulate):
    """Adds each value to `.jac` of its key. If one entry is refused, nothing changes."""

    def _check(self, key: Tensor, value: Value) -> None:
        check_jacobian("AccumulateJac", key, value)
        require_rows("AccumulateJac", [key], value.shape[0])

    def _add(self, key: Tensor, value: Value) -> None:
        accumulate_into(jacobian_slot(key), value)


def require_keeping(caller: str, tensors: Iterable[Tensor]) -> None:
    """Refuse tensors that cannot keep a gradient."""
    for tensor in tensors:
        if tensor.stop_gradient:
            raise ValueError(f"{caller}: a tensor of shape {tensor.shape} has stop_gradient=True.")
        if not tensor.gradient_slot().keeps:
            raise ValueError(
                f"{caller}: a tensor of shape {tensor.shape} is no leaf; call its retain_grads() "
                "first."
            )


def require_rows(caller: str, tensors: Iterable[Tensor], rows: Size) -> None:
    """Refuse tensors that hold a `.jac` with another number of rows."""
    for tensor in tensors:
        jacobian = get_jac(tensor)
        if jacobian is not None and jacobian.value.shape[0] != rows:
            raise ShapeError(
                f"{caller}: {rows} rows cannot be added to a .jac of {jacobian.shape[0]}; set it "
                "to None."
            )
