"""The observer slot, through which the profiler and `detect_anomaly` watch what runs.

Hot paths only test `if OBSERVERS:`, so an empty slot costs next to nothing.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")


class Activity(NamedTuple):
    """A piece of work that observers are shown. Activities nest.

    Attributes:
        kind: "kernel" for arithmetic on arrays, "composite" for a composite that runs its
            decomposition, "vjp" and "jvp" for derivative rules, and "call" for a library function,
            whose intermediate tensors its caller never sees.
        name: The name of the op or of the function.
        inputs: The values that it reads, in any nesting of lists and tuples.
        node: For "vjp", the node that is differentiated.
    """

    kind: Literal["kernel", "composite", "vjp", "jvp", "call"]
    name: str
    inputs: Any
    node: Any = None


class Observer:
    """Watches for as long as it is in `OBSERVERS`. Subclasses override what they need."""

    # The one thread that it watches, by `threading.get_ident`, or None for all.
    thread: int | None = None

    def around(self, activity: Activity, compute: Callable[[], T]) -> T:
        """Carry out an activity: call `compute` once, and return its result."""
        return compute()

    def on_results(self, values: Any) -> None:
        """Look at values that are about to be handed to a caller."""

    def on_span(self, category: str, name: str, start_ns: int, end_ns: int) -> None:
        """Take a timing that generated code or the user reports."""


OBSERVERS: list[Observer] = []


def current_observers() -> list[Observer]:
    """List the observers that watch this thread."""
    thread = threading.get_ident()
    return [observer for observer in OBSERVERS.copy() if observer.thread in (None, thread)]


def observe(activity: Activity, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` as an activity, in view of this thread's observers."""
    compute = partial(function, *args, **kwargs)
    for observer in current_observers():
        compute = partial(observer.around, activity, compute)
    return compute()


def show_results(values: Any) -> None:
    """Show this thread's observers some values that are about to be handed to a caller."""
    for observer in current_observers():
        observer.on_results(values)
