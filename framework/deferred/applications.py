"""The nodes of a pending graph, and what the tape keeps of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from framework.core.device_array import DeviceArray
from framework.core.lazy import Lazy
from framework.core.levels import BASE_TAPE
from framework.core.node import Node, Sources
from framework.core.placement import Array, as_array, on_place, place_of
from framework.core.places import Place
from framework.core.taped import Taped
from prim.dtypes import DType
from prim.shapes import Shape

if TYPE_CHECKING:
    from framework.deferred.deferrer import Deferrer
    from framework.deferred.plans import Plan
    from framework.deferred.signatures import Signature

_ELEMENTS = np.ndarray, Lazy, np.generic, DeviceArray


class Variable:
    """The elements of a leaf that needs a gradient. Two leaves may share one array."""

    __slots__ = ("array", "dtype", "shape")
    array: Array
    shape: Shape
    dtype: DType

    @property
    def place(self) -> Place:
        return place_of(self.array)


Operands: TypeAlias = "Sequence[Lazy | Variable | np.ndarray]"
# Applications with their operands, which they themselves drop once they have run.
History: TypeAlias = "Mapping[Application, Operands]"


class Application:
    """One use of an op. It never refers to the tape, whose gradients refer to it.

    Attributes:
        operands: None once every result is known, which frees all that led to them.
        history: For a gradient, the applications that it passes through. They are part of its
            graph even if they have run, which is how a read before `backward` keeps Taylor mode.
        results: None for each that is not known yet.
        serial: Its place in time, which is that of its tape node if it has one.
        plan: The plan of the last run that it was part of, at `position`.
    """

    __slots__ = (
        "deferrer",
        "history",
        "line",
        "operands",
        "place",
        "plan",
        "position",
        "results",
        "serial",
        "signature",
    )
    deferrer: Deferrer
    signature: Signature
    operands: Operands | None
    history: History | None
    results: Sequence[Any]
    serial: float
    line: str | None
    place: Place
    plan: Plan | None
    position: int

    def result(self, index: int) -> Lazy:
        """Make a value that stands for one result."""
        lazy = Lazy()
        lazy.application = self
        lazy.index = index
        lazy.shape, lazy.dtype = self.signature.types[index]
        return lazy

    def fill(self, results: Any) -> None:
        """Take all the results. One that is known already stays, since Python may have seen it."""
        pairs = zip(self.results, results, strict=True)
        self.results = [on_place(new, self.place) if old is None else old for old, new in pairs]
        self.operands = self.history = None


class Recipe:
    """What a deferred op's tape node has for its `inputs`: enough to apply the op again.

    A gradient has its ancestry `nested` in it, since a later `backward` may release those nodes.
    """

    __slots__ = ("application", "nested", "operands", "sources")
    application: Application
    operands: Operands
    # Those of the node itself change if it is made eager, and a gradient may apply it again.
    sources: Sources
    nested: Ancestry | None


class Ancestry(NamedTuple):
    """The deferred nodes under some roots, and the operand that each leaf was to them."""

    recipes: dict[Node, Recipe]
    history: dict[Application, Operands]
    leaves: dict[Node, Any]


def operand_for(taped: Taped) -> Lazy | Variable | None:
    """Return what stands for a value, or None if it has an eager history or another tape."""
    if taped.operand is None and taped.level == BASE_TAPE:
        inner = taped.inner
        node = taped.source[0]
        if type(inner) is Lazy and inner.application.serial == node.serial:
            taped.operand = inner
        elif node.op is None and isinstance(inner, _ELEMENTS):
            variable = Variable()
            variable.array = array = inner if type(inner) is np.ndarray else as_array(inner)
            variable.shape = array.shape
            variable.dtype = array.dtype
            taped.operand = variable
    return taped.operand
