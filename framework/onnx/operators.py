"""Translations of the primitives that ONNX has, or nearly has.

Each takes the builder, the node, its operands' names and its attributes, and gives its results'
names.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import onnx

from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from framework.onnx.node_builder import OnnxBuilder
from prim.dims import Size
from prim.dtypes import bool_, int64, is_complex
from prim.shapes import Shape, Type, element_count, type_of, with_size

Translation: TypeAlias = Callable[..., str | list[str]]
_T = TypeVar("_T", bound=Translation)

# Ops that are one ONNX operator. These differ from it in name by a capital letter.
_CAPITALISED = (
    "abs acos acosh add asin asinh atan atanh cos cosh equal erf exp floor identity log pow round "
    "sign sin sinh sqrt tan tanh where"
)
_DIRECT = {name: name.capitalize() for name in _CAPITALISED.split()} | {
    "divide": "Div",
    "less_equal": "LessOrEqual",
    "less_than": "Less",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "select": "Where",
    "stop_gradient": "Identity",
    "subtract": "Sub",
}
_TRANSLATIONS: dict[str, Translation] = {}


def translate(b: OnnxBuilder, graph: Graph, operands: Sequence[str]) -> list[str]:
    """Add the graph's nodes, for these inputs, and give the names of its outputs."""
    names: dict[Symbol, str] = {}

    def define(symbols: Sequence[Symbol], values: Sequence[str]) -> None:
        for symbol, value in zip(symbols, values, strict=True):
            names[symbol] = value
            b.learn_sizes(value, symbol.shape)

    define(graph.inputs, operands)
    for node in graph.nodes:
        inputs = [names[symbol] for symbol in node.inputs]
        results: str | list[str]
        # Each input passes through `identity`, and a later op makes a better culprit.
        if node.type != "identity" and any(map(is_complex, (*node.inputs, *node.outputs))):
            raise NotImplementedError(
                f"onnx.export: ONNX has no complex numbers for {node.type!r}, used at {node.line}."
            )
        if _gives_no_elements(node):
            # There is nothing to compute, and ONNX's type inference and onnxruntime's optimiser
            # get several operators wrong where they can see a size of zero.
            results = [b.reshape(b.constant(np.zeros(0, x.dtype)), x.shape) for x in node.outputs]
        elif node.type in _DIRECT:
            results = b(_DIRECT[node.type], *inputs)
        elif node.type in _TRANSLATIONS:
            results = _TRANSLATIONS[node.type](b, node, *inputs, **node.attrs)
        else:
            raise NotImplementedError(
                f"onnx.export: ONNX has nothing for the op {node.type!r}, used at {node.line}."
            )
        define(node.outputs, [results] if isinstance(results, str) else results)
    return [names[symbol] for symbol in graph.outputs]


def _gives_no_elements(node: GraphNode) -> bool:
    # These must run all the same, since a size is read from their result.
    finds_size = node.type in ("nonzero", "dynamic_iota")
    return not finds_size and all(0 in out.shape for out in node.outputs)


def _translates(*names: str) -> Callable[[_T], _T]:
    def register(translation: _T) -> _T:
        _TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


_TRANSLATIONS.update(
    constant=lambda b, _, *, value: b.constant(value),
    cast=lambda b, _, x, *, dtype: b.cast(x, dtype),
    size_value=lambda b, _, *, size, dtype: b.cast(b.size(size), dtype),
    iota=lambda b, _, *, size, dtype: b.cast(
        b("Range", b.scalar(0), b.size(size), b.scalar(1)), dtype
    ),
    dynamic_iota=lambda b, _, count: b("Range", b.scalar(0), b.cast(count, int64), b.scalar(1)),
    not_equal=lambda b, _, x, y: b("Not", b("Equal", x, y)),
    reshape=lambda b, _, x, *, shape: b.reshape(x, shape),
    transpose=lambda b, _, x, *, perm: b("Transpose", x, perm=perm) if perm else x,
    broadcast_to=lambda b, _, x, *, shape: b("Expand", x, b.sizes(*shape)),
    concat=lambda b, _, *xs, axis: b("Concat", *xs, axis=axis),
    cumsum=lambda b, _, x, *, axis, reverse=False: b(
        "CumSum", x, b.scalar(axis), reverse=int(reverse)
    ),
    argmax=lambda b, _, x, *, axis: b("ArgMax", x, axis=axis, keepdims=0),
)


@_translates("nonzero")
def _nonzero(b: OnnxBuilder, node: GraphNode, x: str) -> str:
    mask = b.cast(x, bool_)
    if node.inputs[0].ndim:
        return b("Transpose", b("NonZero", mask))
    # A scalar's position has no coordinates, but onnxruntime would give it one.
    return b("Transpose", b("Slice", b("NonZero", b.reshape(mask, [1])), b.sizes(0), b.sizes(0)))


@_translates("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
def _bitwise(b: OnnxBuilder, node: GraphNode, *operands: str) -> str:
    logical = node.type.removeprefix("bitwise_").capitalize()
    return b(logical if node.outputs[0].dtype == bool_ else f"Bitwise{logical}", *operands)


@_translates("remainder", "floor_divide")
def _divide_as_python(b: OnnxBuilder, node: GraphNode, x: str, y: str) -> str:
    dtype = node.outputs[0].dtype
    wants_quotient = node.type == "floor_divide"
    zero = b.scalar(0, dtype)
    by_zero = b("Equal", y, zero)
    if dtype.kind != "f":
        # NumPy answers 0 where the processor would trap.
        y = b("Where", by_zero, b.scalar(1, dtype), y)
        remainder = b("Mod", x, y)
        if not wants_quotient:
            return remainder
        return b("Where", by_zero, zero, b("Div", b("Sub", x, remainder), y))
    # For floats, Mod takes the sign of the dividend.
    remainder = b("Mod", x, y, fmod=1)
    signs_differ = b("Less", b("Mul", b("Sign", remainder), b("Sign", y)), zero)
    remainder = b("Where", signs_differ, b("Add", remainder, y), remainder)
    if not wants_quotient:
        return remainder
    return b("Where", by_zero, b("Div", x, y), b("Round", b("Div", b("Sub", x, remainder), y)))


_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "supremum": "ReduceMax",
}


@_translates(*_REDUCTIONS)
def _reduce(
    b: OnnxBuilder, node: GraphNode, x: str, *, axis: tuple[int, ...], keepdims: bool
) -> str:
    return b(_REDUCTIONS[node.type], x, b.sizes(*axis), keepdims=int(keepdims)) if axis else x


@_translates("sum_to")
def _sum_to(b: OnnxBuilder, node: GraphNode, x: str, *, shape: Shape) -> str:
    padded = b.sizes(*[1] * (node.inputs[0].ndim - len(shape)), *shape)
    axes = b.reshape(b("NonZero", b("Equal", padded, b.scalar(1))), [-1])
    return b.reshape(b("ReduceSum", x, axes, noop_with_empty_axes=1), shape)


@_translates("slice_axis")
def _slice(
    b: OnnxBuilder, node: GraphNode, x: str, *, axis: int, start: Size, size: Size, step: int
) -> str:
    if step < 0:
        # Taken forwards and then reversed, since Slice counts a negative stop from the end.
        last = start + (size - 1) * step
        forwards = _slice(b, node, x, axis=axis, start=last, size=size, step=-step)
        before_first = np.iinfo(int64).min
        return b("Slice", forwards, b.sizes(-1), b.sizes(before_first), b.sizes(axis), b.sizes(-1))
    return b("Slice", x, b.sizes(start), b.sizes(start + size * step), b.sizes(axis), b.sizes(step))


@_translates("unslice")
def _pad(
    b: OnnxBuilder, node: GraphNode, x: str, *, axis: int, start: Size, length: Size, step: int
) -> str:
    assert step == 1, "other steps have a substitute"
    operand = node.inputs[0]
    zero = b.scalar(0, operand.dtype)
    after = length - start - operand.shape[axis]
    margins = [
        b("Expand", zero, b.sizes(*with_size(operand.shape, axis, size))) for size in (start, after)
    ]
    return b("Concat", margins[0], x, margins[1], axis=axis)


@_translates("gather")
def _gather(b: OnnxBuilder, node: GraphNode, x: str, *indices: str) -> str:
    wide = [b.cast(index, int64) for index in indices]
    if len(wide) == 1:
        return b("Gather", x, wide[0])
    (out,) = node.outputs
    shape = b.sizes(*out.shape[: out.ndim - node.inputs[0].ndim + len(wide)])
    columns = [b("Unsqueeze", b("Expand", index, shape), b.sizes(-1)) for index in wide]
    return b("GatherND", x, b("Concat", *columns, axis=-1))


@_translates("scatter_add")
def _scatter_add(b: OnnxBuilder, node: GraphNode, updates: str, *indices: str, shape: Shape) -> str:
    """Use ScatterElements on a table of rows, since that adds repeated indices in turn."""
    position = b.scalar(0)
    for index, size in zip(indices, shape, strict=False):
        index = b.cast(index, int64)
        length = b.size(size)
        from_front = b("Where", b("Less", index, b.scalar(0)), b("Add", index, length), index)
        position = b("Add", b("Mul", position, length), from_front)
    row_shape = shape[len(indices) :]
    row_size = element_count(row_shape)
    updates_shape = b("Concat", b("Shape", position), b.sizes(*row_shape), axis=0)
    update_count = b("Unsqueeze", b("Size", position), b.sizes(0))
    flat_shape = b("Concat", update_count, b.sizes(row_size), axis=0)
    updates = b("Reshape", b("Expand", updates, updates_shape), flat_shape, allowzero=1)
    index_rank = max(index.ndim for index in node.inputs[1:])
    positions = b("Expand", b("Flatten", position, axis=index_rank), flat_shape)
    table_shape = b.sizes(element_count(shape[: len(indices)]), row_size)
    zeros = b("Expand", b.scalar(0, node.outputs[0].dtype), table_shape)
    table = b("ScatterElements", zeros, positions, updates, axis=0, reduction="add")
    return b.reshape(table, shape)


@_translates("last_write")
def _last_write(b: OnnxBuilder, node: GraphNode, positions: str, *, size: Size) -> str:
    shape = node.inputs[0].shape
    order = b("Expand", b("Range", b.scalar(0), b.size(shape[-1]), b.scalar(1)), b.sizes(*shape))
    never = b("Expand", b.scalar(-1), b.sizes(*node.outputs[0].shape))
    return b("ScatterElements", never, b.cast(positions, int64), order, axis=-1, reduction="max")


@_translates("argsort")
def _argsort(b: OnnxBuilder, node: GraphNode, x: str, *, axis: int, descending: bool) -> str:
    length = b.sizes(node.inputs[0].shape[axis])
    _, positions = b.add_node("TopK", [x, length], 2, axis=axis, largest=int(descending))
    return positions


# The body of a Loop first takes these two, and first gives the condition for going on.
_ITERATION = Type((), int64)
_CONDITION = Type((), bool_)


def _output_types(graph: Graph) -> list[Type]:
    return [type_of(symbol) for symbol in graph.outputs]


@_translates("cond")
def _cond(
    b: OnnxBuilder, node: GraphNode, chosen: str, *operands: str, if_true: Graph, if_false: Graph
) -> list[str]:
    def branch(graph: Graph) -> onnx.GraphProto:
        return b.subgraph([], lambda: translate(b, graph, operands), _output_types(graph))

    return b.add_node(
        "If", [chosen], len(node.outputs), then_branch=branch(if_true), else_branch=branch(if_false)
    )


@_translates("scan")
def _scan(
    b: OnnxBuilder,
    node: GraphNode,
    *operands: str,
    body: Graph,
    carried: int,
    stacked: int,
    length: Size,
    reverse: bool,
) -> list[str]:
    def step(count: str, keep_going: str, *carry: str) -> list[str]:
        position = b("Sub", b.size(length - 1), count) if reverse else count
        slices = [b("Gather", stack, position) for stack in operands[carried : carried + stacked]]
        return [keep_going, *translate(b, body, [*carry, *slices, *operands[carried + stacked :]])]

    types = _output_types(body)
    loop = b.subgraph([_ITERATION, _CONDITION, *types[:carried]], step, [_CONDITION, *types])
    always = b.constant(np.asarray(True))
    results = b.add_node(
        "Loop", [b.size(length), always, *operands[:carried]], len(node.outputs), body=loop
    )
    for k in range(carried, len(results)):
        # After no steps at all, the runtime does not know the shape of a slice.
        results[k] = b.reshape(results[k], node.outputs[k].shape)
        # ONNX 1.17 infers a size of 1 for an empty axis that is reversed.
        if reverse and length != 0:
            results[k] = _slice(b, node, results[k], axis=0, start=length - 1, size=length, step=-1)
    return results


@_translates("while_loop")
def _while(
    b: OnnxBuilder, _: GraphNode, *operands: str, body: Graph, carried: int, limit: int | None
) -> list[str]:
    def step(_count: str, _keep_going: str, *carry: str) -> list[str]:
        carry = tuple(translate(b, body, [*carry, *operands[carried:]]))
        return [carry[0], *carry]

    types = _output_types(body)
    loop = b.subgraph([_ITERATION, _CONDITION, *types], step, [_CONDITION, *types])
    bound = "" if limit is None else b.scalar(limit)
    return b.add_node("Loop", [bound, operands[0], *operands[:carried]], carried, body=loop)
