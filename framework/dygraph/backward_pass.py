"""One backward pass over a tape: carried out at once on values, deferred in a Program."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import prim
from framework.calculus.gradient_op import GradientRequest
from framework.calculus.masks import unmasked
from framework.calculus.reverse import BackwardSlice, backpropagate
from framework.core.cuda_driver import DEVICES
from framework.core.lazy import DEFERRER, computed
from framework.core.levels import BASE_TAPE, Wrapper
from framework.core.node import Node, Source
from framework.core.placement import beside
from framework.core.program import current_program
from framework.core.symbol import Symbol
from framework.core.taped import PAUSED_UP_TO, Taped, record
from framework.core.tensor import Tensor, wrap
from framework.dygraph.derivative_cache import cache_derivative
from framework.dygraph.eager_tape import has_deferred_nodes, make_eager
from prim.dtypes import INEXACT_KINDS
from prim.errors import NotConcreteError, ShapeError
from prim.families.elementwise import CachedDerivative, Elementwise
from prim.kernel_context import numpy_allocator
from prim.layout import ones_like
from prim.observers import OBSERVERS, show_results
from prim.operand import RECORDER
from prim.primitives.complex_numbers import conjugate
from prim.shapes import Type, type_of
from prim.value import Value

# What a node may keep in place of a result.
_PLACEHOLDERS = frozenset({Type, CachedDerivative})


def _at_leaf(source: Source, gradient: Value) -> Value:
    """Move a leaf's gradient to the leaf. One that is a constant of some rule is on the host."""
    node, index = source
    return beside(gradient, node.outputs[index]) if node.op is None else gradient


def _gradient(cotangent: Any) -> Value:
    return conjugate(unmasked(cotangent))


class BackwardPass:
    """Pulls seeds back from `outputs` along `path`, all on the tape of one level."""

    def __init__(
        self,
        outputs: Sequence[Taped],
        path: BackwardSlice,
        level: int,
        create_graph: bool,
        hooks: bool = True,
    ) -> None:
        if has_deferred_nodes(path):
            make_eager(path)
            path = BackwardSlice([y.source for y in outputs], path.targets, path.blocked)
        self._runs_hooks = hooks
        self.outputs = outputs
        self.path = path
        self.level = level
        self.create_graph = create_graph
        self.visited: list[Node] = []
        self.deferred = level == BASE_TAPE and RECORDER.get() is not None

    def run(self, given: Sequence[Value | None]) -> dict[Source, Value]:
        """Return the gradient of each target that gets one. That of any other is zero.

        A seed of None stands for ones. Seeds and results are gradients as users have them, and so
        the conjugates of what rules take and give.
        """
        if not self.path.targets:
            return {}
        pairs = zip(self.outputs, computed(given), strict=True)
        seeds = [beside(ones_like(y) if seed is None else seed, y) for y, seed in pairs]
        # The base tape has saved arrays, so there is nothing left to defer.
        deferring = DEFERRER.set(None if self.level == BASE_TAPE else DEFERRER.get())
        paused = PAUSED_UP_TO.get()
        token = PAUSED_UP_TO.set(min(paused, self.level - 1) if self.create_graph else paused)
        try:
            seeds = list(map(conjugate, seeds))
            if self.deferred:
                return {source: _gradient(x) for source, x in self._defer(seeds).items()}
            roots = [
                (y.source, self._for_rules(seed))
                for y, seed in zip(self.outputs, seeds, strict=True)
            ]
            on_arrival = self._run_hooks if self._runs_hooks else None
            found = backpropagate(self.path, roots, self.read, on_arrival)
            gradients = {source: _gradient(x) for source, x in found.items()}
            if DEVICES:
                gradients = {source: _at_leaf(source, x) for source, x in gradients.items()}
            # All at once, so that an observer that objects to one does so before any is stored.
            if OBSERVERS:
                show_results(gradients)
            return gradients
        finally:
            PAUSED_UP_TO.reset(token)
            DEFERRER.reset(deferring)

    def withheld(self, found: Collection[Source]) -> set[Source]:
        """Find the targets that get no gradient because a `PyLayer` on each way gave None."""
        if not self.deferred and len(found) == len(self.path.targets):
            return set()
        reached = {y.source for y in self.outputs}
        nodes = {node for node, _ in reached}
        for node in reversed(self.path.wanted):
            if node in nodes and node.op is not None:
                skipped = node.op.withholds(node.attrs)
                onward = [x for k, x in enumerate(node.sources) if x and k not in skipped]
                reached.update(onward)
                nodes.update(parent for parent, _ in onward)
        return self.path.targets.keys() - reached

    def release(self) -> None:
        """Let go of the values that the visited nodes saved."""
        if self.deferred and (program := current_program()) is not None:
            program.released.update(self.path.wanted)
        for node in self.visited:
            node.inputs = None
            if len(node.outputs) > 1 or type(node.outputs[0]) is not Type:
                node.outputs = [type_of(out) for out in node.outputs]

    def _for_rules(self, value: Value) -> Value:
        """Take `value` off this tape, unless the backward pass itself is to be recorded on it."""
        if self.create_graph or not isinstance(value, Wrapper) or value.level < self.level:
            return value
        if value.level == self.level:
            return value.inner
        outer = copy.copy(value)
        outer.inner = self._for_rules(value.inner)
        return outer

    def read(self, node: Node) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the operands and results that the rule of `node` is to see, or their types."""
        if node.inputs is None:
            raise RuntimeError(
                "backward() has already run through this graph and let go of its values. "
                "Pass retain_graph=True to that call, or compute the result again."
            )
        self.visited.append(node)
        if not self.create_graph:
            out = node.outputs[0]
            if type(out) is CachedDerivative:
                return node.inputs, [out._replace(derivative=self._for_rules(out.derivative))]
            return node.inputs, node.outputs
        if self.level == BASE_TAPE and len(node.sources) == 1:
            cache_derivative(node)
        # What the node kept goes back on the tape. Plain loops, since this runs for every node.
        operands = [*node.inputs]
        for k, source in enumerate(node.sources):
            if source is not None and type(operands[k]) is not Type:
                operands[k] = Taped(operands[k], source, self.level)
        outputs = [*node.outputs]
        for k, out in enumerate(outputs):
            if type(out) not in _PLACEHOLDERS and out.dtype.kind in INEXACT_KINDS:
                outputs[k] = Taped(out, (node, k), self.level)
        return operands, outputs

    def _run_hooks(self, source: Source, cotangent: Any) -> Any:
        for hook in _hooks(source):
            given = _gradient(cotangent)
            with numpy_allocator():
                replacement = hook(wrap(given))
            if replacement is None:
                continue
            expected = type_of(given)
            if not isinstance(replacement, Tensor) or type_of(replacement.value) != expected:
                raise ShapeError(
                    f"A hook must return None or a {expected} tensor, not {replacement!r}."
                )
            cotangent = conjugate(self._for_rules(replacement.value))
        return cotangent

    def _defer(self, seeds: Sequence[Value]) -> dict[Source, Value]:
        """Leave `gradient` nodes: one up to each hook, newest first, and one for the rest."""
        roots = [y.source for y in self.outputs]
        seeds = [self._for_rules(seed) for seed in seeds]
        blocked = list(self.path.blocked)
        found = {}
        for node in reversed(self.path.wanted):
            for source in [(node, k) for k in node.slots or () if _hooks((node, k))]:
                (arrived,) = self._request(roots, seeds, [source], blocked)
                found[source] = self._run_hooks(source, arrived)
                kept = [k for k, root in enumerate(roots) if root != source]
                roots = [*(roots[k] for k in kept), source]
                seeds = [*(seeds[k] for k in kept), found[source]]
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
            taped = [Taped(_symbol(source), source, self.level) for source in sources]
            return [self._for_rules(value) for value in taped]

        results = GradientRequest(values(roots), seeds, values(targets), values(blocked)).defer()
        return results if self.create_graph else [prim.stop_gradient(result) for result in results]


def refuse_outside_history(outputs: Sequence[Taped], inputs: Sequence[Taped]) -> None:
    """Refuse a gradient that may need ops which the Program being recorded does not hold.

    An input that the Program does not use counts too: ops before the trace may have used it.
    """
    program = current_program()
    if program is None or not program.boundaries:
        return
    outside = {x.source[0] for x in inputs if type(x.inner) is Symbol and x.inner.node.op is None}
    ancestors = BackwardSlice([y.source for y in outputs]).ancestors
    for boundary in program.boundaries.intersection(ancestors):
        if outside - {boundary}:
            raise NotConcreteError(
                "This gradient may pass through ops that ran before the trace began"
            )


def _hooks(source: Source) -> list[Callable[[Tensor], Any]]:
    node, index = source
    return list(node.slots[index].hooks) if node.slots and index in node.slots else []


def _symbol(source: Source) -> Symbol:
    return source[0].outputs[source[1]]


# Only ever on a tape, and never run. It passes a cotangent to its first operand alone.
_depend = Elementwise("depend", doc="", kernel=lambda x, _: x, partials=[1, None])


def depending_on(value: Value, outputs: Sequence[Taped], level: int) -> Value:
    """Put `value` on the tape as depending on `outputs`, if only with a zero derivative."""
    if isinstance(value, Wrapper) and value.level > level:
        # A seed from a transform further in: the tape stays beneath that transform's wrapper.
        outer = copy.copy(value)
        outer.inner = depending_on(value.inner, outputs, level)
        return outer
    for output in outputs:
        source = None
        if type(value) is Taped and value.level == level:
            source = value.source
            value = value.inner
        types = [type_of(value), type_of(output)]
        value = record(_depend, types, {}, types[:1], (source, output.source), value, level)
    return value
