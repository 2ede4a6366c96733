"""The tensors that a Program keeps between runs, by name."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from framework.core.atomic import set_atomically
from framework.core.conversion import to_declared_array
from framework.core.placement import on_place
from framework.core.random import STATE
from framework.core.tensor import Tensor, staged_overwrite
from framework.programs.recorder import StaticRecorder
from prim.errors import ShapeError
from prim.operand import recording

# How the automatic names `param_3` and `linear_3.w_0` begin, and those of their optimizer state.
_AUTOMATIC_PREFIX = re.compile(r"^(param_\d+|\w+_\d+(?=\.[wb]_\d))")


def state_of(program: StaticRecorder, updated: Collection[Tensor]) -> dict[str, Tensor]:
    """Name the outside tensors that the Program uses and that have a name or are `updated`."""
    used = {symbol for node in program.nodes for symbol in node.inputs}
    named: dict[str, Tensor] = {}
    state = {}
    for symbol, _, tensor in program.captures:
        if tensor is None or tensor is STATE or not (tensor.name or tensor in updated):
            continue
        # Unused ones take their names too, so that a copy for testing has the same keys.
        name = unused_name(tensor.name or "state", named)
        named[name] = tensor
        if symbol in used or tensor in program.written:
            state[name] = tensor
    return state


def unused_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, with a number added if it is taken."""
    count = 0
    candidate = name
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def renumbered(values: Mapping[str, Any], state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Key values that were saved from another build of a Program by this build's names.

    Automatic names count up through a process, so they are matched in the order of their numbers.
    """
    ours = _numbered(state)
    theirs = _numbered(values)
    if [kind for kind, _ in ours] != [kind for kind, _ in theirs]:
        return dict(values)
    prefixes = {
        f"{kind}_{old}": f"{kind}_{new}" for (kind, old), (_, new) in zip(theirs, ours, strict=True)
    }
    return {
        _AUTOMATIC_PREFIX.sub(lambda found: prefixes.get(found[0], found[0]), name): value
        for name, value in values.items()
    }


def _numbered(names: Iterable[str]) -> list[tuple[str, int]]:
    """List the kind and the number of each automatic prefix, in order."""
    prefixes = {found[0] for found in map(_AUTOMATIC_PREFIX.match, names) if found}
    parts = [prefix.rpartition("_") for prefix in prefixes]
    return sorted((kind, int(number)) for kind, _, number in parts)


def assign(caller: str, state: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
    """Give each tensor the value of its name, if there is one. If any does not fit, none is set."""
    writes = []
    with recording(None):
        for name in state.keys() & values.keys():
            tensor = state[name]
            array = to_declared_array(values[name], tensor.dtype, f"{caller}: {name!r}")
            if tensor.shape != array.shape:
                raise ShapeError(
                    f"{caller}: {name!r} has shape {tensor.shape} in the Program but "
                    f"{list(array.shape)} in the state. Nothing was changed."
                )
            own = on_place(np.array(array, order="C"), tensor.place)
            writes.append(staged_overwrite(tensor, own))
    set_atomically(writes)
