"""What can be known of each instruction before it runs, such as the depth of the value stack."""

from __future__ import annotations

import dis
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_ENDS_A_PATH = frozenset(
    """RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE JUMP_FORWARD JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT""".split()  # noqa: SIM905
)
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


class Instruction(NamedTuple):
    """One instruction, with the number of values on the stack before it and their net change."""

    opname: str
    arg: int
    argval: Any
    depth: int
    effect: int
    # How the source spells what it loads or stores, as in `self.net.scale`.
    spelling: str
    # Whether it is the load, or the store, of an update such as `calls += 1`.
    begins_count: bool
    ends_count: bool


@lru_cache(maxsize=2048)
def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """Describe the reachable instructions, under each offset at which Python may report them."""
    bytecode = dis.Bytecode(code)
    listed = list(bytecode)
    depths = _depths(listed, bytecode.exception_entries)  # type: ignore[attr-defined]
    proper = [x for x in listed if x.opname != "EXTENDED_ARG" and x.offset in depths]
    counts = _counts(proper)
    count_stores = set(counts.values())
    described = {}
    spelling = ""
    for x in proper:
        spelling = _spelling(x, spelling)
        described[x.offset] = Instruction(
            x.opname,
            x.arg or 0,
            x.argval,
            depths[x.offset],
            _effect(x, jump=False),
            spelling,
            x.offset in counts,
            x.offset in count_stores,
        )
    # An instruction with a long argument is reported at the offset of its prefix.
    for x in reversed(listed):
        if x.opname == "EXTENDED_ARG" and x.offset in depths:
            described[x.offset] = described[x.offset + 2]
    return described


def _depths(listed: Sequence[dis.Instruction], handlers: Sequence[Any]) -> dict[int, int]:
    """Find the depth of the stack before each instruction, by following every path."""
    positions = {x.offset: k for k, x in enumerate(listed)}
    pending = [(handler.target, handler.depth + handler.lasti + 1) for handler in handlers]
    pending.append((0, 0))
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        if offset in depths:
            continue
        depths[offset] = depth
        x = listed[positions[offset]]
        if x.opcode in _JUMPS and x.opname != "END_ASYNC_FOR":
            pending.append((x.argval, depth + _effect(x, jump=True)))
        if x.opname not in _ENDS_A_PATH and x is not listed[-1]:
            pending.append((listed[positions[offset] + 1].offset, depth + _effect(x, jump=False)))
    return depths


def _effect(x: dis.Instruction, jump: bool) -> int:
    if x.opname == "RETURN_GENERATOR":
        return 1  # The value that first resumes it.
    # Python 3.11 books a call's arguments to PRECALL, though they stay until CALL.
    if sys.version_info < (3, 12) and x.opname in ("PRECALL", "CALL"):
        return 0 if x.opname == "PRECALL" else -1 - x.argval
    return dis.stack_effect(x.opcode, x.arg, jump=jump)


def _spelling(x: dis.Instruction, before: str) -> str:
    if x.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
        return f"{before}.{x.argval}" if before else x.argval
    if x.opname.startswith(_VARIABLES) or x.opname in ("STORE_GLOBAL", "STORE_DEREF"):
        return x.argval[-1] if isinstance(x.argval, tuple) else x.argval
    return before if x.opname == "COPY" else ""


def _counts(listed: Sequence[dis.Instruction]) -> dict[int, int]:
    """Map the load of each counter's update to its store.

    A name that the code also loads elsewhere is no mere counter, even if this call skips that.
    """
    counts = dict(filter(None, (_count_at(listed, k) for k in range(len(listed)))))
    loads = [x for x in listed if x.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")]
    elsewhere = {(x.opname, x.argval) for x in loads if x.offset not in counts}
    for x in loads:
        if (x.opname, x.argval) in elsewhere:
            counts.pop(x.offset, None)
    return counts


def _count_at(listed: Sequence[dis.Instruction], k: int) -> tuple[int, int] | None:
    """If instruction `k` loads a value only to store it plus a constant, return both offsets."""
    if k + 3 >= len(listed):
        return None
    step, addition = listed[k + 1 : k + 3]
    is_step = step.opname in _CONSTANTS and type(step.argval) is int
    if not (is_step and addition.opname == "BINARY_OP" and addition.argrepr[0] in "+-"):
        return None
    # What follows only brings the target to hand.
    in_place = addition.argrepr.endswith("=")
    between = ("SWAP",) if in_place else ("LOAD_ATTR", *_CONSTANTS, *_VARIABLES)
    store = next(x for x in listed[k + 3 :] if not x.opname.startswith(between))
    return (listed[k].offset, store.offset) if store.opname in _STORES else None
