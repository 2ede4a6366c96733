"""The axes of the `vmap` and `pmap` calls that enclose the running code."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from framework.core.host_state import guarded
from framework.core.program import BaseProgram, current_program
from framework.core.tensor import Tensor, wrap
from prim.dims import Size
from prim.dtypes import int64
from prim.shapes import Type
from prim.value import Value


class MappedAxis(NamedTuple):
    """`backend` says what carries the examples: "vmap", "threads", "mpi" or "in turn"."""

    name: Hashable
    size: Size
    backend: str
    own_random_streams: bool = True


class _Binding(NamedTuple):
    axis: MappedAxis
    position: Tensor
    program: BaseProgram | None


_BINDINGS: ContextVar[tuple[_Binding, ...]] = ContextVar("mapped_axes", default=())


@contextmanager
def mapping(axis: MappedAxis, position: Value) -> Iterator[None]:
    """Run a block inside `axis`. `position` is the running example's index along it."""
    token = _BINDINGS.set((*_BINDINGS.get(), _Binding(axis, wrap(position), current_program())))
    try:
        yield
    finally:
        _BINDINGS.reset(token)


def mapped_axes() -> list[MappedAxis]:
    """List the enclosing axes, outermost first. A trace that asks is guarded by the answer."""
    guarded("the enclosing vmap and pmap axes", _axes_outside_programs)
    return [binding.axis for binding in _BINDINGS.get()]


def position_along(depth: int) -> Value:
    """Return the running example's index along `mapped_axes()[depth]`."""
    binding = _BINDINGS.get()[depth]
    program = current_program()
    if program is None or binding.program is not None:
        return binding.position.value
    while program.parent is not None:
        program = program.parent
    # The trace outlives this call of the map, so each run asks the call that it is then inside.
    return wrap(program.capture(lambda: position_along(depth), Type((), int64))).value


def _axes_outside_programs() -> list[MappedAxis]:
    return [binding.axis for binding in _BINDINGS.get() if binding.program is None]
