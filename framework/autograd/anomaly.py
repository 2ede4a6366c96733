"""`detect_anomaly`: an observer that finds the op that first made a NaN."""

import bisect
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from framework.calculus.forward import Dual
from framework.core import tree
from framework.core.device_array import DeviceArray
from framework.core.levels import innermost, layers
from framework.core.node import SERIALS, Node
from framework.core.placement import on_host
from framework.core.symbol import GraphNode
from framework.core.tensor import LazyTensor, Tensor, stored
from framework.jit.switches import RUN_EAGERLY
from prim.dtypes import is_inexact
from prim.errors import source_line
from prim.observed_arrays import plain
from prim.observers import OBSERVERS, Activity, Observer

T = TypeVar("T")
_Array: TypeAlias = np.ndarray | np.generic | DeviceArray


class AnomalyError(FloatingPointError, RuntimeError):
    """An op made a NaN from operands that held none."""


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `AnomalyError` at the first op or gradient that makes a NaN, naming it and its line.

    This holds for the calling thread. Inside the block its compiled functions run eagerly, and
    everything is slower.
    """
    detector = _Detector()
    token = RUN_EAGERLY.set(True)
    OBSERVERS.append(detector)
    try:
        yield
    finally:
        OBSERVERS.remove(detector)
        RUN_EAGERLY.reset(token)


class _Origin(NamedTuple):
    """What made a NaN, and the user's line that led to it."""

    maker: str
    line: str

    def error(self) -> AnomalyError:
        return AnomalyError(f"{self.maker} made a NaN, at {self.line}.")


class _Detector(Observer):
    """Follows each new NaN from the op that made it.

    Library code makes NaNs that it then masks, so one counts only once it reaches a result or a
    gradient.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._enclosing: list[Activity] = []
        # By the id of an array with a NaN: a way to get that array back, and the origin.
        self._origins: dict[int, tuple[Callable[[], _Array | None], _Origin]] = {}
        # The tape nodes after `_serials[k]`, up to the next entry, were made at `_lines[k]`.
        self._serials: list[int] = []
        self._lines: list[str] = []

    def around(self, activity: Activity, compute: Callable[[], T]) -> T:
        self._enclosing.append(activity)
        try:
            result = compute()
        finally:
            self._enclosing.pop()
        if activity.kind == "call":
            self.on_results(result)
        elif activity.kind == "vjp":
            self._check_gradient(activity, result)
        else:
            line = source_line()
            self._note_line(line)
            made_nan = self._follow(activity, result, line)
            if made_nan and not self._enclosing and _is_bare_call():
                self.on_results(result)
        return result

    def on_results(self, values: Any) -> None:
        if not self._origins or any(outer.kind == "call" for outer in self._enclosing):
            return
        for array in _arrays(values):
            if (origin := self._origin_of(array)) is not None:
                raise origin.error()

    def _note_line(self, line: str) -> None:
        """Note where the tape's next node comes from: an op is recorded just after it has run."""
        if line not in self._lines[-1:]:
            self._serials.append(next(SERIALS))
            self._lines.append(line)

    def _follow(self, activity: Activity, result: Any, line: str) -> bool:
        """Give each result with a NaN its origin. Tell whether there was one to give."""
        spoiled = _with_nan(result)
        origin = self._find_origin(activity, spoiled[0], line) if spoiled else None
        if origin is None:
            return False
        for array in spoiled:
            self._origins[id(array)] = _reference(array), origin
        return True

    def _find_origin(self, activity: Activity, spoiled: _Array, line: str) -> _Origin | None:
        """Find what made the NaN in a result. It is None for one that came in with the data."""
        if not _arrays(activity.inputs):  # A constant.
            return None
        inner = self._origin_of(spoiled)
        if spoiled_inputs := _with_nan(activity.inputs):
            return next(filter(None, map(self._origin_of, spoiled_inputs)), inner)
        # Name the op that the user wrote, unless a part of it has a line of its own.
        if inner is not None and (activity.kind == "kernel" or inner.line != line):
            return inner
        if activity.kind == "jvp":
            return _Origin(f"The forward derivative of {activity.name}", line)
        return _Origin(activity.name, line)

    def _origin_of(self, array: _Array) -> _Origin | None:
        if id(array) not in self._origins:
            return None
        reference, origin = self._origins[id(array)]
        return origin if reference() is array else None

    def _check_gradient(self, activity: Activity, cotangents: Any) -> None:
        if not _with_nan(cotangents) or _with_nan(activity.inputs):
            return
        # A part of a composite's decomposition: the composite itself is checked next.
        if any(outer.kind == "vjp" and not outer.node.op.is_primitive for outer in self._enclosing):
            return
        line = self._line_of(activity.node)
        where = f"at {line}" if line else "before detect_anomaly began"
        raise AnomalyError(f"The gradient of {activity.name} made a NaN. That op ran {where}.")

    def _line_of(self, node: Node) -> str | None:
        if isinstance(node, GraphNode):
            return node.line or source_line()
        position = bisect.bisect_right(self._serials, node.serial)
        return self._lines[position - 1] if position else None


def _is_bare_call() -> bool:
    """Tell whether the user applied the running op to arrays, so that no tensor will hold it."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package != "prim" and module != __name__:
            return package != "framework"
        frame = frame.f_back
    return False


def _reference(array: _Array) -> Callable[[], _Array | None]:
    # NumPy's scalars cannot be weakly referred to, and are small enough to keep.
    return (lambda: array) if isinstance(array, np.generic) else weakref.ref(array)


def _values(nest: Any) -> list[Any]:
    """List the leaves of a nest, with its value in place of each tensor that has one already."""
    leaves = [leaf for leaf in tree.flatten(nest)[0] if not isinstance(leaf, LazyTensor)]
    return [stored(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _arrays(nest: Any) -> list[_Array]:
    """List the arrays that the values in a nest stand for, without their tangents."""
    inners = [plain(innermost(value)) for value in _values(nest)]
    return [inner for inner in inners if isinstance(inner, _Array)]


def _with_nan(nest: Any) -> list[_Array]:
    """List the arrays in a nest that hold a NaN, the tangents that its values carry included."""
    found = [x for x in _arrays(nest) if is_inexact(x.dtype) and np.isnan(on_host(x)).any()]
    for value in _values(nest):
        for layer in layers(value):
            if isinstance(layer, Dual):
                found += _with_nan(layer.tangent)
    return found
