"""Parameter groups as plain data, which `fw.save` can store, and back."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framework.core.conversion import to_declared_array
from framework.optimizer.base import SCALE, Group, Optimizer
from framework.optimizer.checks import outside_traces
from framework.optimizer.clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from framework.optimizer.decay import L1Decay, L2Decay
from framework.optimizer.lr import LRScheduler
from prim.dtypes import DType

_KINDS = {
    kind.__name__: kind
    for kind in (L1Decay, L2Decay, ClipGradByValue, ClipGradByNorm, ClipGradByGlobalNorm)
}


def store_groups(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The groups with positions in place of parameters. Functions are left out: the rebuilt optimizer has its own."""
    outside_traces("state_dict()")
    stored, first = [], 0
    for group in groups:
        options = {
            name: _store(value)
            for name, value in group.items()
            if name != "params" and not _is_code(value)
        }
        stored.append({"params": list(range(first, first + len(group["params"]))), **options})
        first += len(group["params"])
    return stored


def read_groups(
    optimizer: Optimizer, snapshot: Mapping[str, Any]
) -> tuple[list[Group], Callable[[], None]]:
    """The optimizer's groups as the snapshot has them, checked, and a function that puts them in force."""
    outside_traces("set_state_dict()")
    if not isinstance(snapshot, Mapping) or not {"state", "param_groups"} <= snapshot.keys():
        raise ValueError(
            "set_state_dict: expected an optimizer's state_dict(), which has 'state' and 'param_groups'."
        )
    stored, current = snapshot["param_groups"], optimizer.param_groups
    sizes = [[len(group["params"]) for group in groups] for groups in (stored, current)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"set_state_dict: the snapshot's groups have {sizes[0]} parameters, but these have {sizes[1]}."
        )
    groups, schedulers = [], []
    for saved, group in zip(stored, current, strict=True):
        missing = [name for name in optimizer._defaults if name not in saved]
        if missing:
            raise ValueError(
                f"set_state_dict: the snapshot lacks {missing}, so it is not from this kind of optimizer."
            )
        options = {name: _restore(name, value) for name, value in saved.items() if name != "params"}
        if SCALE in group:
            options.setdefault(SCALE, 1.0)
        rate = options["learning_rate"]
        if isinstance(rate, Mapping):
            scheduler = options["learning_rate"] = group["learning_rate"]
            if type(scheduler).__name__ != rate["kind"]:
                raise ValueError(
                    f"set_state_dict: the snapshot needs a {rate['kind']} scheduler as learning_rate."
                )
            copy.deepcopy(scheduler).set_state_dict(
                rate["state"]
            )  # A trial, so that a refusal changes nothing.
            schedulers.append((scheduler, rate["state"]))
        elif isinstance(group["learning_rate"], LRScheduler):
            raise ValueError(
                "set_state_dict: the snapshot has a fixed learning_rate, which would replace this optimizer's "
                "scheduler. Load it into an optimizer without one, and then call set_lr_scheduler."
            )
        groups.append(group | options)
        optimizer._check(groups[-1])

    def restore() -> None:
        for group, restored in zip(current, groups, strict=True):
            group.update(restored)
        for scheduler, state in schedulers:
            scheduler.set_state_dict(state)

    return groups, restore


def read_array(what: str, saved: Any, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """A copy of a saved tensor, which must have this shape."""
    array = np.array(to_declared_array(saved, dtype, what), order="C")
    if array.shape != shape:
        raise ValueError(
            f"set_state_dict: {what} has shape {list(array.shape)}, but {list(shape)} is needed."
        )
    return array


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, (LRScheduler, *_KINDS.values()))


def _store(value: Any) -> Any:
    if isinstance(value, LRScheduler):
        return {"kind": type(value).__name__, "state": value.state_dict()}
    if type(value) in _KINDS.values():
        return {"kind": type(value).__name__, **dataclasses.asdict(value)}
    return value.item() if isinstance(value, np.generic) else copy.deepcopy(value)


def _restore(name: str, value: Any) -> Any:
    if name in ("weight_decay", "grad_clip") and isinstance(value, Mapping):
        fields = dict(value)
        return _KINDS[fields.pop("kind")](**fields)
    return copy.deepcopy(value)
