"""`Tensor.shape`, in Paddle's form."""

from typing import Any

from prim.dims import Dim
from prim.shapes import Shape


class UnknownSize(Dim):
    """Reads as -1, but stays symbolic in arithmetic and when it is passed back to an op."""

    __slots__ = ()
    __hash__ = Dim.__hash__

    def __eq__(self, other: object) -> bool:
        return other == -1 if isinstance(other, int) else super().__eq__(other)

    def __repr__(self) -> str:
        return "-1"


class ReportedShape(list[Any]):
    """A list that also equals the tuple of the same sizes."""

    def __init__(self, shape: Shape) -> None:
        super().__init__([UnknownSize(size.terms) if isinstance(size, Dim) else size for size in shape])

    def __eq__(self, other: object) -> bool:
        return super().__eq__(list(other) if isinstance(other, tuple) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other
