"""One reverse sweep over a tape: carried out at once on values, deferred in a Program."""

import copy
from collections.abc import Sequence
from typing import Any

import prim
from framework.calculus.gradient_op import GradientRequest
from framework.calculus.masks import unmasked
from framework.calculus.reverse import BackwardSlice, backpropagate
from framework.core.levels import BASE_TAPE, Wrapper
from framework.core.node import Node, Source
from framework.core.program import current_program
from framework.core.symbol import Symbol
from framework.core.taped import PAUSED_UP_TO, Taped
from framework.core.tensor import Tensor, wrap
from framework.dygraph.allocator import keep_freed_memory
from framework.dygraph.slopes import remember_slope
from prim.errors import NotConcreteError, ShapeError
from prim.families.elementwise import Elementwise, Sloped
from prim.operand import RECORDER
from prim.shapes import Type, type_of
from prim.value import Value


class BackwardPass:
    """Pulls seeds back from `outputs` along `path`, all on the tape of one level."""

    def __init__(
        self, outputs: Sequence[Taped], path: BackwardSlice, level: int, create_graph: bool
    ) -> None:
        self.outputs, self.path, self.level, self.create_graph = outputs, path, level, create_graph
        self.visited: list[Node] = []
        self.deferred = level == BASE_TAPE and RECORDER.get() is not None

    def run(self, seeds: Sequence[Value]) -> dict[Source, Value]:
        """The cotangent of each target that gets one. A target that is missing has a zero one."""
        if not self.path.targets:
            return {}
        paused = PAUSED_UP_TO.get()
        token = PAUSED_UP_TO.set(min(paused, self.level - 1) if self.create_graph else paused)
        try:
            if self.deferred:
                return self._defer(seeds)
            keep_freed_memory()
            roots = [
                (y.source, self._seen(seed)) for y, seed in zip(self.outputs, seeds, strict=True)
            ]
            found = backpropagate(self.path, roots, self.read, self._run_hooks)
            return {source: unmasked(cotangent) for source, cotangent in found.items()}
        finally:
            PAUSED_UP_TO.reset(token)

    def release(self) -> None:
        """Let go of the values that the visited nodes saved."""
        if self.deferred and (program := current_program()) is not None:
            program.released.update(self.path.wanted)
        for node in self.visited:
            node.inputs = None
            if len(node.outputs) > 1 or type(node.outputs[0]) is not Type:
                node.outputs = [type_of(out) for out in node.outputs]

    def _seen(self, value: Value) -> Value:
        """`value` as the rules are to see it: off this tape, unless the sweep is being recorded."""
        if self.create_graph or not isinstance(value, Wrapper) or value.level < self.level:
            return value
        if value.level == self.level:
            return value.inner
        outer = copy.copy(value)
        outer.inner = self._seen(value.inner)
        return outer

    def read(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        """The operands and results that the rule of `node` is to see."""
        if node.inputs is None:
            raise RuntimeError(
                "backward() has already run through this graph and let go of its values. "
                "Pass retain_graph=True to that call, or compute the result again."
            )
        self.visited.append(node)
        if not self.create_graph:
            out = node.outputs[0]
            return node.inputs, (out._replace(slope=out.slope.inner),) if type(
                out
            ) is Sloped else node.outputs
        if self.level == BASE_TAPE:
            remember_slope(node)
        # What the node kept goes back on the tape. Loops, since this runs for every node of every sweep.
        operands, outputs = [*node.inputs], [*node.outputs]
        for k, source in enumerate(node.sources):
            if source is not None and type(operands[k]) is not Type:
                operands[k] = Taped(operands[k], source, self.level)
        for k, out in enumerate(outputs):
            if type(out) is not Type and type(out) is not Sloped and out.dtype.kind == "f":
                outputs[k] = Taped(out, (node, k), self.level)
        return operands, outputs

    def _run_hooks(self, source: Source, cotangent: Any) -> Any:
        for hook in _hooks(source):
            given = unmasked(cotangent)
            replacement = hook(wrap(given))
            if replacement is not None:
                if not isinstance(replacement, Tensor) or type_of(replacement.value) != type_of(
                    given
                ):
                    raise ShapeError(
                        f"A hook must return None or a {type_of(given)} tensor, not {replacement!r}."
                    )
                cotangent = self._seen(replacement.value)
        return cotangent

    def _defer(self, seeds: Sequence[Value]) -> dict[Source, Value]:
        """Leave `gradient` nodes: one up to each hook inside the graph, newest first, and one for the rest."""
        roots, seeds = [y.source for y in self.outputs], [self._seen(seed) for seed in seeds]
        blocked, found = list(self.path.blocked), {}
        for node in reversed(self.path.wanted):
            for source in [(node, k) for k in node.slots or () if _hooks((node, k))]:
                (arrived,) = self._request(roots, seeds, [source], blocked)
                found[source] = self._run_hooks(source, arrived)
                kept = [k for k, root in enumerate(roots) if root != source]
                roots, seeds = (
                    [*(roots[k] for k in kept), source],
                    [*(seeds[k] for k in kept), found[source]],
                )
                blocked.append(source)
        rest = [target for target in self.path.targets if target not in found]
        for source, arrived in zip(rest, self._request(roots, seeds, rest, blocked), strict=True):
            found[source] = self._run_hooks(source, arrived)
        return {target: found[target] for target in self.path.targets}

    def _request(
        self,
        roots: list[Source],
        seeds: Sequence[Value],
        targets: list[Source],
        blocked: list[Source],
    ) -> Sequence[Value]:
        def values(sources: list[Source]) -> list[Value]:
            return [self._seen(Taped(_symbol(source), source, self.level)) for source in sources]

        results = GradientRequest(values(roots), seeds, values(targets), values(blocked)).defer()
        return results if self.create_graph else [prim.stop_gradient(result) for result in results]


def refuse_outside_history(outputs: Sequence[Taped], inputs: Sequence[Taped]) -> None:
    """Refuse a gradient that may need ops which the Program being recorded does not hold.

    An input that the Program shows no use of counts too: the ops before the trace may have used it.
    """
    program = current_program()
    if program is None or not program.boundaries:
        return
    outside = {x.source[0] for x in inputs if type(x.inner) is Symbol and x.inner.node.op is None}
    for boundary in program.boundaries.intersection(
        BackwardSlice([y.source for y in outputs]).ancestors
    ):
        if outside - {boundary}:
            raise NotConcreteError(
                "This gradient may pass through ops that ran before the trace began"
            )


def _hooks(source: Source) -> list[Any]:
    node, index = source
    return list(node.slots[index].hooks) if node.slots and index in node.slots else []


def _symbol(source: Source) -> Symbol:
    return source[0].outputs[source[1]]


# Only ever on a tape, and never run: it passes a cotangent to its first operand and none to its second.
_depend = Elementwise("depend", doc="", kernel=lambda x, _: x, partials=[1, None])


def depending_on(value: Value, outputs: Sequence[Taped], level: int) -> Value:
    """`value`, on the tape as depending on all that `outputs` depend on, if only with a zero slope."""
    if isinstance(value, Wrapper) and value.level > level:
        # A seed from a transform further in: the tape stays beneath that transform's wrapper.
        outer = copy.copy(value)
        outer.inner = depending_on(value.inner, outputs, level)
        return outer
    for output in outputs:
        on_tape = type(value) is Taped and value.level == level
        inner, known = value.inner if on_tape else value, type_of(value)
        node = Node(
            _depend,
            [known, type_of(output)],
            {},
            [known],
            (value.source if on_tape else None, output.source),
        )
        value = Taped(inner, (node, 0), level)
    return value
