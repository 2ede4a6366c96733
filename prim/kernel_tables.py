"""A table of kernels for each place. `Op.run` tries it before the op's own NumPy kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from prim.operand import Attrs

if TYPE_CHECKING:
    from prim.op import Op

# NumPy arrays with fewer elements go straight to NumPy, without a look at the table.
SMALL = 2**12
# From this many elements on, an arithmetic op on NumPy arrays may beat NumPy's own operator.
LARGE = 2**16


class PlaceKernel(Protocol):
    """A place's own code for one op, to be tried once an operand has `min_size` elements."""

    @property
    def min_size(self) -> int: ...

    @property
    def run(self) -> Callable[[Sequence[Any], Attrs], Any]:
        """Takes the operands and the attributes, and gives the result, or None to decline."""


class KernelTable(dict["Op", PlaceKernel | None]):
    """The kernels of one place. It calls `find` when it is first asked for an op."""

    def __init__(self, find: Callable[[Op], PlaceKernel | None]) -> None:
        super().__init__()
        self._find = find

    def __missing__(self, op: Op) -> PlaceKernel | None:
        return self.setdefault(op, self._find(op))


# By the type of the place's arrays.
KERNEL_TABLES: dict[type, KernelTable] = {}
