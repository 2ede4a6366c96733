"""Per-thread settings that test doubles build on."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple


class Faking(NamedTuple):
    """The options of `fw.testing.fake_pmap`."""

    jit_result: bool = False
    ignore_axis_index_groups: bool = False
    fake_parallel_axis: bool = False


# While set, replicas take turns, eagerly, and there may be any number of them.
FAKING: ContextVar[Faking | None] = ContextVar("faking_pmap", default=None)

# A function mapped while these are set passes itself and its arguments to each, on every call.
PMAP_OBSERVERS: ContextVar[tuple[Callable[..., Any], ...]] = ContextVar(
    "pmap_observers", default=()
)
