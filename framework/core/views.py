"""Links from a view, such as `x[0]` or `x.T`, to the tensor that it was taken from.

No buffer is ever written, so a view is an ordinary tensor with a `Link`. `ops.write_back` follows
the links when a view is changed in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.core.lost_writes import peek_stored
from framework.core.strides import Strides, reshaped_strides
from framework.core.tensor import Tensor
from prim.shapes import Shape
from prim.value import Value

_new_tuple = tuple.__new__  # Skips NamedTuple's Python-level constructor, on a hot path.


class ViewKind(NamedTuple):
    """One way of taking a view. Each function also gets the link's `detail`."""

    # The view's value, from the source's.
    take: Callable[[Value, Any], Value]
    # The source's value with the view's new one put in. None if the result is a copy after all.
    put: Callable[[Value, Any, Value], Value] | None
    # The view's strides in Paddle, from the source's shape and strides. None if Paddle would copy.
    strides: Callable[[Shape, Strides, Any], Strides | None]
    # Whether the two share their elements only, and each keeps its own history.
    detaches: bool = False
    # Whether it writes back without `install_as_paddle()` too.
    always_writes: bool = False


class Link(NamedTuple):
    """How a view was taken. It keeps neither the source nor the source's tape alive."""

    # Returns the source, or None once that is gone.
    source: Callable[[], Tensor | None]
    source_shape: Shape
    kind: ViewKind
    detail: Any
    # The source's own link at the time, which leads on past a source that is gone.
    parent: Link | None


RESHAPE = ViewKind(
    take=lambda x, shape: prim.reshape(x, shape=shape),
    put=lambda x, _, new: prim.reshape(new, shape=x.shape),
    strides=reshaped_strides,
)
TRANSPOSE = ViewKind(
    take=lambda x, perm: prim.transpose(x, perm=perm),
    put=lambda _, perm, new: prim.transpose(new, perm=tuple(np.argsort(perm).tolist())),
    strides=lambda _, strides, perm: tuple(strides[axis] for axis in perm),
)
DETACH = ViewKind(
    take=lambda x, _: prim.stop_gradient(x),
    put=lambda x, _, new: prim.stop_gradient(new),
    strides=lambda shape, strides, _: strides,
    detaches=True,
)
DATA = DETACH._replace(always_writes=True)


def as_view(view: Tensor, source: Any, source_shape: Shape, kind: ViewKind, detail: Any) -> Tensor:
    """Link a new tensor to the argument that it was taken from, if that is a tensor. Return it."""
    if not isinstance(source, Tensor):
        return view
    parent = getattr(source, "_origin", None) and link_of(source)
    if parent is not None and kind.detaches and _repeats_detach(parent):
        parent = parent.parent  # So that `x = x.detach()` in a loop builds no chain.
    link = _new_tuple(Link, (weakref.ref(source), source_shape, kind, detail, parent))
    # Parts of one temporary catch up with each other's changes, so they must keep it.
    is_part = kind.always_writes and not kind.detaches
    view._origin = link, view._held, source if is_part else None
    return view


def _repeats_detach(link: Link) -> bool:
    """Tell whether a link only detaches a detached tensor, which is gone."""
    is_repeat = link.parent is not None and link.parent.kind is link.kind
    return is_repeat and link.kind.detaches and link.source() is None


def link_of(view: Tensor) -> Link | None:
    """Return the link of a view. One that was given a value of its own stands alone."""
    origin = getattr(view, "_origin", None)
    if origin is None:
        return None
    link, taken, _ = origin
    return link if taken is None or taken is peek_stored(view) else None


def set_link(view: Tensor, link: Link | None) -> None:
    """Say that the value which `view` holds now belongs to this link, or to none."""
    if link is None:
        view._origin = None
        return
    kept = getattr(view, "_origin", None)
    # A Program gives an outside tensor its values later, on each run, so any value has to count.
    taken = view._held if view.value is view._held else None
    view._origin = link, taken, kept and kept[2]


def recorded_links(link: Link | None) -> Iterator[Link]:
    """Yield a link and its parents as they were when the view was taken, up to a copy."""
    while link is not None and link.kind.put is not None:
        yield link
        link = link.parent
