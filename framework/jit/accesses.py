"""Reads from bytecode where a function looks at, or assigns to, the state around it."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

# Where an access begins.
GLOBAL = "global"
VARIABLE = "variable"
COMPUTED = "computed"  # At the result of an expression, such as a call, which tracing cannot see.

# The kinds of step that follow.
ATTRIBUTE = "attribute"
ITEM = "item"
NAMED = "named"  # The key is a variable that holds the name, as in `getattr(self, name)`.

_NAME_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_COMPUTING = ("CALL", "BINARY_", "STORE_")
_PREFIXES = ("EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")

_StoresByLine: TypeAlias = Mapping[int | None, list[dis.Instruction]]


class StateAccess(NamedTuple):
    """A name and the attributes and constant subscripts that follow it, as in `self.cfg["rate"]`.

    It `updates` if it only serves an assignment to the same name, as in `calls += 1` and
    `calls = calls + 1`.
    """

    scope: str
    name: str
    steps: tuple[tuple[str, Any], ...]
    updates: bool


@lru_cache(maxsize=2048)
def accesses(code: CodeType) -> dict[int, StateAccess]:
    """Find the access that begins at each bytecode offset."""
    instructions, offsets = _instructions(code)
    stores = defaultdict(list)
    for instruction in instructions:
        if instruction.opname.startswith("STORE_"):
            stores[_position(instruction)[0]].append(instruction)
    found = {}
    for k, instruction in enumerate(instructions):
        opname = instruction.opname
        if "LOAD_FAST" in opname or opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
            access = _variable_access(instructions, k, stores)
            # A local variable alone is not state: whatever it holds was read from somewhere else.
            if access.steps or "LOAD_FAST" not in opname:
                # An instruction that stores a variable and loads it again must run before the read.
                found[offsets[k + opname.startswith("STORE_")]] = access
        elif _reads_a_computed_object(code, instructions[k - 1], instruction):
            found.setdefault(offsets[k], _computed_access(instructions, k, stores))
    return found


def _instructions(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    """List the instructions that matter, and the offset at which tracing reports each."""
    instructions = []
    offsets = []
    start = None
    for instruction in dis.get_instructions(code):
        # An instruction with a long argument is reported at the offset of its prefix.
        if start is None:
            start = instruction.offset
        if instruction.opname not in _PREFIXES:
            instructions.append(instruction)
            offsets.append(start)
        if instruction.opname != "EXTENDED_ARG":
            start = None
    return instructions, offsets


def _variable_access(
    instructions: Sequence[dis.Instruction], k: int, stores: _StoresByLine
) -> StateAccess:
    load = instructions[k]
    callee = instructions[k - 1].argval if k else None
    in_getattr = callee in ("getattr", "hasattr")
    steps = tuple(_steps(instructions, k + 1, in_getattr))
    if callee == "vars":
        steps = (*steps, (ATTRIBUTE, "__dict__"))
    root = load.argval
    if isinstance(root, tuple):  # Python 3.13 loads two variables at once.
        first, second = root
        root = first if in_getattr else second
        if in_getattr:
            steps = ((NAMED, second),)
    kind, last = steps[-1] if steps else (ATTRIBUTE, root)
    updates = _updates(load, last if kind == ATTRIBUTE else ITEM, stores)
    return StateAccess(GLOBAL if load.opname == "LOAD_GLOBAL" else VARIABLE, root, steps, updates)


def _computed_access(
    instructions: Sequence[dis.Instruction], k: int, stores: _StoresByLine
) -> StateAccess:
    load = instructions[k]
    steps: tuple[tuple[str, Any], ...] = ((ATTRIBUTE, load.argval),)
    if load.opname != "LOAD_CONST":
        steps = tuple(_steps(instructions, k, in_getattr=False))
    return StateAccess(COMPUTED, "...", steps, _updates(load, steps[-1][1], stores))


def _reads_a_computed_object(
    code: CodeType, before: dis.Instruction, this: dis.Instruction
) -> bool:
    is_computed = before.opname.startswith(_COMPUTING) or this.is_jump_target
    if this.opname == "LOAD_CONST":
        return is_computed and isinstance(this.argval, str) and "getattr" in code.co_names
    return this.opname == "LOAD_SUPER_ATTR" or (is_computed and this.opname == "LOAD_ATTR")


def _steps(
    instructions: Sequence[dis.Instruction], k: int, in_getattr: bool
) -> Iterator[tuple[str, Any]]:
    """Yield the attributes and constant subscripts that are loaded from instruction `k` on."""
    while k + 1 < len(instructions):
        this = instructions[k]
        following = instructions[k + 1]
        if this.opname in _ATTRIBUTE_LOADS:
            yield ATTRIBUTE, this.argval
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(following):
            yield ITEM, this.argval
            k += 1
        elif in_getattr and isinstance(this.argval, str) and this.opname.startswith(_NAME_LOADS):
            yield ATTRIBUTE if this.opname == "LOAD_CONST" else NAMED, this.argval
            return
        elif not (this.opname == "COPY" and following.opname == "LOAD_ATTR"):
            return
        k += 1


def _is_subscript(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr == "[]"
    return instruction.opname == "BINARY_SUBSCR"


def _updates(load: dis.Instruction, name: Any, stores: _StoresByLine) -> bool:
    """Say whether `load` begins the target of an assignment to `name`, or feeds it.

    It counts as feeding only an assignment that is alone on its line.
    """
    on_line = stores.get(_position(load)[0], [])
    later = [store for store in on_line if store.offset > load.offset and _target(store) == name]
    return any(len(on_line) == 1 or _position(store) == _position(load) for store in later)


def _target(store: dis.Instruction) -> Any:
    return ITEM if store.opname == "STORE_SUBSCR" else store.argval


def _position(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions
    return (None, None) if where is None else (where.lineno, where.col_offset)
