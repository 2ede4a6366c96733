"""A loop nest: loads, elementwise ops, stores and reductions over one index space."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from framework.compiler.fusion.views import Sizes, View
from prim.op import Op

# The elementwise op with which each reduction combines two elements.
COMBINERS = {"reduce_sum": "add", "reduce_max": "maximum", "reduce_min": "minimum"}
# Shorter rows of a table are not worth a vector, nor a second thread's look at their index.
SHORTEST_ROW = 8


class Instruction(NamedTuple):
    """An op on numbered values: the loads come first, then the instructions' results."""

    op: Op
    operands: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]


class Lookup(NamedTuple):
    """Moves each element of a view on by `stride` times that of the load numbered `rows`."""

    rows: int
    stride: int


class Nest(NamedTuple):
    """Fused work. Every view has `shape`; a reduction's has stride 0 along the reduced axes.

    A store is a value's number and its view. A reduction has its op's name before those.
    `lookups` go by position among the `views`. A store that has one *scatters*: it adds to memory.
    """

    shape: Sizes
    loads: Sequence[View]
    instructions: Sequence[Instruction] = ()
    stores: Sequence[tuple[int, View]] = ()
    reductions: Sequence[tuple[str, int, View]] = ()
    lookups: Mapping[int, Lookup] = MappingProxyType({})

    @property
    def views(self) -> list[View]:
        stored = [view for _, view in self.stores]
        reduced = [view for *_, view in self.reductions]
        return [*self.loads, *stored, *reduced]

    @property
    def scatter(self) -> Lookup | None:
        return next((x for k, x in self.lookups.items() if k >= len(self.loads)), None)

    @property
    def is_copy(self) -> bool:
        names = [instruction.op.name for instruction in self.instructions]
        return names == ["identity"] and len(self.stores) == 1 and not self.reductions


def describe_ops(names: Iterable[str]) -> str:
    """List the ops of a nest for its label, each once with its count."""
    counts = Counter(names).items()
    ops = " ".join(name if count == 1 else f"{name}*{count}" for name, count in counts)
    return "copy" if ops == "identity" else ops
