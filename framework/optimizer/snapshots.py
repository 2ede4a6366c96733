"""Parameter groups as plain data, which `fw.save` can store, and back."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from framework.core.conversion import to_declared_array
from framework.optimizer.checks import require_outside_trace
from framework.optimizer.clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from framework.optimizer.decay import L1Decay, L2Decay
from framework.optimizer.lr import LR_SCALE, LRScheduler
from prim.dtypes import DType

if TYPE_CHECKING:
    from framework.optimizer.base import Group, Optimizer

_OPTION_CLASSES = {
    kind.__name__: kind
    for kind in (L1Decay, L2Decay, ClipGradByValue, ClipGradByNorm, ClipGradByGlobalNorm)
}


def store_groups(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Convert the groups to plain data, with positions in place of parameters.

    Functions are left out: the optimizer that loads the snapshot has its own.
    """
    require_outside_trace("state_dict()")
    stored = []
    start = 0
    for group in groups:
        options = {
            name: _encode_option(value)
            for name, value in group.items()
            if name != "params" and not _is_function(value)
        }
        stop = start + len(group["params"])
        stored.append({"params": list(range(start, stop)), **options})
        start = stop
    return stored


def read_groups(
    optimizer: Optimizer, snapshot: Mapping[str, Any]
) -> tuple[list[Group], Callable[[], None]]:
    """Check a snapshot's groups against the optimizer, changing nothing.

    Returns the groups as the snapshot has them, and a function that puts them in force.
    """
    require_outside_trace("set_state_dict()")
    if not isinstance(snapshot, Mapping) or not {"state", "param_groups"} <= snapshot.keys():
        raise ValueError(
            "set_state_dict: expected an optimizer's state_dict(), "
            "which has 'state' and 'param_groups'."
        )
    current = optimizer.param_groups
    saved_sizes = [len(group["params"]) for group in snapshot["param_groups"]]
    sizes = [len(group["params"]) for group in current]
    if saved_sizes != sizes:
        raise ValueError(
            f"set_state_dict: the snapshot's groups have {saved_sizes} parameters, "
            f"but these have {sizes}."
        )
    groups = []
    scheduler_states = []
    for saved, group in zip(snapshot["param_groups"], current, strict=True):
        missing = [name for name in optimizer._defaults if name not in saved]
        if missing:
            raise ValueError(
                f"set_state_dict: the snapshot lacks {missing}, "
                "so it is not from this kind of optimizer."
            )
        options = {
            name: _decode_option(name, value) for name, value in saved.items() if name != "params"
        }
        if LR_SCALE in group:
            options.setdefault(LR_SCALE, 1.0)
        saved_rate = options.get("learning_rate")
        _check_learning_rate(saved_rate, group.get("learning_rate"))
        if isinstance(saved_rate, Mapping):
            options["learning_rate"] = group["learning_rate"]
            scheduler_states.append((group["learning_rate"], saved_rate["state"]))
        groups.append(group | options)
        optimizer._check(groups[-1])

    def restore() -> None:
        for group, restored in zip(current, groups, strict=True):
            group.update(restored)
        for scheduler, state in scheduler_states:
            scheduler.set_state_dict(state)

    return groups, restore


def _check_learning_rate(saved: Any, current: Any) -> None:
    """Refuse a saved learning rate, a number or a scheduler's state, that `current` cannot take."""
    if isinstance(saved, Mapping):
        if type(current).__name__ != saved["kind"]:
            raise ValueError(
                f"set_state_dict: the snapshot needs a {saved['kind']} scheduler as learning_rate."
            )
        # Tried on a copy, so that a refusal changes nothing.
        copy.deepcopy(current).set_state_dict(saved["state"])
    elif isinstance(current, LRScheduler):
        raise ValueError(
            "set_state_dict: the snapshot has a fixed learning_rate, which would replace this "
            "optimizer's scheduler. Load it into an optimizer without one, and then call "
            "set_lr_scheduler."
        )


def read_array(what: str, saved: Any, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Copy a saved tensor into an array of `dtype`, refusing any shape but `shape`."""
    array = np.array(to_declared_array(saved, dtype, what), order="C")
    if array.shape != shape:
        raise ValueError(
            f"set_state_dict: {what} has shape {list(array.shape)}, but {list(shape)} is needed."
        )
    return array


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, (LRScheduler, *_OPTION_CLASSES.values()))


def _encode_option(value: Any) -> Any:
    if isinstance(value, LRScheduler):
        return {"kind": type(value).__name__, "state": value.state_dict()}
    if type(value) in _OPTION_CLASSES.values():
        return {"kind": type(value).__name__, **dataclasses.asdict(value)}
    return value.item() if isinstance(value, np.generic) else copy.deepcopy(value)


def _decode_option(name: str, value: Any) -> Any:
    if name in ("weight_decay", "grad_clip") and isinstance(value, Mapping):
        fields = dict(value)
        return _OPTION_CLASSES[fields.pop("kind")](**fields)
    return copy.deepcopy(value)
