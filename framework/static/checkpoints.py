"""Stores a Program's parameters and optimizer state, so that training can go on later."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framework import storage
from framework.core.tensor import Tensor
from framework.programs.program import Program
from framework.programs.state import assign, renumbered
from framework.storage.files import File, with_suffix

_SUFFIX = ".pdparams"


def save(program: Program, model_path: File, protocol: int = 4) -> None:
    """Store `program.state_dict()` in one file, `model_path` + ".pdparams".

    `protocol` is the version of pickle in Paddle. It has no effect, since this file is no pickle.
    """
    storage.save(_checked("static.save", program).state_dict(), with_suffix(model_path, _SUFFIX))


def load(
    program: Program,
    model_path: File,
    executor: Any = None,
    var_list: Sequence[Tensor] | None = None,
) -> None:
    """Give the Program's parameters and optimizer state, or `var_list` alone, their stored values.

    The file must hold them all, or nothing changes. No startup Program and no `executor` is needed.
    """
    state = _checked("static.load", program).state_dict()
    values = renumbered(load_program_state(model_path), state)
    if var_list is not None:
        names = {tensor: name for name, tensor in state.items()}
        if not all(tensor in names for tensor in var_list):
            raise ValueError("static.load: var_list holds a tensor that is not the Program's.")
        state = {names[tensor]: tensor for tensor in var_list}
    _require("static.load", list(state), values)
    assign("static.load", state, values)


def load_program_state(
    model_path: File, var_list: Sequence[Tensor] | None = None
) -> dict[str, np.ndarray]:
    """Read what `save` stored, or the part with the names of `var_list`, as arrays by name."""
    values = storage.load(with_suffix(model_path, _SUFFIX), return_numpy=True)
    if not isinstance(values, dict) or not all(
        type(name) is str and type(value) is np.ndarray for name, value in values.items()
    ):
        raise storage.ForeignFileError(
            f"{model_path} does not hold tensors by name, as static.save writes; use fw.load."
        )
    if var_list is None:
        return values
    names = [str(tensor.name) for tensor in var_list]
    _require("load_program_state", names, values)
    return {name: values[name] for name in names}


def set_program_state(program: Program, state_dict: Mapping[str, Any]) -> None:
    """Set those of the Program's tensors that `state_dict` names, as `set_state_dict` does."""
    _checked("set_program_state", program).set_state_dict(state_dict)


def _checked(caller: str, program: Any) -> Program:
    if not isinstance(program, Program):
        raise TypeError(f"{caller}: expected a fw.static.Program, got a {type(program).__name__}.")
    return program


def _require(caller: str, names: Sequence[str], values: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in values]:
        raise ValueError(
            f"{caller}: the file lacks {missing}; it holds {list(values)}. "
            "To load a part, list those tensors in var_list."
        )
