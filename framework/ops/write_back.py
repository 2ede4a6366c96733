"""Carries an in-place change of a view to the tensors that it was taken from.

`x[key]` and `x.data` always write back. The other views do under `install_as_paddle()`; otherwise
their source warns when it is next read.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeAlias

import numpy as np

import prim
from framework.core.host_state import guarded
from framework.core.levels import differentiating, innermost
from framework.core.lost_writes import note_lost_write, peek_stored, take_lost_write
from framework.core.placement import beside
from framework.core.program import current_program
from framework.core.stand_in import stands_in_for_paddle
from framework.core.strides import Strides, reshaped_strides, row_major
from framework.core.taped import PAUSED_UP_TO
from framework.core.tensor import Tensor, stored
from framework.core.views import DATA, RESHAPE, Link, link_of, recorded_links, set_link
from prim.errors import user_line
from prim.shapes import element_count
from prim.value import Value

__all__: list[str] = []

Assign: TypeAlias = Callable[[Tensor, Value], None]

_LONGEST_DEAD_CHAIN = 8
# A view of a source that is gone. The detail is its strides.
_LAYOUT = RESHAPE._replace(strides=lambda _shape, _strides, detail: detail)


class _Hop(NamedTuple):
    """The links from a view to the nearest of its sources that is alive, the latest first."""

    view: Tensor
    links: list[Link]
    source: Tensor

    @property
    def always_writes(self) -> bool:
        return all(link.kind.always_writes for link in self.links)

    @property
    def shares_history(self) -> bool:
        if any(link.kind.detaches for link in self.links):
            return False
        # Paddle lets a view change a leaf's elements, even while the tape is on.
        return self.always_writes or self.source.stop_gradient or not self.source.is_leaf

    def values(self) -> list[Value]:
        """Take the view again. Return the source's value, those on the way, and the view's."""
        values = [self.source.value]
        for link in reversed(self.links):
            values.append(link.kind.take(values[-1], link.detail))
        return values

    def put(self, new: Value) -> Value:
        """Return the source's value with `new` in the view's place."""
        operands = self._replace(links=self.links[1:]).values()
        for link, operand in zip(self.links, reversed(operands), strict=True):
            assert link.kind.put is not None
            new = link.kind.put(operand, link.detail, new)
        return new


def refresh(x: Tensor) -> Value:
    """Bring `x` up to date with the tensors that it writes back to, and return its value."""
    if link_of(x) is None:
        return x.value
    for hop in reversed(_writing(_hops(x))):
        link = link_of(hop.view)
        current = hop.values()[-1]
        if hop.shares_history:
            hop.view.rebind(current)
        else:
            _set_elements(hop.view, current)
        set_link(hop.view, link)
    return x.value


def write_back(x: Tensor, new: Value, assign: Assign) -> None:
    """Give `x` a new value by calling `assign`, and pass the change on to its sources."""
    new = beside(new, stored(x))
    if link_of(x) is None:
        assign(x, new)
        changed = [x]
    else:
        changed = _write_view(x, new, assign)
    program = current_program()
    while program is not None:
        program.edited.update(dict.fromkeys(changed, user_line()))
        program = program.parent


def _write_view(view: Tensor, new: Value, assign: Assign) -> list[Tensor]:
    """Do as `write_back` does for a view, and return the tensors that have changed."""
    hops = _hops(view)
    writing = _writing(hops)
    with_history = [(view, new)]
    elements_only: list[tuple[Tensor, Value]] = []
    value = new
    for hop in writing:
        value = hop.put(value)
        writes = with_history if hop.shares_history and not elements_only else elements_only
        writes.append((hop.source, value))
    links = {tensor: link_of(tensor) for tensor, _ in with_history + elements_only}
    # The outermost goes first: it may be a leaf that refuses, and then nothing has changed.
    for tensor, value in reversed(with_history):
        assign(tensor, value)
    for tensor, value in elements_only:
        _set_elements(tensor, value)
    for tensor, link in links.items():
        set_link(tensor, link if hops else _shortened(link))
    for hop in hops[len(writing) :]:
        # A gradient that was cleared takes its change itself, so its source may have it already.
        if innermost(peek_stored(hop.source)) is not innermost(new):
            note_lost_write(hop.source, user_line())
    return list(links)


def overwrite(x: Tensor, value: Value) -> None:
    """Do what `x.overwrite(value)` does, and pass the change on to the sources of `x`."""
    take_lost_write(x)
    refresh(x)
    write_back(x, value, Tensor.overwrite)


def become_view(x: Tensor, view: Tensor, assign: Assign) -> None:
    """Give `x` the value of a view of the whole of it. No source of `x` changes or is let go."""
    link = link_of(x)
    step = link_of(view)
    assign(x, view.value)
    if link is not None and step is not None:
        set_link(x, step._replace(source=lambda: None, parent=link))


def acts_as_alias(x: Tensor) -> bool:
    """Tell whether `x` is a view that promises what sharing memory gives.

    Those are `data` with its parts, and all views under `install_as_paddle()`.
    """
    if link_of(x) is None:
        return False
    hops = _writing(_hops(x))
    if stands_in_for_paddle():
        return bool(hops)
    return any(link.kind is DATA for hop in hops for link in hop.links)


def sources_of(x: Tensor) -> list[Tensor]:
    """List the tensors whose elements `x` would share in Paddle."""
    return [hop.source for hop in _hops(x)]


def strides_of(x: Tensor) -> Strides:
    """Return the strides, in elements, that `x` would have in Paddle."""
    links = list(recorded_links(link_of(x)))
    return _layout(links)[1] if links else row_major(x.value.shape)


def is_contiguous(x: Tensor) -> bool:
    """Tell whether Paddle would hold the elements of `x` side by side, in row-major order."""
    if link_of(x) is None:
        return True
    shape = x.value.shape
    return reshaped_strides(shape, strides_of(x), (element_count(shape),)) == (1,)


def fills_its_memory(x: Tensor) -> bool:
    """Tell whether, in Paddle, the memory behind `x` would hold just its elements, in order."""
    links = list(recorded_links(link_of(x)))
    shared = links[: _layout(links)[0]] if links else []
    count = element_count(x.value.shape)
    return is_contiguous(x) and all(element_count(link.source_shape) == count for link in shared)


def _shortened(link: Link | None) -> Link | None:
    """Keep only the layout of a long chain of links that a write has found to lead nowhere.

    Otherwise a loop that transposes a tensor and changes it would walk an ever longer one.
    """
    links = list(recorded_links(link))
    if len(links) <= _LONGEST_DEAD_CHAIN:
        return link
    shared, strides = _layout(links)
    memory = max((link.source_shape for link in links[: max(shared, 1)]), key=element_count)
    return Link(lambda: None, memory, _LAYOUT, strides, None)


def _set_elements(x: Tensor, new: Value) -> None:
    """Give `x` other elements, and leave it the history that it has."""
    old = x.value
    if x.is_leaf and not (x.stop_gradient and differentiating(old)):
        Tensor.overwrite(x, new)
        return
    unpaused = PAUSED_UP_TO.set(0)
    try:
        # A zero with the derivatives of `old`. Subtracting it keeps the sign of a zero element.
        finite = prim.where(abs(old) < np.inf, old, 0.0)
        x.rebind(prim.stop_gradient(new) - (prim.stop_gradient(finite) - finite))
    finally:
        PAUSED_UP_TO.reset(unpaused)


def _writing(hops: list[_Hop]) -> list[_Hop]:
    """Keep the hops that a write passes."""
    always = list(takewhile(lambda hop: hop.always_writes, hops))
    if len(always) < len(hops) and guarded("install_as_paddle", stands_in_for_paddle):
        return hops
    return always


def _hops(view: Tensor) -> list[_Hop]:
    """List the hops from `view` to each tensor whose elements it would share in Paddle."""
    path = list(_path(view))
    if any(link.kind is RESHAPE for link, _ in path[:-1]):
        del path[_layout([link for link, _ in path])[0] :]
    hops = []
    links = []
    for link, source in path:
        links.append(link)
        if source is not None:
            hops.append(_Hop(view, links, source))
            view = source
            links = []
    return hops


def _path(view: Tensor) -> Iterator[tuple[Link, Tensor | None]]:
    """Yield each link that led to `view`, the latest first, with its source if that is alive."""
    link = link_of(view)
    while link is not None and link.kind.put is not None:
        source = link.source()
        if source is view:  # A gradient that is still the current one.
            return
        if source is None:
            yield link, None
            link = link.parent
            continue
        shape = source._peek().shape
        if shape != link.source_shape:
            if element_count(shape) != element_count(link.source_shape):
                return
            # The source has been reshaped in place.
            yield link, None
            link = Link(weakref.ref(source), shape, RESHAPE, link.source_shape, None)
        yield link, source
        view = source
        link = link_of(source)


def _layout(links: Sequence[Link]) -> tuple[int, Strides]:
    """Count the latest links that would share memory in Paddle, and give the view's strides.

    A reshape copies where no strides describe its result, as in `x.T.reshape([-1])`.
    """
    shared = len(links)
    strides = row_major(links[-1].source_shape)
    for position, link in reversed(list(enumerate(links))):
        found = link.kind.strides(link.source_shape, strides, link.detail)
        if found is None:
            shared = position
            found = row_major(link.detail)
        strides = found
    return shared, strides
