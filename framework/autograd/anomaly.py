"""`detect_anomaly`: finds the op that first made a NaN.

It watches from Python's profiling hook, which is per thread, so that code outside the block pays nothing.
"""

import bisect
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from framework.calculus.forward import Dual
from framework.calculus.reverse import backpropagate
from framework.core import tree
from framework.core.levels import innermost, layers
from framework.core.node import Node
from framework.core.replay import Replay
from framework.core.tensor import Tensor
from framework.jit.switches import RUN_EAGERLY
from prim.errors import user_line
from prim.families import Composite
from prim.op import Op


class AnomalyError(FloatingPointError, RuntimeError):
    """An op made a NaN from operands that held none."""


class _Detector:
    """Library code makes NaNs that it then masks, so one counts only once it reaches a result or a gradient."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[weakref.ref[np.ndarray] | np.generic, str]] = {}
        # A node's serial number is when it was made, so these tell the line that any later node came from.
        self._serials: list[int] = []
        self._lines: list[str] = []

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if event != "return":
            return
        if frame.f_code in (Op.run.__code__, Composite.run.__code__):
            self._trace_origin(frame, _arrays(frame.f_locals["arrays"]), _arrays(result))
        elif frame.f_code is Dual.apply.__code__:
            # On bare arrays, a rule's arithmetic is NumPy's own, and passes no op.
            self._trace_origin(
                frame, _with_tangents(frame.f_locals["operands"]), _with_tangents(result)
            )
        elif frame.f_code is Node.__init__.__code__:
            if (line := user_line()) not in self._lines[-1:]:
                self._serials.append(frame.f_locals["self"].serial)
                self._lines.append(line)
        elif (
            frame.f_code.co_name in ("vjp", "pull_back")
            and frame.f_back
            and frame.f_back.f_code is backpropagate.__code__
        ):
            self._check_rule(frame, frame.f_back.f_locals["node"], result)
        elif self._origins and _returns_to_user(frame):
            for array in _arrays(result):
                if (origin := self._origin(array)) is not None:
                    raise AnomalyError(origin)

    def _trace_origin(self, frame: FrameType, given: list[Any], results: list[Any]) -> None:
        spoiled = [array for array in results if _has_nan(array)]
        operands = [array for array in given if _has_nan(array)] if spoiled else []
        origin = next(filter(None, map(self._origin, operands)), None)
        if spoiled and not operands and given:
            origin = self._origin(spoiled[0]) or _describe(frame)
        for array in spoiled if origin else ():
            self._origins[id(array)] = (
                weakref.ref(array) if isinstance(array, np.ndarray) else array,
                origin,
            )  # type: ignore[assignment]

    def _origin(self, array: Any) -> str | None:
        kept, origin = self._origins.get(id(array), (None, None))
        return origin if (kept() if isinstance(kept, weakref.ref) else kept) is array else None

    def _check_rule(self, rule: FrameType, node: Any, result: Any) -> None:
        arguments = rule.f_locals
        given = [arguments.get("cotangent"), arguments.get("cotangents"), arguments["operands"]]
        wanted = [x for x, flag in zip(result or (), arguments["wanted"], strict=False) if flag]
        if any(map(_has_nan, _arrays(wanted))) and not any(map(_has_nan, _arrays(given))):
            k = bisect.bisect_right(self._serials, node.serial)
            where = f"at {self._lines[k - 1]}" if k else "before detect_anomaly began"
            raise AnomalyError(f"The gradient of {node.op.name} made a NaN. That op ran {where}.")


def _describe(kernel: FrameType) -> str:
    replayed = (
        frame.f_locals["node"].line
        for frame in _callers(kernel)
        if frame.f_code is Replay.step.__code__
    )
    step = kernel.f_locals["self"]
    what = (
        step.name
        if isinstance(step, Op)
        else f"The forward derivative of {kernel.f_locals['op'].name}"
    )
    return f"{what} made a NaN, at {next(replayed, None) or user_line()}."


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `AnomalyError` at the first op or gradient that makes a NaN, naming it and the line that called it.

    Inside the block, this thread's compiled functions run eagerly, and everything is slower.
    """
    profiler, eager = sys.getprofile(), RUN_EAGERLY.set(True)
    sys.setprofile(_Detector())
    try:
        yield
    finally:
        sys.setprofile(profiler)
        RUN_EAGERLY.reset(eager)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in (
        "framework",
        "prim",
        "contextlib",
    )


def _returns_to_user(frame: FrameType) -> bool:
    return _is_ours(frame) and frame.f_back is not None and not _is_ours(frame.f_back)


def _arrays(nest: Any) -> list[Any]:
    leaves = (x._held if isinstance(x, Tensor) else x for x in tree.flatten(nest)[0])
    return [x for x in map(innermost, leaves) if isinstance(x, np.ndarray | np.generic)]


def _with_tangents(nest: Any) -> list[Any]:
    tangents = [
        layer.tangent for x in tree.flatten(nest)[0] for layer in layers(x) if type(layer) is Dual
    ]
    return _arrays(nest) + (_with_tangents(tangents) if tangents else [])


def _has_nan(array: Any) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())
