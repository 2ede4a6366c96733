"""What ops are applied to, other than plain arrays, and how an engine takes an application over."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from prim.dtypes import DType
from prim.errors import NotConcreteError
from prim.registry import find_op
from prim.shapes import Shape
from prim.value import Value

if TYPE_CHECKING:
    from prim.op import Op

Attrs: TypeAlias = Mapping[str, Any]

LITERALS = frozenset({bool, int, float})


class Dispatcher:
    """An operand with an engine. Of an op's operands, the one of the highest level gets the call."""

    __slots__ = ()
    __array_ufunc__ = None  # `array * self` must reach our reflected operator.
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
    """The values behind any handles that a user's rule returned."""
    if isinstance(result, tuple | list):
        return tuple(unwrap(item) for item in result)
    return result.value if isinstance(result, Handle) else result


def _operator(name: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: find_op(name)(other, self)
    return lambda *operands: find_op(name)(*operands)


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

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __lt__, __gt__ = _operator("less_than"), _operator("less_than", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("bitwise_not")
    __rpow__ = _operator("pow", reflected=True)

    def __pow__(self, exponent: Value) -> Value:
        if type(exponent) in LITERALS:
            return find_op("power")(self, exponent=exponent)
        return find_op("pow")(self, exponent)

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
        """What stands, in this recording, for a handle that holds `held`."""


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Send ops to `recorder` for a block. With None they run at once, even inside a recording."""
    token = RECORDER.set(recorder)
    try:
        yield
    finally:
        RECORDER.reset(token)
