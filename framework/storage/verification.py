"""What type inference takes for granted, and generated code relies on, but a file need not honour."""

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

    def is_axis(axis: Any) -> bool:
        return type(axis) is int and 0 <= axis < rank

    for key, value in attrs.items():
        match key:
            case "axis" | "perm":
                valid = all(map(is_axis, value)) if type(value) is tuple else is_axis(value)
            case "shape":
                valid = type(value) is tuple and all(map(is_size, value))
            case "size" | "length":
                valid = is_size(value)
            case "start":
                valid = type(value) in (int, Dim)
            case "step":
                valid = type(value) is int and value != 0
            case "exponent":
                valid = type(value) in (int, float, bool)
            case "dtype":
                valid = isinstance(value, np.dtype)
            case _:
                valid = True
        require(valid, f"{op.name} cannot have {key}={value!r}")


def is_size(size: Any) -> bool:
    return isinstance(size, Dim) or (type(size) is int and 0 <= size < 2**63)


def same_type(inferred: Type, stored: Type) -> bool:
    # Symbolic sizes may be spelled otherwise by a later release's inference.
    sizes = zip(inferred.shape, stored.shape, strict=True)
    return inferred.dtype == stored.dtype and all(
        is_size(a) and (a == b or isinstance(a, Dim) or isinstance(b, Dim)) for a, b in sizes
    )


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _match(symbols: Sequence[Any], types: Sequence[Any]) -> None:
    require(
        len(symbols) == len(types) and all(map(same_type, symbols, types)),
        "a body does not fit its operands",
    )


def _check_cond(types: list[Type], if_true: Graph, if_false: Graph) -> None:
    _match([_CONDITION, *if_true.inputs], types)
    _match([*if_false.inputs, *if_false.outputs], [*if_true.inputs, *if_true.outputs])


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
    _match(
        body.inputs,
        [
            *types[:carried],
            *(Type(x.shape[1:], x.dtype) for x in stacks),
            *types[carried + stacked :],
        ],
    )
    _match(body.outputs[:carried], types[:carried])


def _check_while(types: list[Type], body: Graph, carried: int, limit: int | None) -> None:
    require(is_size(carried) and (limit is None or is_size(limit)), "a loop is miscounted")
    _match(body.inputs, types)
    _match(body.outputs, types[:carried])
    _match(body.outputs[:1], [_CONDITION])


OPS_WITH_BODIES: dict[str, Callable[..., None]] = {
    "checkpoint": lambda types, body: _match(body.inputs, types),
    "cond": _check_cond,
    "pylayer": lambda types, forward, **_: _match(forward.inputs, types),
    "scan": _check_scan,
    "while_loop": _check_while,
}
