"""Test doubles for `to_static` and `pmap`. They set switches for the calling thread."""

import pkgutil
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, Self

from framework.jit import to_static
from framework.jit.switches import CALL_OBSERVERS, RUN_EAGERLY
from framework.parallel import pmap
from framework.parallel.switches import FAKING, PMAP_OBSERVERS, Faking

_STARTED: ContextVar[tuple[tuple["Fake", list[Token[Any]]], ...]] = ContextVar(
    "started_fakes", default=()
)


class Fake:
    """Holds from `start()` to `stop()`, or for a `with` block. Making one changes nothing."""

    def __init__(self, settings: dict[ContextVar[Any], Any]) -> None:
        self._settings = settings

    def start(self) -> Self:
        tokens = [switch.set(value) for switch, value in self._settings.items()]
        _STARTED.set((*_STARTED.get(), (self, tokens)))
        return self

    def stop(self) -> None:
        started = list(_STARTED.get())
        place = max((k for k, (fake, _) in enumerate(started) if fake is self), default=None)
        if place is None:
            raise RuntimeError(
                "stop() was called on a fake that has not been started in this thread."
            )
        # The later one would put this one's setting back when it stops, and that would then hold
        # for ever.
        if any(
            not self._settings.keys().isdisjoint(later._settings)
            for later, _ in started[place + 1 :]
        ):
            raise RuntimeError(
                "A fake of the same kind was started after this one. Stop that one first."
            )
        for token in started.pop(place)[1]:
            token.var.reset(token)
        _STARTED.set(tuple(started))

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


def fake_jit(enable_patching: bool = True) -> Fake:
    """Make compiled functions run eagerly, however early they were wrapped.

    With `enable_patching=False` they compile, even inside another fake.
    """
    return Fake({RUN_EAGERLY: bool(enable_patching)})


def fake_pmap(
    enable_patching: bool = True,
    jit_result: bool = False,
    ignore_axis_index_groups: bool = False,
    fake_parallel_axis: bool = False,
) -> Fake:
    """Make mapped functions run eagerly on concrete values, one replica at a time.

    `jit_result` compiles the map as one batch instead. `ignore_axis_index_groups` makes collectives
    span all the replicas. With `fake_parallel_axis` there is one replica, which sees whole
    arguments.
    """
    faking = Faking(jit_result, ignore_axis_index_groups, fake_parallel_axis)
    return Fake({FAKING: faking if enable_patching else None})


def fake_pmap_and_jit(enable_pmap_patching: bool = True, enable_jit_patching: bool = True) -> Fake:
    """Combine `fake_pmap` and `fake_jit`."""
    faking = Faking() if enable_pmap_patching else None
    return Fake({FAKING: faking, RUN_EAGERLY: bool(enable_jit_patching)})


class OnCallOfTransformedFunction(Fake):
    """Watches the calls of functions that are transformed while it holds.

    Each of them calls `callback(transformed, *args, **kwargs)` first.

    `transform` is `fw.jit.to_static` or `fw.parallel.pmap`, or the dotted name of either.
    """

    def __init__(self, transform: Callable[..., Any] | str, callback: Callable[..., Any]) -> None:
        super().__init__({})
        found = _resolved(transform) if isinstance(transform, str) else transform
        if found is not to_static and found is not pmap:
            raise ValueError(
                f"OnCallOfTransformedFunction: {transform!r} is neither to_static nor pmap."
            )
        self._observers = CALL_OBSERVERS if found is to_static else PMAP_OBSERVERS
        self._callback = callback

    def start(self) -> Self:
        self._settings = {self._observers: (*self._observers.get(), self._callback)}
        return super().start()


def _resolved(name: str) -> Any:
    if name.startswith("fw."):
        name = "framework" + name.removeprefix("fw")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
