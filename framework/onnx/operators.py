"""The primitives that ONNX has, or nearly has. Each rule gets the builder, the node and its operands' names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.core.graph import Graph
from framework.core.symbol import GraphNode
from framework.onnx.builder import Builder
from prim.dtypes import bool_, int64
from prim.shapes import Type, element_count, type_of, with_size

Rule = Callable[..., Any]

_CAPITALISED = (
    "abs acos acosh add asin asinh atan atanh cos cosh equal erf exp floor identity log pow round sign sin sinh sqrt "
    "tan tanh where"
)
_SAME = {name: name.capitalize() for name in _CAPITALISED.split()} | {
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
_RULES: dict[str, Rule] = {}


def translate(b: Builder, graph: Graph, operands: Sequence[str]) -> list[str]:
    """Add the graph's nodes, for these inputs, and give the names of its outputs."""
    names = {}

    def define(symbols: Sequence[Any], values: Sequence[str]) -> None:
        for symbol, value in zip(symbols, values, strict=True):
            names[symbol] = value
            b.learn_sizes(value, symbol.shape)

    define(graph.inputs, operands)
    for node in graph.nodes:
        inputs = [names[symbol] for symbol in node.inputs]
        if node.type in _SAME:
            results = b(_SAME[node.type], *inputs)
        elif node.type in _RULES:
            results = _RULES[node.type](b, node, *inputs, **node.attrs)
        else:
            raise NotImplementedError(
                f"onnx.export: ONNX has nothing for the op {node.type!r}, used at {node.line}."
            )
        define(node.outputs, [results] if isinstance(results, str) else results)
    return [names[symbol] for symbol in graph.outputs]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return enter


_RULES.update(
    constant=lambda b, _, *, value: b.constant(value),
    cast=lambda b, _, x, *, dtype: b.cast(x, dtype),
    size_value=lambda b, _, *, size, dtype: b.cast(b.size(size), dtype),
    iota=lambda b, _, *, size, dtype: b.cast(
        b("Range", b.number(0), b.size(size), b.number(1)), dtype
    ),
    not_equal=lambda b, _, x, y: b("Not", b("Equal", x, y)),
    reshape=lambda b, _, x, *, shape: b.reshape(x, shape),
    transpose=lambda b, _, x, *, perm: b("Transpose", x, perm=perm) if perm else x,
    broadcast_to=lambda b, _, x, *, shape: b("Expand", x, b.sizes(*shape)),
    concat=lambda b, _, *xs, axis: b("Concat", *xs, axis=axis),
    cumsum=lambda b, _, x, *, axis, reverse=False: b(
        "CumSum", x, b.number(axis), reverse=int(reverse)
    ),
    argmax=lambda b, _, x, *, axis: b("ArgMax", x, axis=axis, keepdims=0),
    nonzero=lambda b, _, x: b("Transpose", b("NonZero", b.cast(x, bool_))),
)


@_rule("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
def _bitwise(b: Builder, node: GraphNode, *operands: str) -> str:
    logical = node.type.removeprefix("bitwise_").capitalize()
    return b(logical if node.outputs[0].dtype == bool_ else f"Bitwise{logical}", *operands)


@_rule("remainder", "floor_divide")
def _divide_as_python(b: Builder, node: GraphNode, x: str, y: str) -> str:
    dtype, quotient = node.outputs[0].dtype, node.type == "floor_divide"
    zero = b.number(0, dtype)
    by_zero = b("Equal", y, zero)
    if dtype.kind != "f":
        # NumPy answers 0 where the processor would trap.
        y = b("Where", by_zero, b.number(1, dtype), y)
        left = b("Mod", x, y)
        return b("Where", by_zero, zero, b("Div", b("Sub", x, left), y)) if quotient else left
    # For floats, Mod takes the sign of the dividend.
    left = b("Mod", x, y, fmod=1)
    opposite = b("Less", b("Mul", b("Sign", left), b("Sign", y)), zero)
    left = b("Where", opposite, b("Add", left, y), left)
    return (
        b("Where", by_zero, b("Div", x, y), b("Round", b("Div", b("Sub", x, left), y)))
        if quotient
        else left
    )


_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "supremum": "ReduceMax",
}


@_rule(*_REDUCTIONS)
def _reduce(b: Builder, node: GraphNode, x: str, *, axis: tuple[int, ...], keepdims: bool) -> str:
    return b(_REDUCTIONS[node.type], x, b.sizes(*axis), keepdims=int(keepdims)) if axis else x


@_rule("sum_to")
def _sum_to(b: Builder, node: GraphNode, x: str, *, shape: Any) -> str:
    padded = b.sizes(*[1] * (node.inputs[0].ndim - len(shape)), *shape)
    axes = b.reshape(b("NonZero", b("Equal", padded, b.number(1))), [-1])
    return b.reshape(b("ReduceSum", x, axes, noop_with_empty_axes=1), shape)


@_rule("slice_axis")
def _slice(
    b: Builder, node: GraphNode, x: str, *, axis: int, start: Any, size: Any, step: int
) -> str:
    if step < 0:
        # Taken forwards and then reversed: Slice would count a stop before the first element from the end.
        forwards = _slice(
            b, node, x, axis=axis, start=start + (size - 1) * step, size=size, step=-step
        )
        return b(
            "Slice", forwards, b.sizes(-1), b.sizes(np.iinfo(int64).min), b.sizes(axis), b.sizes(-1)
        )
    return b("Slice", x, b.sizes(start), b.sizes(start + size * step), b.sizes(axis), b.sizes(step))


@_rule("unslice")
def _pad(
    b: Builder, node: GraphNode, x: str, *, axis: int, start: Any, length: Any, step: int
) -> str:
    assert step == 1, "other steps have a substitute"
    known = node.inputs[0]
    zero, after = b.number(0, known.dtype), length - start - known.shape[axis]
    margins = [
        b("Expand", zero, b.sizes(*with_size(known.shape, axis, size))) for size in (start, after)
    ]
    return b("Concat", margins[0], x, margins[1], axis=axis)


@_rule("gather")
def _gather(b: Builder, node: GraphNode, x: str, *indices: str) -> str:
    wide = [b.cast(index, int64) for index in indices]
    if len(wide) == 1:
        return b("Gather", x, wide[0])
    (out,) = node.outputs
    shape = b.sizes(*out.shape[: out.ndim - node.inputs[0].ndim + len(wide)])
    return b(
        "GatherND",
        x,
        b("Concat", *(b("Unsqueeze", b("Expand", i, shape), b.sizes(-1)) for i in wide), axis=-1),
    )


@_rule("scatter_add")
def _scatter_add(b: Builder, node: GraphNode, updates: str, *indices: str, shape: Any) -> str:
    """By ScatterElements on rows, as that adds repeated indices one after another."""
    position = b.number(0)
    for index, size in zip(indices, shape, strict=False):
        index, length = b.cast(index, int64), b.size(size)
        from_front = b("Where", b("Less", index, b.number(0)), b("Add", index, length), index)
        position = b("Add", b("Mul", position, length), from_front)
    row = shape[len(indices) :]
    every = b("Concat", b("Shape", position), b.sizes(*row), axis=0)
    flat = b(
        "Concat",
        b("Unsqueeze", b("Size", position), b.sizes(0)),
        b.sizes(element_count(row)),
        axis=0,
    )
    updates = b("Reshape", b("Expand", updates, every), flat, allowzero=1)
    positions = b(
        "Expand", b("Flatten", position, axis=max(index.ndim for index in node.inputs[1:])), flat
    )
    table = b.sizes(element_count(shape[: len(indices)]), element_count(row))
    zeros = b("Expand", b.number(0, node.outputs[0].dtype), table)
    return b.reshape(
        b("ScatterElements", zeros, positions, updates, axis=0, reduction="add"), shape
    )


@_rule("last_write")
def _last_write(b: Builder, node: GraphNode, positions: str, *, size: Any) -> str:
    shape = node.inputs[0].shape
    order = b("Expand", b("Range", b.number(0), b.size(shape[-1]), b.number(1)), b.sizes(*shape))
    never = b("Expand", b.number(-1), b.sizes(*node.outputs[0].shape))
    return b("ScatterElements", never, b.cast(positions, int64), order, axis=-1, reduction="max")


@_rule("argsort")
def _argsort(b: Builder, node: GraphNode, x: str, *, axis: int, descending: bool) -> str:
    return b.several(
        "TopK", [x, b.sizes(node.inputs[0].shape[axis])], 2, axis=axis, largest=int(descending)
    )[1]


_LOOP_INPUTS = [Type((), int64), Type((), bool_)]


def _types(graph: Graph) -> list[Type]:
    return [type_of(symbol) for symbol in graph.outputs]


@_rule("cond")
def _cond(
    b: Builder, node: GraphNode, chosen: str, *operands: str, if_true: Graph, if_false: Graph
) -> list[str]:
    def branch(graph: Graph) -> Any:
        return b.subgraph([], lambda: translate(b, graph, operands), _types(graph))

    return b.several(
        "If", [chosen], len(node.outputs), then_branch=branch(if_true), else_branch=branch(if_false)
    )


@_rule("scan")
def _scan(
    b: Builder,
    node: GraphNode,
    *operands: str,
    body: Graph,
    carried: int,
    stacked: int,
    length: Any,
    reverse: bool,
) -> list[str]:
    def step(count: str, going: str, *carry: str) -> list[str]:
        position = b("Sub", b.size(length - 1), count) if reverse else count
        slices = [b("Gather", stack, position) for stack in operands[carried : carried + stacked]]
        return [going, *translate(b, body, [*carry, *slices, *operands[carried + stacked :]])]

    loop = b.subgraph(
        [*_LOOP_INPUTS, *_types(body)[:carried]], step, [_LOOP_INPUTS[1], *_types(body)]
    )
    always = b.constant(np.asarray(True))
    results = b.several(
        "Loop", [b.size(length), always, *operands[:carried]], len(node.outputs), body=loop
    )
    for k in range(carried, len(results)):
        # After no steps at all, the runtime does not know the shape of a slice.
        results[k] = b.reshape(results[k], node.outputs[k].shape)
        if reverse:
            results[k] = _slice(b, node, results[k], axis=0, start=length - 1, size=length, step=-1)
    return results


@_rule("while_loop")
def _while(
    b: Builder, _: GraphNode, *operands: str, body: Graph, carried: int, limit: int | None
) -> list[str]:
    def step(_count: str, _going: str, *carry: str) -> list[str]:
        carry = tuple(translate(b, body, [*carry, *operands[carried:]]))
        return [carry[0], *carry]

    loop = b.subgraph([*_LOOP_INPUTS, *_types(body)], step, [_LOOP_INPUTS[1], *_types(body)])
    bound = "" if limit is None else b.number(limit)
    return b.several("Loop", [bound, operands[0], *operands[:carried]], carried, body=loop)
