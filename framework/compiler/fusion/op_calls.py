"""The steps of a schedule that go through Python, and the checks on what Python hands over."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from framework.compiler.compiled_graph import CompiledGraph
from framework.compiler.decisions import Decision, Reason
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.core.bodies import OpWithBodies
from framework.core.places import Place
from framework.core.symbol import GraphNode
from prim.dims import Dim, Size, substitute
from prim.dtypes import DType
from prim.errors import DTypeError, ShapeError
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import is_concrete, type_of
from prim.value import HasType


class Bodies(Reason):
    """How the graphs of a loop or a branch run, if Python steps through them."""

    COMPILED = "{op}: its {name} is compiled"
    DYNAMIC = "{op}: its {name} is compiled at run time, for sizes that depend on data"


def describe_bodies(node: GraphNode) -> Decision | None:
    """Make the decision for a node that runs graphs, or return None for any other."""
    op = node.op
    if isinstance(op, OpWithBodies) and op.bodies(list(map(type_of, node.inputs)), node.attrs):
        return Bodies.COMPILED.about(node, name="body")
    return None


class OpCall(NamedTuple):
    """A node whose op's own kernel is called from Python, and the decision that says why.

    A bare buffer is handed over as the array that it is.
    """

    op: Op
    attrs: Attrs
    operands: list[View | Buffer]
    results: list[Buffer]
    decision: Decision

    def attrs_for(self, sizes: dict[str, Size]) -> Attrs:
        """Return the attributes, with the dimensions that depend on data filled in."""
        if not sizes:
            return self.attrs
        return {name: substitute(value, sizes) for name, value in self.attrs.items()}

    def check_result(self, array: HasType, buffer: Buffer, sizes: dict[str, Size]) -> None:
        """Refuse a result of the wrong type, and add to `sizes` those that its shape reveals."""
        fits = array.shape == buffer.shape or _bind_sizes(sizes, buffer.shape, array.shape)
        if not fits or array.dtype != buffer.dtype:
            raise _type_mismatch(f"The result of {self.op.name}", array, buffer)

    def explain(self, place: Place) -> Iterator[Decision]:
        """Yield the decision or, if the op runs graphs, one for each of those."""
        if self.decision.reason is not Bodies.COMPILED:
            yield self.decision
            return
        assert isinstance(self.op, OpWithBodies)
        for body in self.op.bodies([type_of(x) for x in self.operands], self.attrs):
            decision = self.decision._replace(facts={"name": body.name})
            if all(is_concrete(input_type.shape) for input_type in body.types):
                inside = CompiledGraph(body.graph).explain(body.types, place).decisions
                yield decision._replace(inside=inside)
            else:
                yield decision._replace(reason=Bodies.DYNAMIC)


def group_steps(steps: Sequence[Any]) -> list[list[Any] | OpCall]:
    """Gather consecutive launches into lists, between the calls of ops."""
    groups: list[Any] = []
    for is_call, run in groupby(steps, lambda step: isinstance(step, OpCall)):
        members = list(run)
        groups += members if is_call else [members]
    return groups


def check_arguments(arrays: Sequence[HasType], types: Sequence[tuple[Sizes, DType]]) -> None:
    """Refuse arguments that generated code would misread."""
    for position, (array, (shape, dtype)) in enumerate(zip(arrays, types, strict=True)):
        if array.shape != shape or array.dtype != dtype:
            raise _type_mismatch(f"Argument {position}", array, Buffer(shape, dtype))


def _type_mismatch(what: str, array: HasType, buffer: Buffer) -> Exception:
    error = ShapeError if array.dtype == buffer.dtype else DTypeError
    return error(
        f"{what} is {array.dtype}{list(array.shape)}, "
        f"but the graph declares {buffer.dtype}{list(buffer.shape)}."
    )


def _bind_sizes(sizes: dict[str, Size], declared: Sequence[Size], found: Sizes) -> bool:
    """Note the dimensions that a shape reveals, and say whether it has the declared others."""
    if len(found) != len(declared):
        return False
    for size, actual in zip(declared, found, strict=True):
        if not isinstance(size, Dim):
            if size != actual:
                return False
        elif size.variable:
            sizes.setdefault(size.variable, actual)
    return True
