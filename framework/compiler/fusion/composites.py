"""Fuses an `ElementwiseComposite` in two steps: its 0-d values, and then the rest."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import prim
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import Sizes
from framework.compiler.passes.simplify import Simplifier
from framework.core.fingerprint import attribute_key
from framework.core.graph import Graph
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import Type


class _Body(NamedTuple):
    """A decomposition, and its parts."""

    whole: Graph
    constants: list[GraphNode]
    scalars: Graph
    arrays: Graph


class CompositeFuser:
    """Decomposes each composite once, however many nodes apply it."""

    def __init__(self, fuser: Fuser) -> None:
        self._fuser = fuser
        self._bodies: dict[Hashable, _Body] = {}

    def apply(self, node: GraphNode, operands: Sequence[Located]) -> list[Located]:
        """Add a node's work to the loops, and return where its results are."""
        fuser = self._fuser
        body = self._body(node)
        values = dict(zip(body.whole.inputs, operands, strict=True))
        for constant in body.constants:
            values[constant.outputs[0]] = fuser.constant(constant.attrs["value"])
        self._add(body.scalars, (), values)
        if body.arrays.nodes:
            fuser.store([values[x] for x in body.scalars.outputs])
            self._add(body.arrays, operands[0].shape, values)
        return [values[x] for x in body.whole.outputs]

    def _add(self, part: Graph, shape: Sizes, values: dict[Symbol, Located]) -> None:
        if part.nodes:
            results = self._fuser.apply_graph(part, [values[x] for x in part.inputs], shape)
            values.update(zip(part.outputs, results, strict=True))

    def _body(self, node: GraphNode) -> _Body:
        # Any one size stands for every shape.
        types = [((2,) if x.shape else (), x.dtype) for x in node.inputs]
        key = (node.op, attribute_key(tuple(node.attrs.items())), *types)
        body = self._bodies.get(key)
        if body is None:
            body = self._bodies[key] = _decompose(node, [Type(*pair) for pair in types])
        return body


def _decompose(application: GraphNode, types: Sequence[Type]) -> _Body:
    op = application.op
    assert isinstance(op, ElementwiseComposite)
    whole = rebuild(lambda *xs: op.decompose(xs, application.attrs), types, Simplifier(final=True))
    constants = [node for node in whole.nodes if node.op is prim.constant]
    computed = [node for node in whole.nodes if node.op is not prim.constant]
    arrays = _part([node for node in computed if node.outputs[0].shape], whole.outputs)
    needed = [*whole.outputs, *arrays.inputs]
    scalars = _part([node for node in computed if not node.outputs[0].shape], needed)
    return _Body(whole, constants, scalars, arrays)


def _part(nodes: list[GraphNode], needed: Sequence[Symbol]) -> Graph:
    """View some nodes as a graph, from what they read to those of their results that are needed."""
    own = {node.outputs[0] for node in nodes}
    part = Graph()
    part.nodes = nodes
    part.inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in own))
    part.outputs = [x for x in dict.fromkeys(needed) if x in own]
    return part
