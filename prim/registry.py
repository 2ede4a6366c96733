"""The one table of ops."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from prim.op import Op

AnyOp = TypeVar("AnyOp", bound="Op")
_OPS: dict[str, Op] = {}
# What `ops` returns. Hot paths index it, to save a call.
OPS: Mapping[str, Op] = MappingProxyType(_OPS)
_engine_nodes: set[str] = set()


def register(op: AnyOp) -> AnyOp:
    """Enter `op` under its name, which stored Programs refer to it by."""
    if op.name in _OPS:
        raise ValueError(f"An op named {op.name!r} is already registered; choose another name.")
    _OPS[op.name] = op
    return op


def add_engine_node(name: str) -> None:
    """Name a kind of node that Programs hold although it is no registered op, such as a loop."""
    _engine_nodes.add(name)


def ops() -> Mapping[str, Op]:
    """Return every registered op, by name. The mapping is read-only."""
    return OPS


def find_op(name: str) -> Op:
    """Look an op up by its name."""
    try:
        return _OPS[name]
    except KeyError:
        raise KeyError(f"No op is named {name!r}; prim.ops() lists them.") from None


def is_primitive(name: str) -> bool:
    """Tell whether the op of that name is a primitive, as opposed to a composite of other ops.

    A Program's gradients, branches and loops are no composites.
    """
    return (name in _engine_nodes and name not in _OPS) or find_op(name).is_primitive
