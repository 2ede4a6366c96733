"""Reads from bytecode where a function looks at, or assigns to, the state around it."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# A COMPUTED access begins at the result of an expression, such as a call, which tracing cannot see.
GLOBAL, VARIABLE, COMPUTED = "global", "variable", "computed"
# The key of a NAMED step is the variable that holds an attribute's name, as in `getattr(self, name)`.
ATTRIBUTE, NAMED, ITEM = "attribute", "named", "item"
_NAME_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_COMPUTING = ("CALL", "BINARY_", "STORE_")
_PREFIXES = ("EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")


class Access(NamedTuple):
    """A name and the attributes and constant subscripts that follow it, as in `self.cfg["rate"]`.

    It `updates` if it only serves an assignment to the same name, as in `calls += 1` and `calls = calls + 1`.
    """

    scope: str
    name: str
    steps: tuple[tuple[str, Any], ...]
    updates: bool


@lru_cache(maxsize=2048)
def accesses(code: CodeType) -> dict[int, Access]:
    """The access that begins at each bytecode offset."""
    instructions, offsets = [], []
    start = None
    for instruction in dis.get_instructions(code):
        # Tracing reports an instruction with a long argument at the offset of its prefix.
        start = instruction.offset if start is None else start
        if instruction.opname not in _PREFIXES:
            instructions.append(instruction)
            offsets.append(start)
        if instruction.opname != "EXTENDED_ARG":
            start = None
    stores: defaultdict[int | None, list[dis.Instruction]] = defaultdict(list)
    for instruction in instructions:
        if instruction.opname.startswith("STORE_"):
            stores[_start(instruction)[0]].append(instruction)
    found = {}
    for k, instruction in enumerate(instructions):
        name = instruction.opname
        if "LOAD_FAST" in name or name in ("LOAD_DEREF", "LOAD_GLOBAL"):
            is_asked = k > 0 and instructions[k - 1].argval in ("getattr", "hasattr")
            steps = tuple(_steps(instructions, k + 1, is_asked))
            root = (
                instruction.argval[-1]
                if isinstance(instruction.argval, tuple)
                else instruction.argval
            )
            if k > 0 and instructions[k - 1].argval == "vars":
                steps = (*steps, (ATTRIBUTE, "__dict__"))
            if is_asked and isinstance(
                instruction.argval, tuple
            ):  # Python 3.13 loads two variables at once.
                root, steps = instruction.argval[0], ((NAMED, root),)
            kind, last = steps[-1] if steps else (ATTRIBUTE, root)
            updates = _updates(instruction, last if kind == ATTRIBUTE else ITEM, stores)
            # A local variable alone is not state: whatever it holds was read from somewhere else.
            if steps or "LOAD_FAST" not in name:
                # An instruction that stores a variable and loads it again must have run before that can be read.
                offset = offsets[k + name.startswith("STORE_")]
                found[offset] = Access(
                    GLOBAL if name == "LOAD_GLOBAL" else VARIABLE, root, steps, updates
                )
        elif _reads_a_computed_object(code, instructions[k - 1], instruction):
            steps = (
                ((ATTRIBUTE, instruction.argval),)
                if name == "LOAD_CONST"
                else tuple(_steps(instructions, k, False))
            )
            found.setdefault(
                offsets[k],
                Access(COMPUTED, "...", steps, _updates(instruction, steps[-1][1], stores)),
            )
    return found


def _reads_a_computed_object(
    code: CodeType, before: dis.Instruction, this: dis.Instruction
) -> bool:
    is_computed = before.opname.startswith(_COMPUTING) or this.is_jump_target
    if this.opname == "LOAD_CONST":
        return is_computed and isinstance(this.argval, str) and "getattr" in code.co_names
    return this.opname == "LOAD_SUPER_ATTR" or (is_computed and this.opname == "LOAD_ATTR")


def _steps(
    instructions: Sequence[dis.Instruction], k: int, is_asked: bool
) -> Iterator[tuple[str, Any]]:
    while k + 1 < len(instructions):
        this, following = instructions[k], instructions[k + 1]
        if this.opname in _ATTRIBUTE_LOADS:
            yield ATTRIBUTE, this.argval
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(following):
            yield ITEM, this.argval
            k += 1
        elif is_asked and isinstance(this.argval, str) and this.opname.startswith(_NAME_LOADS):
            yield ATTRIBUTE if this.opname == "LOAD_CONST" else NAMED, this.argval
            return
        elif not (this.opname == "COPY" and following.opname == "LOAD_ATTR"):
            return
        k += 1


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == (
        "BINARY_OP",
        "[]",
    )


def _stored(instruction: dis.Instruction) -> Any:
    return ITEM if instruction.opname == "STORE_SUBSCR" else instruction.argval


def _updates(
    load: dis.Instruction, name: Any, stores: Mapping[int | None, list[dis.Instruction]]
) -> bool:
    """Whether `load` begins the target of an assignment to `name`, or feeds the only assignment on its line."""
    on_line = stores.get(_start(load)[0], [])
    later = [store for store in on_line if store.offset > load.offset and _stored(store) == name]
    return any(len(on_line) == 1 or _start(store) == _start(load) for store in later)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions
    return (None, None) if where is None else (where.lineno, where.col_offset)
