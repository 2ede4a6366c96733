"""Why a call of a `to_static` function does not simply run its compiled graph."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from framework.compiler.decisions import Decision, Reason
from framework.jit.provenance import is_library, running_line
from prim.errors import NotConcreteError


class CallMode(Reason):
    """How a call runs. In an explanation, the `TraceObstacle` that causes it comes next."""

    EAGER = "{function} runs eagerly, for this reason:"
    DEFERRED = "{function} runs deferred, for this reason:"
    TRACED_PER_SIZE = "{function} is traced for each size that input_spec leaves open, since:"
    INLINED = "{function} is inlined in the trace or the Program around the call"
    TRANSFORMED = (
        "{function} is one op for the transform around the call, which compiles a graph derived "
        "from this one:"
    )


class TraceObstacle(Reason):
    """What keeps a call from being traced, or from using its trace."""

    SWITCHED_OFF = "Compiling is switched off in this thread"
    CANNOT_WATCH = (
        "Python does not report what the function reads, so a trace could go stale unseen"
    )
    NOT_CONCRETE = "{message}"
    CAUGHT_ERROR = "{message}, and the function caught that error"
    FAILS_ON_OPEN_SIZE = "With a size left open, the function raised {error}: {message}"
    KEEPS_TENSOR = "`{name}` carries a tensor between calls; change it with set_value instead"
    STORES_OBJECT = "The function leaves a tensor or another new object in `{name}`"
    CHANGES_STATE = "The function changes `{name}`, which it also reads"
    FILLS_CACHE = "The function fills `{name}`; it is traced once it finds its entries there"
    UNKNOWN_CALL = "The function calls `{name}`, which is not known to be pure"
    UNKNOWN_OBJECT = "The function uses `{name}`, a {kind} whose state cannot be guarded"
    DRAWS = "The function drew from {source}; fw.rand and fw.randn can be traced"
    UNKNOWN_WRITE = "The function sets `{name}`, which a trace cannot repeat"
    UNKNOWN_STEP = "Python takes a step that cannot be accounted for: {name}"
    READS_ARGUMENT = "The function depends on the `{name}` of a tensor that it is given"
    TOO_LARGE = "`{name}` is too large to compare on every call; hold it in a tensor"
    RETURNS_NEW_OBJECT = "The function returns a new {kind}, which the calls must not share"
    STORM = "It would be traced again and again: {cause}"
    CHANGES_ARGUMENT = "The function changes a list or a dict that it is given; return a new one"
    RETURNS_OPEN_SIZE = "The function returns a size that input_spec leaves open"
    RETURNS_OBJECT = "The function returns tensors in a {kind}, not a list, tuple or dict"
    OUTLIVING_HOOK = "A hook inside a compiled function cannot serve a gradient taken outside it"
    DRAWS_IN_TRANSFORM = "The function draws random numbers under a transform"
    WRITES_IN_TRANSFORM = "The function changes a tensor or a gradient under a transform"
    NEW_LEAF_IN_TRANSFORM = "The function makes a tensor that needs a gradient under a transform"
    DETACHES_IN_TRANSFORM = "The function detaches a value under a transform"
    UNDER_JET = "Taylor series pass through the function's own ops, not through compiled code"

    @property
    def may_pass(self) -> bool:
        """Whether the next call may well be traced, since this one changes what it will find."""
        return self in (TraceObstacle.CHANGES_STATE, TraceObstacle.FILLS_CACHE)

    def at(self, line: str | None, **facts: Any) -> Decision:
        """Record this obstacle at a line of the user's."""
        return Decision(self, line=line, facts=facts)

    def error(self, line: str | None = None, **facts: Any) -> ObstacleError:
        """Make the error that stops a trace. Without a `line`, it blames the whole function."""
        error = ObstacleError(str(self.at(line, **facts)))
        error.obstacle = self.at(line, **facts)
        return error


class ObstacleError(NotConcreteError):
    """A `NotConcreteError` that names its `TraceObstacle`."""

    obstacle: Decision


class Doubt(BaseException):
    """Stops a traced function before a step that cannot be accounted for.

    It is no `Exception`, so that the function's own handlers let it pass.
    """

    def __init__(self, obstacle: TraceObstacle, line: str | None = None, **facts: Any) -> None:
        super().__init__()
        self.obstacle = obstacle.at(line or running_line(), **facts)


def obstacle_behind(error: Exception, function: Callable[..., Any]) -> Decision:
    """Describe the error that stopped a trace of `function`."""
    if isinstance(error, ObstacleError):
        line = error.obstacle.line or definition_line(function) or error.line
        return error.obstacle._replace(line=line)
    if isinstance(error, NotConcreteError):
        return TraceObstacle.NOT_CONCRETE.at(error.line, message=bare_message(error))
    lines = [
        f"{frame.f_code.co_filename}:{number}"
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals)
    ]
    return TraceObstacle.FAILS_ON_OPEN_SIZE.at(
        lines[-1] if lines else None, error=type(error).__name__, message=str(error)
    )


def bare_message(error: NotConcreteError) -> str:
    """Return an error's message without the line that it quotes."""
    return str(error).removesuffix(f" (at {error.line})")


def definition_line(function: Callable[..., Any]) -> str | None:
    """Return `file:line` of a function's definition, if the user wrote it."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    if code is None or is_library(getattr(function, "__globals__", {})):
        return None
    return f"{code.co_filename}:{code.co_firstlineno}"


def name_of(function: Callable[..., Any]) -> str:
    """Return what messages call a function."""
    return getattr(function, "__qualname__", None) or type(function).__name__
