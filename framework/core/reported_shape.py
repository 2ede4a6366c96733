"""`Tensor.shape`, in Paddle's form."""

import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from prim.dims import Dim, as_size
from prim.operand import RECORDER
from prim.shapes import Shape


def reported(size: Any) -> Any:
    """Return a size as users see it."""
    return UnknownSize(size.terms) if isinstance(size, Dim) else size


def _symbolic(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(size: Dim, other: Any) -> Any:
        if isinstance(other, Integral | Dim):
            return reported(method(as_size(size), as_size(other)))
        return _concrete_only(size, other)

    return apply


def _concrete_only(size: Dim, other: Any) -> Any:
    return size._unknown() if isinstance(other, Real | Dim) else NotImplemented


def _user_compares() -> bool:
    """Tell whether user code makes the comparison. Ours copes with a cautious "not equal"."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("framework", "prim")


class UnknownSize(Dim):
    """Reads as -1, but stays symbolic in arithmetic and when it is passed back to an op."""

    __slots__ = ()

    __add__ = __radd__ = _symbolic(Dim.__add__)
    __mul__ = __rmul__ = _symbolic(Dim.__mul__)
    __sub__ = _symbolic(Dim.__sub__)
    __rsub__ = _symbolic(Dim.__rsub__)
    __floordiv__ = _symbolic(Dim.__floordiv__)
    __rfloordiv__ = _symbolic(Dim.__rfloordiv__)
    __mod__ = _symbolic(Dim.__mod__)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _concrete_only

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Integral) and int(other) == -1:
            return True
        same = super().__eq__(other)
        # `False` would fix a branch such as `if x.shape[0] == 1` for every feed.
        if not same and isinstance(other, Integral | UnknownSize) and _user_compares():
            self._unknown()
        return same

    def __hash__(self) -> int:
        self._refuse_in_trace()
        return super().__hash__()

    def __repr__(self) -> str:
        self._refuse_in_trace()
        return "-1"

    def _refuse_in_trace(self) -> None:
        """Keep a trace from taking a key or a text for that of the size which eager code sees."""
        if getattr(RECORDER.get(), "replays_call", False) and _user_compares():
            self._unknown()


class ReportedShape(list[Any]):
    """A list that also equals the tuple of the same sizes."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | tuple) or len(other) != len(self):
            return False
        return super().__eq__(list(other))

    def __ne__(self, other: object) -> bool:
        return not self == other


def reported_shape(shape: Shape) -> ReportedShape:
    """Return a shape as users see it."""
    for size in shape:
        if type(size) is not int:
            return ReportedShape(map(reported, shape))
    return ReportedShape(shape)
