"""Checks of a stored graph: what type inference and generated code take for granted."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import prim
from framework.core.graph import Graph
from framework.core.symbol import Symbol
from prim.dims import Dim, may_equal
from prim.dtypes import bool_
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import Type, type_of
from prim.value import HasType

_CONDITION = Type((), bool_)


def check_application(op: Op, operands: Sequence[Symbol], attrs: Attrs) -> None:
    """Refuse attributes and operands that no public function would have given the op."""
    if op.name in OPS_WITH_BODIES:
        return OPS_WITH_BODIES[op.name](list(map(type_of, operands)), **attrs)
    if isinstance(op.kernel, np.ufunc):
        require(
            not attrs and len(operands) == op.kernel.nin,
            f"{op.name} has stray operands or attributes",
        )
    elif inspect.isfunction(op.kernel):
        inspect.signature(op.kernel).bind(*operands, **attrs)
    if getattr(prim, op.name, None) is not op:
        return  # What a user's op means by its attributes is not known here.
    rank = operands[0].ndim if operands else 0
    for key, value in attrs.items():
        require(_is_valid_attribute(key, value, rank), f"{op.name} cannot have {key}={value!r}")


def _is_valid_attribute(key: str, value: Any, rank: int) -> bool:
    match key:
        case "axis" | "perm":
            axes = value if type(value) is tuple else (value,)
            return all(type(axis) is int and 0 <= axis < rank for axis in axes)
        case "shape":
            return type(value) is tuple and all(map(is_size, value))
        case "size" | "length":
            return is_size(value)
        case "start":
            return type(value) in (int, Dim)
        case "step":
            return type(value) is int and value != 0
        case "exponent":
            return type(value) in (int, float, bool)
        case "dtype":
            return isinstance(value, np.dtype)
    return True


def is_size(size: Any) -> bool:
    return isinstance(size, Dim) or (type(size) is int and 0 <= size < 2**63)


def same_type(inferred: HasType, stored: HasType) -> bool:
    # Symbolic sizes may be spelled otherwise by a later release's inference.
    sizes = zip(inferred.shape, stored.shape, strict=True)
    return inferred.dtype == stored.dtype and all(
        is_size(a) and (a == b or isinstance(a, Dim) or isinstance(b, Dim)) for a, b in sizes
    )


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _require_types(symbols: Sequence[HasType], types: Sequence[HasType]) -> None:
    require(
        len(symbols) == len(types) and all(map(same_type, symbols, types)),
        "a body does not fit its operands",
    )


def _check_cond(types: list[Type], if_true: Graph, if_false: Graph) -> None:
    _require_types([_CONDITION, *if_true.inputs], types)
    _require_types([*if_false.inputs, *if_false.outputs], [*if_true.inputs, *if_true.outputs])


def _check_scan(
    types: list[Type], body: Graph, carried: int, stacked: int, length: Any, reverse: bool
) -> None:
    require(
        all(map(is_size, (carried, stacked, length))) and carried + stacked <= len(types),
        "a scan is miscounted",
    )
    stacks = types[carried : carried + stacked]
    require(
        all(may_equal(stack.shape[0], length) for stack in stacks),
        "a scan's sequences differ in length",
    )
    slices = [Type(stack.shape[1:], stack.dtype) for stack in stacks]
    _require_types(body.inputs, [*types[:carried], *slices, *types[carried + stacked :]])
    _require_types(body.outputs[:carried], types[:carried])


def _check_while(types: list[Type], body: Graph, carried: int, limit: int | None) -> None:
    require(is_size(carried) and (limit is None or is_size(limit)), "a loop is miscounted")
    _require_types(body.inputs, types)
    _require_types(body.outputs, types[:carried])
    _require_types(body.outputs[:1], [_CONDITION])


# For each op that holds graphs, a check that they fit its operands' types.
OPS_WITH_BODIES: dict[str, Callable[..., None]] = {
    "checkpoint": lambda types, body: _require_types(body.inputs, types),
    "cond": _check_cond,
    "pylayer": lambda types, forward, **_: _require_types(forward.inputs, types),
    "scan": _check_scan,
    "while_loop": _check_while,
}
