"""`stop_gradient` as Paddle's static mode reads it: when a gradient is asked for.

Our tape reads the flag when an op is added. In a Program it only says what depends on what, and a
`gradient` node follows the graph. So a flag that is cleared late needs the missing links added to
the tape, and one that is set late becomes a blocked operand of later `gradient` nodes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import prim
from framework.calculus.gradient_op import GradientRequest
from framework.core.levels import BASE_TAPE, innermost
from framework.core.node import Node, Source
from framework.core.symbol import Symbol
from framework.core.taped import Taped, new_leaf
from framework.core.tensor import Tensor, as_leaf
from prim.dtypes import is_inexact
from prim.value import Value

if TYPE_CHECKING:
    from framework.programs.recorder import StaticRecorder


class LateFlags:
    """The flags of one Program. `aliases` maps the symbols of its originals to its own."""

    def __init__(self, program: StaticRecorder, aliases: Mapping[Symbol, Symbol]) -> None:
        self._program = program
        self._aliases = aliases
        # Values that no gradient may enter: results under `no_grad`, and those stopped late.
        self.constants: set[Symbol] = set()
        # Those of the constants that depend on a variable.
        self._blocked: dict[Symbol, None] = {}
        # The tape's node for each variable and, after `retape`, for all that depends on one.
        self._nodes: dict[Symbol, Node] = {}
        # The results of the ops that only change a flag.
        self.steps: set[Symbol] = set()
        # What each tensor held before it was stopped.
        self._stopped: dict[Symbol, Value] = {}
        # The tape's nodes that have all their links. None until a flag is cleared late.
        self._linked: set[Node] | None = None

    def stop(self, value: Value) -> Value:
        """Make `value` a constant for its earlier uses too, and return what later ones take."""
        symbol = self._symbol(value)
        if symbol in self._stopped:
            return value
        if self._is_used(symbol):
            self.constants.add(symbol)
            if type(value) is Taped:
                self._blocked[symbol] = None
        cut = prim.stop_gradient(value)
        self._stopped[self._symbol(cut)] = value
        self.steps.add(self._symbol(cut))
        return cut

    def start(self, tensor: Tensor, value: Value) -> Value:
        """Make `value` a variable for its earlier uses too, and return it on the tape."""
        symbol = self._symbol(value)
        before = self._stopped.pop(symbol, None)
        if before is not None and (
            self._symbol(before) in self.constants or not self._is_used(symbol)
        ):
            value = self.current(before)
            symbol = self._symbol(value)
        self.constants.discard(symbol)
        self._blocked.pop(symbol, None)
        if type(value) is Taped:
            return value
        is_late = self._is_used(symbol)
        if not is_late:
            symbol = self._program.append(prim.identity, [symbol], {})
            self.steps.add(symbol)
        leaf = as_leaf(tensor, symbol, BASE_TAPE)
        self._nodes[symbol] = leaf.source[0]
        if is_late:
            self.retape()
        return leaf

    def retape(self) -> None:
        """Give a node on the tape to every value that depends on a variable or a parameter."""
        parameters = {
            self._symbol(value): value.source
            for value in self._program.stand_ins.values()
            if type(value) is Taped
        }
        for node in self._program.nodes:
            operands = [x for x, source in zip(node.inputs, node.sources, strict=True) if source]
            found = [self._source(x) or parameters.get(x) for x in operands]
            if sources := [source for source in found if source]:
                for out in node.outputs:
                    self._link(out, sources)
        # A walk takes the serial numbers for a topological order.
        for symbol, own in [*self._aliases.items(), *((x, x) for x in self._nodes)]:
            if (mirror := self._nodes.get(own)) is not None:
                mirror.serial = min(mirror.serial, symbol.node.serial)
        self._linked = set()

    def current(self, value: Value) -> Value:
        """Return a value with the history that it has under today's flags."""
        if self._linked is None:
            return value
        if type(value) is Symbol and (source := self._source(value)):
            return Taped(value, source, BASE_TAPE)
        if type(value) is Taped and value.level == BASE_TAPE:
            self._link_ancestors(value.source[0], self._linked)
        return value

    def before_steps(self, symbol: Symbol) -> Symbol:
        """Go back over the steps that setting `stop_gradient` put after a value."""
        while symbol in self.steps:
            (symbol,) = symbol.node.inputs
        return symbol

    def blocked_in(self, request: GradientRequest) -> list[Symbol]:
        """List the constants that this gradient would pass through, following the graph."""
        if not self._blocked:
            return []
        path = request.path()
        return [symbol for symbol in self._blocked if path.carries(symbol.source)]

    def inherit(self, original: LateFlags) -> None:
        """Take over the flags of the Program that this one is a copy of."""
        aliases = self._aliases
        self.constants = {aliases[x] for x in original.constants if x in aliases}
        self.steps = {aliases[x] for x in original.steps if x in aliases}
        self._blocked = {aliases[x]: None for x in original._blocked if x in aliases}
        self._nodes = {aliases[x]: node for x, node in original._nodes.items() if x in aliases}
        self._stopped = {aliases[x]: old for x, old in original._stopped.items() if x in aliases}
        self._linked = None if original._linked is None else set()

    def _link(self, symbol: Symbol, sources: Sequence[Source]) -> None:
        if symbol in self.constants:
            self._blocked[symbol] = None
        elif is_inexact(symbol.dtype):
            node = self._nodes.setdefault(symbol, new_leaf(symbol, BASE_TAPE).source[0])
            node.op = prim.identity
            # Links are only ever added, since a copy of the Program shares the node.
            node.sources = tuple(dict.fromkeys([*node.sources, *sources]))

    def _link_ancestors(self, root: Node, linked: set[Node]) -> None:
        """Fill in the sources of operands that were constants when an op was added."""
        pending = [root]
        while pending:
            node = pending.pop()
            if node in linked:
                continue
            linked.add(node)
            pending += [source[0] for source in node.sources if source]
            sources = list(node.sources)
            for k, operand in enumerate(node.inputs or ()):
                if type(operand) is Symbol and sources[k] is None:
                    sources[k] = self._source(operand)
            node.sources = tuple(sources)

    def _source(self, symbol: Symbol) -> Source | None:
        node = self._nodes.get(self._aliases.get(symbol, symbol))
        return None if node is None else (node, 0)

    def _symbol(self, value: Value) -> Symbol:
        return self._program.own(innermost(value))

    def _is_used(self, symbol: Symbol) -> bool:
        nodes = self._program.nodes
        return any(symbol in node.inputs and node.op is not prim.stop_gradient for node in nodes)
