"""What ops are applied to, other than plain arrays, and how an engine takes an application over."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from prim.dtypes import DType
from prim.errors import NotConcreteError
from prim.registry import OPS
from prim.shapes import Shape
from prim.value import Scalar, Value

if TYPE_CHECKING:
    from prim.op import Op

Attrs: TypeAlias = Mapping[str, Any]

LITERALS = frozenset({bool, int, float})


class Dispatcher:
    """An operand with an engine. Of an op's operands, that of the highest level gets the call."""

    __slots__ = ()
    __array_ufunc__: Any = None  # `array * self` must reach our reflected operator.
    level: float

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        raise NotImplementedError


class Handle(Dispatcher):
    """A mutable reference to a value, as a tensor is. Rules never see one."""

    __slots__ = ()
    level = float("inf")

    @property
    def value(self) -> Value:
        raise NotImplementedError


def unwrap(result: Any) -> Any:
    """Replace any handles that a user's rule returned by their values."""
    if isinstance(result, tuple | list):
        return tuple(unwrap(item) for item in result)
    return result.value if isinstance(result, Handle) else result


def _operator(name: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: OPS[name](other, self)
    return lambda self, other: OPS[name](self, other)


def _unary_operator(name: str) -> Any:
    return lambda self: OPS[name](self)


class Operand(Dispatcher):
    """An immutable value inside an engine. Its operators are the primitives, with no promotion.

    `==` is identity, so that operands can be keys; `prim.equal` compares elements.
    """

    __slots__ = ()
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__ = _operator("add")
    __radd__ = _operator("add", reflected=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", reflected=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", reflected=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", reflected=True)
    __matmul__ = _operator("matmul")
    __rmatmul__ = _operator("matmul", reflected=True)
    __and__ = _operator("bitwise_and")
    __rand__ = _operator("bitwise_and", reflected=True)
    __or__ = _operator("bitwise_or")
    __ror__ = _operator("bitwise_or", reflected=True)
    __lt__ = _operator("less_than")
    __gt__ = _operator("less_than", reflected=True)
    __le__ = _operator("less_equal")
    __ge__ = _operator("less_equal", reflected=True)
    __neg__ = _unary_operator("negative")
    __abs__ = _unary_operator("abs")
    __invert__ = _unary_operator("bitwise_not")
    __rpow__ = _operator("pow", reflected=True)

    def __pow__(self, exponent: Value | Scalar) -> Value:
        if type(exponent) in LITERALS:
            return OPS["power"](self, exponent=exponent)
        return OPS["pow"](self, exponent)

    def __bool__(self) -> bool:
        raise NotConcreteError("An op's rule cannot branch on a value; use prim.where")


class Recorder(Protocol):
    """Takes over every application that would otherwise run a kernel."""

    # The user's line that new nodes are attributed to.
    line: str | None
    # An ordered set of facts about how the recording was made.
    notes: dict[Hashable, None]

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any: ...

    def read(self, handle: Any, held: Value) -> Value:
        """Return what stands, in this recording, for a handle that holds `held`."""


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Send ops to `recorder` for a block. With None they run at once, even inside a recording."""
    token = RECORDER.set(recorder)
    try:
        yield
    finally:
        RECORDER.reset(token)
