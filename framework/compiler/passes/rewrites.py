"""Local algebra. A rewrite returns a simpler equivalent of one op, or None to decline.

Each keeps every derivative and, unless it says so, every bit.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

import prim
from framework.compiler.passes.independence import with_rows
from framework.core.symbol import Symbol
from prim.dtypes import float32, float64
from prim.layout import add_up, broadcast, reshaped, unbroadcast, widened
from prim.op import Op
from prim.operand import Attrs
from prim.primitives.matrix_product import matmul_rows
from prim.shapes import broadcast_shapes, is_concrete, type_of
from prim.value import Value

Rewrite: TypeAlias = Callable[[Op, Sequence[Symbol], Attrs], Value | None]
REWRITES: dict[Op, list[Rewrite]] = defaultdict(list)
# These wait until no marker is left to hide what an operand is.
FINAL_REWRITES: dict[Op, list[Rewrite]] = defaultdict(list)
_MOST_PIECES = 128


def rewrite(*ops: Op, final: bool = False) -> Callable[[Rewrite], Rewrite]:
    """Make a decorator that enters a rewrite for these ops."""

    def enter(function: Rewrite) -> Rewrite:
        for op in ops:
            (FINAL_REWRITES if final else REWRITES)[op].append(function)
        return function

    return enter


def constant_of(x: Symbol) -> np.ndarray | None:
    """Return the array that `x` is, if it is a constant."""
    return x.node.attrs["value"] if x.node.op is prim.constant else None


def scalar_of(x: Symbol) -> float | None:
    """Return the number that `x` is, if it is a constant with one element."""
    array = constant_of(x)
    return array.item() if array is not None and array.size == 1 else None


def _operand_of(x: Symbol, op: Op) -> Symbol | None:
    return x.node.inputs[0] if x.node.op is op else None


def sink_broadcasts(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Apply an elementwise op before repeating, so that equal rows are computed once."""
    narrow = [x.node.inputs[0] if x.node.op is prim.broadcast_to else x for x in inputs]
    if narrow == list(inputs):
        return None
    return broadcast(op(*narrow, **attrs), broadcast_shapes(*(x.shape for x in inputs)))


@rewrite(prim.identity)
def drop_identity(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    return inputs[0]


@rewrite(prim.cast)
def drop_idle_cast(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    return inputs[0] if inputs[0].dtype == attrs["dtype"] else None


@rewrite(prim.as_real, prim.as_complex)
def cancel_pairing(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    inner = _operand_of(inputs[0], prim.as_complex if op is prim.as_real else prim.as_real)
    return None if inner is None else widened(inner)


@rewrite(prim.multiply)
def multiply_by_unit(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    for x, factor in (inputs, inputs[::-1]):
        if scalar_of(factor) in (1, -1):
            return broadcast(
                x if scalar_of(factor) == 1 else -x, broadcast_shapes(x.shape, factor.shape)
            )
    return None


@rewrite(prim.multiply)
def lift_negation(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Move a sign into a constant, or out to meet another or a sum. It commutes with rounding."""
    for x, y in (inputs, inputs[::-1]):
        if (inner := _operand_of(x, prim.negative)) is not None:
            return -(inner * y) if scalar_of(y) is None else inner * -y
    return None


@rewrite(prim.negative)
def cancel_negations(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    return _operand_of(inputs[0], prim.negative)


@rewrite(prim.add, prim.subtract)
def absorb_negation(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    x, y = inputs
    if (inner := _operand_of(y, prim.negative)) is not None:
        return x - inner if op is prim.add else x + inner
    if op is prim.add and (inner := _operand_of(x, prim.negative)) is not None:
        return y - inner
    return None


@rewrite(prim.bitwise_or, prim.bitwise_and)
def known_flag(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    for x, flag in (inputs, inputs[::-1]):
        if isinstance(known := scalar_of(flag), bool):
            decides = known is (op is prim.bitwise_or)
            return broadcast(flag if decides else x, broadcast_shapes(x.shape, flag.shape))
    return None


@rewrite(prim.where, prim.select, final=True)
def known_condition(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    if (known := scalar_of(inputs[0])) is None:
        return None
    return broadcast(inputs[1 if known else 2], broadcast_shapes(*(x.shape for x in inputs)))


@rewrite(prim.power)
def small_power(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    (x,) = inputs
    return x if attrs["exponent"] == 1 else x * x if attrs["exponent"] == 2 else None


@rewrite(prim.reshape)
def merge_reshapes(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    (x,) = inputs
    shape = attrs["shape"]
    if x.shape == shape:
        return x
    if (inner := _operand_of(x, prim.reshape)) is not None:
        return reshaped(inner, shape)
    if (inner := _operand_of(x, prim.broadcast_to)) is not None:
        # Regrouping the axes along which a value is only repeated changes nothing.
        own = tuple(itertools.dropwhile(lambda size: size == 1, inner.shape))
        if not own or x.shape[-len(own) :] == shape[-len(own) :]:
            return broadcast(reshaped(inner, own), shape)
    return None


@rewrite(prim.transpose)
def merge_transposes(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    (x,) = inputs
    perm = attrs["perm"]
    moved = [axis for axis in perm if x.shape[axis] != 1]
    # A matrix's transpose stays even so, since it marks a weight's gradient.
    if moved == sorted(moved) and (x.ndim != 2 or perm == (0, 1)):
        return reshaped(x, [x.shape[axis] for axis in perm])
    if (inner := _operand_of(x, prim.transpose)) is not None:
        return prim.transpose(inner, perm=tuple(x.node.attrs["perm"][axis] for axis in perm))
    return None


@rewrite(prim.broadcast_to)
def merge_broadcasts(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    (x,) = inputs
    shape = attrs["shape"]
    if x.shape == shape:
        return x
    inner = _operand_of(x, prim.broadcast_to)
    return None if inner is None else broadcast(inner, shape)


@rewrite(prim.sum_to)
def resolve_sum_to(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    return unbroadcast(inputs[0], attrs["shape"]) if is_concrete(attrs["shape"]) else None


@rewrite(prim.reduce_sum, prim.reduce_max, prim.reduce_min)
def reduce_nothing(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Reshape instead of reducing axes of size 1."""
    (x,) = inputs
    return (
        reshaped(x, op.result_type(inputs, attrs).shape)
        if all(x.shape[k] == 1 for k in attrs["axis"])
        else None
    )


@rewrite(prim.supremum)
def resolve_supremum(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    (x,) = inputs
    return prim.reduce_max(x, **attrs) if is_concrete(x.shape) and 0 not in x.shape else None


@rewrite(prim.concat)
def concat_one(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    return inputs[0] if len(inputs) == 1 else None


@rewrite(prim.unslice)
def unslice_whole(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    return (
        inputs[0]
        if attrs["step"] == 1 and inputs[0].shape[attrs["axis"]] == attrs["length"]
        else None
    )


@rewrite(prim.add, final=True)
def join_neighbours(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Lay the gradients of adjacent slices side by side, instead of adding each one's zeros.

    Only the sign of a zero may differ.
    """
    if any(x.node.op is not prim.unslice or not is_concrete(x.shape) for x in inputs):
        return None
    if inputs[0].shape != inputs[1].shape:
        return None
    for first, second in (inputs, inputs[::-1]):
        window = first.node.attrs
        axis = window["axis"]
        stop = window["start"] + first.node.inputs[0].shape[axis]
        # Slices of the first axis may be rows, which tiles follow only as they are.
        if axis and window["step"] == 1 and second.node.attrs == {**window, "start": stop}:
            pieces = [*_pieces(first.node.inputs[0], axis), *_pieces(second.node.inputs[0], axis)]
            return prim.unslice(prim.concat(*pieces, axis=axis), **window)
    return None


def _pieces(x: Symbol, axis: int) -> Sequence[Symbol]:
    return x.node.inputs if x.node.op is prim.concat and x.node.attrs["axis"] == axis else [x]


@rewrite(prim.slice_axis)
def slice_of_piece(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Take a slice that lies within one operand of a concat from that operand alone."""
    (x,) = inputs
    axis = attrs["axis"]
    start = attrs["start"]
    size = attrs["size"]
    if attrs["step"] != 1 or not is_concrete((start, size, *x.shape)):
        return None
    if size == x.shape[axis]:
        return x
    if x.node.op is prim.concat and x.node.attrs["axis"] == axis:
        for piece in x.node.inputs:
            if start >= 0 and start + size <= piece.shape[axis]:
                return prim.slice_axis(piece, axis=axis, start=start, size=size, step=1)
            start -= piece.shape[axis]
    return None


@rewrite(prim.slice_axis)
def piece_before_slice(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Slice a concat along its own axis first, so that the operands left out can vanish."""
    (x,) = inputs
    joined = _operand_of(x, prim.slice_axis)
    if joined is None or x.node.attrs["axis"] == attrs["axis"]:
        return None
    piece = slice_of_piece(op, [joined], attrs)
    return None if piece is None else prim.slice_axis(piece, **x.node.attrs)


@rewrite(prim.slice_axis)
def slice_before_reshape(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Take columns of a concat before its rows are laid out as a grid."""
    (x,) = inputs
    joined = _operand_of(x, prim.reshape)
    if joined is None or joined.node.op is not prim.concat or attrs["axis"] != x.ndim - 1:
        return None
    if joined.shape[-1] != x.shape[-1] or not is_concrete(joined.shape):
        return None
    piece = slice_of_piece(op, [joined], {**attrs, "axis": joined.ndim - 1})
    return None if piece is None else reshaped(piece, op.result_type(inputs, attrs).shape)


@rewrite(prim.slice_axis)
def slice_of_number(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Keep a repeated number recognisable, as a gradient's seed must be."""
    number = _operand_of(inputs[0], prim.broadcast_to)
    if number is None or number.ndim or not is_concrete((*attrs.values(), *inputs[0].shape)):
        return None
    return broadcast(number, op.result_type(inputs, attrs).shape)


@rewrite(prim.transpose)
def pick_columns(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Write `x[:, [0, 2]]` as slices, so that unused columns of a gradient can vanish."""
    picked = inputs[0].node
    if picked.op is not prim.gather or attrs["perm"] != (1, 0) or len(picked.inputs) != 2:
        return None
    x = _operand_of(picked.inputs[0], prim.transpose)
    columns = constant_of(picked.inputs[1])
    if (
        x is None
        or x.ndim != 2
        or columns is None
        or not 0 < columns.size <= _MOST_PIECES
        or not is_concrete(x.shape)
    ):
        return None
    width = int(x.shape[1])
    if not all(-width <= column < width for column in columns.tolist()):
        return None
    return prim.concat(
        *(prim.slice_axis(x, axis=1, start=c % width, size=1, step=1) for c in columns.tolist()),
        axis=1,
    )


@rewrite(prim.reduce_sum)
def sum_of_stack(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Add up terms that were stacked only to be summed, so that they can collapse.

    Only rounding differs.
    """
    stack = inputs[0].node
    if (
        stack.op is not prim.concat
        or attrs["axis"] != (stack.attrs["axis"],)
        or inputs[0].dtype == np.float16
    ):
        return None
    if len(stack.inputs) > _MOST_PIECES or any(
        x.shape[stack.attrs["axis"]] != 1 for x in stack.inputs
    ):
        return None
    return reshaped(add_up(stack.inputs), op.result_type(inputs, attrs).shape)


@rewrite(prim.matmul)
def one_matrix_for_all(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Write a batch of products with the same matrix as one product. Only rounding differs."""
    x, y = inputs
    matrix = y.node.inputs[0] if y.node.op is prim.broadcast_to else y
    if x.ndim < 3 or x.shape[:-2] != y.shape[:-2] or matrix.shape[-2:] != y.shape[-2:]:
        return None
    is_one = all(size == 1 for size in matrix.shape[:-2])
    return matmul_rows(x, reshaped(matrix, y.shape[-2:])) if is_one else None


@rewrite(prim.reshape, prim.transpose, prim.slice_axis, prim.concat, prim.reduce_sum, final=True)
def once_for_equal_examples(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Apply an op within examples to only one, if it is repeated along the first axis."""
    repeated = [_operand_of(x, prim.broadcast_to) for x in inputs]
    if repeated[0] is None or not is_concrete(inputs[0].shape) or inputs[0].shape[0] == 1:
        return None
    shape = op.result_type(inputs, attrs).shape
    if not shape or 0 in shape or set(op.axis_map(list(map(type_of, inputs)), attrs)[0]) != {0}:
        return None
    singles = []
    for x, example in zip(inputs, repeated, strict=True):
        if example is None or (example.ndim == x.ndim and example.shape[0] != 1):
            return None
        singles.append(broadcast(example, (1, *x.shape[1:])))
    return broadcast(op(*singles, **with_rows(attrs, 1)), shape)


@rewrite(prim.matmul, final=True)
def products_of_vectors(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Write a batch of products with a vector as a sum of elementwise ones, which fuses.

    Only rounding differs.
    """
    x, y = inputs
    if x.ndim < 3 or x.shape[:-2] != y.shape[:-2] or x.dtype not in (float32, float64):
        return None
    if x.shape[-1] == 1:
        return x * y
    if x.shape[-2] == 1:
        return prim.reduce_sum(reshaped(x, (*y.shape[:-1], 1)) * y, -2, keepdims=True)
    if y.shape[-1] == 1:
        return prim.reduce_sum(x * reshaped(y, (*x.shape[:-2], 1, x.shape[-1])), -1, keepdims=True)
    return None


@rewrite(prim.slice_axis, prim.concat, prim.matmul)
def once_for_equal_rows(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Apply an op within rows to only one, if the rows of each matrix are all the same."""
    matrices = inputs[:1] if op is prim.matmul else inputs
    if any(x.ndim != 2 for x in inputs) or attrs.get("axis") == 0:
        return None
    singles = []
    for x in matrices:
        row = _operand_of(x, prim.broadcast_to)
        if x.shape[0] == 1 or row is None or (row.ndim == 2 and row.shape[0] != 1):
            return None
        singles.append(broadcast(row, (1, x.shape[1])))
    result = op(*singles, *inputs[len(matrices) :], **attrs)
    return broadcast(result, (matrices[0].shape[0], result.shape[1]))
