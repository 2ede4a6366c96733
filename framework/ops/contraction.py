"""Einstein summation, as transposes and matrix products."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import prim
from framework.core.tensor import Tensor
from framework.ops.arguments import TensorLike, as_value, promote, wrap_distinct
from framework.ops.checking import checked
from framework.ops.diagonals import diagonal
from prim.dims import broadcast_size
from prim.errors import ShapeError
from prim.families.elementwise import NUMBERS, common_dtype
from prim.layout import broadcast, expand_dims, reshaped
from prim.shapes import element_count, type_of, with_size
from prim.value import Value

__all__ = ["einsum"]


# What the choice of a contraction order assumes of a size that is not known until run time.
_UNKNOWN_SIZE = 1000


class _Factor(NamedTuple):
    """A value with a label for each axis.

    The axes of an ellipsis are labelled ".1", ".2" and so on, counting from its end.
    """

    value: Value
    labels: list[str]

    def transposed(self, labels: Sequence[str]) -> Value:
        """Return the value with its axes in the order of `labels`."""
        perm = tuple(map(self.labels.index, labels))
        if perm == tuple(range(len(perm))):
            return self.value
        return prim.transpose(self.value, perm=perm)

    def aligned(self, labels: Sequence[str]) -> Value:
        """Return the value with an axis for each of `labels`, of size 1 where it has none."""
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return expand_dims(self.transposed([k for k in labels if k in self.labels]), missing)

    def summed_to(self, needed: Collection[str]) -> "_Factor":
        """Sum over every axis whose label is not needed."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Factor(prim.reduce_sum(self.value, axes), kept) if axes else self


@checked
def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """Sum products of the operands as an equation such as `"bij,bjk->bik"` describes.

    The equation has NumPy's meaning, with `...`, repeated labels and an implicit output. Operands
    are contracted in pairs, always the pair with the smallest result first.
    """
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    if len(subscripts) != len(operands):
        raise ShapeError(
            f"{equation!r} is for {len(subscripts)} operands, but {len(operands)} were given"
        )
    values = promote(*map(as_value, operands))
    common_dtype([type_of(value) for value in values], NUMBERS)
    factors = [
        _Factor(value, _parse_labels(text, value.ndim))
        for text, value in zip(subscripts, values, strict=True)
    ]
    result_labels = _output_labels(equation, output if arrow else None, factors)
    factors = [_take_diagonals(factor) for factor in factors]
    while len(factors) > 1:
        pairs = list(itertools.combinations(range(len(factors)), 2))
        i, j = min(pairs, key=lambda pair: _result_size(factors, pair, result_labels))
        rest = [factor for k, factor in enumerate(factors) if k not in (i, j)]
        needed = set(result_labels).union(*(factor.labels for factor in rest))
        factors = [_contract(factors[i], factors[j], needed, result_labels), *rest]
    result = factors[0].summed_to(result_labels).transposed(result_labels)
    return wrap_distinct(result, *values)


def _parse_labels(text: str, ndim: int) -> list[str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ShapeError(f"{text!r} must be letters, with at most one '...'")
    before, dots, after = text.partition("...")
    ellipsis_ndim = ndim - len(before) - len(after)
    if ellipsis_ndim < 0 or (ellipsis_ndim and not dots):
        raise ShapeError(f"{text!r} does not label {ndim} axes")
    return [*before, *(f".{k}" for k in range(ellipsis_ndim, 0, -1)), *after]


def _output_labels(equation: str, output: str | None, factors: list[_Factor]) -> list[str]:
    """Parse the output's labels. Without any, take the ellipsis and the labels used once."""
    used = [label for factor in factors for label in factor.labels]
    ellipsis = sorted({label for label in used if label[0] == "."}, key=lambda k: -int(k[1:]))
    if output is None:
        single = [label for label in used if used.count(label) == 1 and label not in ellipsis]
        labels = ellipsis + sorted(single)
    else:
        labels = _parse_labels(output, len(output.replace("...", "")) + len(ellipsis))
    if len(set(labels)) != len(labels) or not set(labels) <= set(used):
        raise ShapeError(
            f"each label in the output of {equation!r} must occur there once, and in an operand"
        )
    return labels


def _take_diagonals(factor: _Factor) -> _Factor:
    """Replace each pair of axes that share a label with their diagonal."""
    for (i, label), (j, other) in itertools.combinations(enumerate(factor.labels), 2):
        if label == other:
            # The reshape fails unless the two axes have one size.
            square = reshaped(factor.value, with_size(factor.value.shape, j, factor.value.shape[i]))
            labels = [kept for k, kept in enumerate(factor.labels) if k not in (i, j)]
            return _take_diagonals(_Factor(diagonal(square, 0, i, j).value, [*labels, label]))
    return factor


def _result_size(factors: list[_Factor], pair: tuple[int, int], result_labels: list[str]) -> int:
    """Estimate the number of elements that contracting a pair of factors would give."""
    needed = set(result_labels).union(
        *(factor.labels for k, factor in enumerate(factors) if k not in pair)
    )
    sizes = {
        label: size
        for k in pair
        for label, size in zip(factors[k].labels, factors[k].value.shape, strict=True)
    }
    kept = [size for label, size in sizes.items() if label in needed]
    return math.prod(size if isinstance(size, int) else _UNKNOWN_SIZE for size in kept)


def _contract(a: _Factor, b: _Factor, needed: set[str], order: Sequence[str]) -> _Factor:
    """Multiply two factors as batches of matrices, summing over the labels not needed later."""
    a_needed = needed.union(b.labels)
    b_needed = needed.union(a.labels)
    a = a.summed_to(a_needed)
    b = b.summed_to(b_needed)
    sizes = dict(zip(a.labels, a.value.shape, strict=True))
    for label, size in zip(b.labels, b.value.shape, strict=True):
        sizes[label] = broadcast_size(sizes.get(label, 1), size)
    shared = [label for label in a.labels if label in b.labels]
    batch = [k for k in shared if k in needed]
    summed = [k for k in shared if k not in needed]
    if not summed:
        # Broadcast straight into the result's order, which then needs no transpose.
        labels = [k for k in dict.fromkeys([*order, *sizes]) if k in sizes]
        return _Factor(prim.multiply(a.aligned(labels), b.aligned(labels)), labels)
    rows = [k for k in a.labels if k not in shared]
    columns = [k for k in b.labels if k not in shared]

    def matrices(factor: _Factor, first: list[str], second: list[str]) -> Value:
        value = factor.transposed(batch + first + second)
        batch_shape = value.shape[: len(batch)]
        height = [sizes[k] for k in first]
        width = [sizes[k] for k in second]
        value = broadcast(value, (*batch_shape, *height, *width))
        return reshaped(value, (*batch_shape, element_count(height), element_count(width)))

    left = matrices(a, rows, summed)
    right = matrices(b, summed, columns)
    product = prim.matmul(left, right)
    labels = batch + rows + columns
    return _Factor(reshaped(product, [sizes[k] for k in labels]), labels)
