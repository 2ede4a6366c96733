"""Einstein summation, as transposes and matrix products."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import prim
from framework.core.tensor import Tensor
from framework.ops.arguments import TensorLike, as_value, derived, promote
from framework.ops.checking import checked
from framework.ops.diagonals import diagonal
from prim.dims import broadcast_size
from prim.errors import ShapeError
from prim.families.elementwise import NUMBERS, common_dtype
from prim.layout import broadcast, reshaped
from prim.shapes import element_count, with_size
from prim.value import Value

__all__ = ["einsum"]


class _Term(NamedTuple):
    """A value with a label for each axis. The axes of an ellipsis are labelled ".1", ".2", ... from its end."""

    value: Value
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Value:
        perm = tuple(map(self.labels.index, labels))
        return (
            self.value if perm == tuple(range(len(perm))) else prim.transpose(self.value, perm=perm)
        )

    def keeping(self, needed: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Term(prim.reduce_sum(self.value, axes), kept) if axes else self


@checked
def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """The sum of products that an equation such as "bij,bjk->bik" spells, with NumPy's meaning."""
    given = (
        operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    )
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(given):
        raise ShapeError(
            f"{equation!r} is for {len(inputs.split(','))} operands, but {len(given)} were given"
        )
    values = promote(*map(as_value, given))
    common_dtype(values, NUMBERS)
    labelled = [
        _labels(text, value.ndim) for text, value in zip(inputs.split(","), values, strict=True)
    ]
    used = [label for labels in labelled for label in labels]
    spread = sorted({label for label in used if label[0] == "."}, key=lambda label: -int(label[1:]))
    if arrow:
        wanted = _labels(output, len(output.replace("...", "")) + len(spread))
    else:
        wanted = spread + sorted(
            label for label in used if used.count(label) == 1 and label not in spread
        )
    if len(set(wanted)) != len(wanted) or not set(wanted) <= set(used):
        raise ShapeError(
            f"each label in the output of {equation!r} must occur there once, and in an operand"
        )
    terms = [_without_repeats(_Term(*pair)) for pair in zip(values, labelled, strict=True)]
    while len(terms) > 1:
        pairs = list(itertools.combinations(range(len(terms)), 2))
        i, j = min(pairs, key=lambda pair: _result_size(terms, pair, wanted))
        rest = [term for k, term in enumerate(terms) if k not in (i, j)]
        terms = [
            _contracted(terms[i], terms[j], set(wanted).union(*(term.labels for term in rest))),
            *rest,
        ]
    return derived(terms[0].keeping(wanted).arranged(wanted), *values)


def _labels(text: str, ndim: int) -> list[str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ShapeError(f"{text!r} must be letters, with at most one '...'")
    before, dots, after = text.partition("...")
    spare = ndim - len(before) - len(after)
    if spare < 0 or (spare and not dots):
        raise ShapeError(f"{text!r} does not label {ndim} axes")
    return [*before, *(f".{k}" for k in range(spare, 0, -1)), *after]


def _without_repeats(term: _Term) -> _Term:
    for (i, label), (j, other) in itertools.combinations(enumerate(term.labels), 2):
        if label == other:
            # The reshape fails unless the two axes have one size.
            square = reshaped(term.value, with_size(term.value.shape, j, term.value.shape[i]))
            labels = [kept for k, kept in enumerate(term.labels) if k not in (i, j)]
            return _without_repeats(_Term(diagonal(square, 0, i, j).value, [*labels, label]))
    return term


def _result_size(terms: list[_Term], pair: tuple[int, int], wanted: list[str]) -> int:
    """How large the product of a pair would be, taking a size that is not known yet to be large."""
    needed = set(wanted).union(*(term.labels for k, term in enumerate(terms) if k not in pair))
    sizes = {
        label: size
        for k in pair
        for label, size in zip(terms[k].labels, terms[k].value.shape, strict=True)
    }
    return int(
        element_count(
            size if isinstance(size, int) else 1000 for key, size in sizes.items() if key in needed
        )
    )


def _contracted(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = a.keeping(needed.union(b.labels)), b.keeping(needed.union(a.labels))
    sizes = dict(zip(a.labels, a.value.shape, strict=True))
    for label, size in zip(b.labels, b.value.shape, strict=True):
        sizes[label] = broadcast_size(sizes.get(label, 1), size)
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [k for k in shared if k in needed], [k for k in shared if k not in needed]
    rows, columns = (
        [k for k in a.labels if k not in shared],
        [k for k in b.labels if k not in shared],
    )

    def matrices(term: _Term, first: list[str], second: list[str]) -> Value:
        value = term.arranged(batch + first + second)
        lead, sides = (
            value.shape[: len(batch)],
            [[sizes[k] for k in side] for side in (first, second)],
        )
        return reshaped(
            broadcast(value, (*lead, *sides[0], *sides[1])), (*lead, *map(element_count, sides))
        )

    left, right = matrices(a, rows, summed), matrices(b, summed, columns)
    product = prim.matmul(left, right) if summed else prim.multiply(left, right)
    labels = batch + rows + columns
    return _Term(reshaped(product, [sizes[k] for k in labels]), labels)
