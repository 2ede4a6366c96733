"""The passes, in order: specialise shapes, expand derivatives, simplify, cut out row tiles."""

from collections.abc import Callable, Sequence

from framework.calculus.gradient_op import expand_gradients, gradient
from framework.calculus.notes import Expansion
from framework.calculus.pullback_op import Pending
from framework.compiler.backend import host_backend
from framework.compiler.conditions import (
    ALL_PRECAUTIONS,
    NO_PRECAUTIONS,
    Precautions,
    Rewritten,
    Risk,
)
from framework.compiler.decisions import Decision
from framework.compiler.effects import is_observable
from framework.compiler.native import (
    BodyPasses,
    expand_small_determinants,
    lower_kernels,
    lower_loops,
)
from framework.compiler.native.device import restate_for_device
from framework.compiler.options import Options
from framework.compiler.passes.batches import split_batches
from framework.compiler.passes.contractions import reorder_products
from framework.compiler.passes.direction import Veto
from framework.compiler.passes.expansion import Expander
from framework.compiler.passes.factoring import factor_sums
from framework.compiler.passes.gradients import (
    defer_gradients,
    expand_derivatives,
)
from framework.compiler.passes.grids import flatten_grids
from framework.compiler.passes.inlining import Inliner
from framework.compiler.passes.markers import pending, replay_with_variables, unused_numbers
from framework.compiler.passes.quadratic_forms import expand_direction_batches
from framework.compiler.passes.reasons import GradientReason, TransformReason
from framework.compiler.passes.repeated_rows import multiply_rows_once
from framework.compiler.passes.sharing import share_markers
from framework.compiler.passes.simplify import Simplifier
from framework.compiler.passes.stacking import stack_products
from framework.compiler.passes.units import Survey, survey_graph
from framework.compiler.passes.verify import verify
from framework.compiler.tiles import cut_chunks, cut_row_tiles, mask_selections
from framework.core.bodies import OpWithBodies
from framework.core.graph import Graph
from framework.core.places import CPU, Place
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode
from prim.shapes import Type, type_of
from prim.value import Value


def optimise(
    graph: Graph,
    types: Sequence[Type],
    options: Options,
    taken: Precautions = NO_PRECAUTIONS,
    place: Place = CPU,
) -> Rewritten:
    """Specialise `graph` for inputs of these types, and run every pass that suits `place`."""
    pipeline = _Pipeline(graph, options, taken)
    pipeline.expand(types)
    pipeline.finish(place)
    return pipeline.result


def optimise_survey(
    graph: Graph, types: Sequence[Type], options: Options, place: Place
) -> tuple[Graph, Survey]:
    """Make the graph of primitives that finds units for the Taylor streams of `graph`."""
    pipeline = _Pipeline(graph, options, NO_PRECAUTIONS)
    pipeline.specialise(types)
    surveying, survey = pipeline.survey()
    # It has to be right the first time.
    return optimise(surveying, types, options, ALL_PRECAUTIONS, place).graph, survey


def expand_differentiably(graph: Graph, options: Options, taken: Precautions) -> Rewritten:
    """Expand the derivatives into primitives, of which a further gradient can be taken."""
    pipeline = _Pipeline(graph, options, taken)
    pipeline.specialise(list(map(type_of, graph.inputs)))
    pipeline.expand_derivatives()
    return pipeline.result


class _Pipeline:
    """A graph on its way through the passes. `is_body` says that a native loop will run it."""

    def __init__(
        self, graph: Graph, options: Options, taken: Precautions, is_body: bool = False
    ) -> None:
        self._is_body = is_body
        self.graph = graph
        self.decisions: list[Decision] = []
        self.risks: list[Risk] = []
        self._options = options
        self._taken = taken
        self._has_transforms = False
        self._lines = {node.line for node in graph.nodes}

    @property
    def result(self) -> Rewritten:
        return Rewritten(self.graph, self.decisions, self.risks)

    def expand(self, types: Sequence[Type]) -> Rewritten:
        """Run the first half, which leaves simplified primitives."""
        if any(n.op in (gradient, pending) or isinstance(n.op, Pending) for n in self.graph.nodes):
            self.specialise(types)
            self.expand_derivatives()
        self.simplify(types)
        self._reorder_products(self._final_graph)
        if self._may_reorder:
            self._advance("factoring sums", *factor_sums(self.graph, self._final_graph()))
        return self.result

    def finish(self, place: Place) -> Rewritten:
        """Run the second half, which restates the primitives for the backend."""
        is_native = self._is_on("native") and Risk.KERNEL not in self._taken.avoided
        if is_native:
            self._advance(
                "writing out determinants",
                *expand_small_determinants(self.graph, self._final_graph()),
            )
        if place == CPU:
            self._finish_for_host(is_native)
        else:
            self._finish_for_device(is_native)
        return self.result

    def _finish_for_device(self, is_native: bool) -> None:
        if is_native:
            self._advance("restating ops", *restate_for_device(self.graph, self._final_graph()))
        if self._is_on("reorder"):
            self._advance("stacking products", *stack_products(self.graph))

    def _finish_for_host(self, is_native: bool) -> None:
        backend = host_backend()
        self.cut_tiles()
        if is_native and self._is_on("chunks"):
            self._cut("cutting chunks", cut_chunks)
        if is_native:
            passes = BodyPasses(self._expand_body, self._finish_body, self._final_graph, backend)
            self._advance("lowering loops", *lower_loops(self.graph, passes, self._is_body))
            limits = backend.kernel_limits.in_loops if self._is_body else backend.kernel_limits
            self._advance(
                "lowering kernels", *lower_kernels(self.graph, limits, self._final_graph())
            )

    def _expand_body(self, body: Graph) -> Rewritten:
        pipeline = _Pipeline(body, self._options, NO_PRECAUTIONS, is_body=True)
        return pipeline.expand(list(map(type_of, body.inputs)))

    def _finish_body(self, body: Graph) -> Rewritten:
        return _Pipeline(body, self._options, NO_PRECAUTIONS, is_body=True).finish(CPU)

    def specialise(self, types: Sequence[Type]) -> None:
        """Fix the sizes, inline the transforms, and mark where derivatives start."""
        graph = self.graph
        into = self._new_graph()
        numbers = unused_numbers(graph)
        inliner = Inliner(into, numbers)
        visit = inliner if self._is_on("taylor") else None
        marked = rebuild(lambda *xs: replay_with_variables(graph, xs, numbers, visit), types, into)
        self._advance("specialising", marked, inliner.decisions)
        self._has_transforms = inliner.has_inlined
        if inliner.has_batches:
            expanded = expand_direction_batches(marked, self._new_graph, self._is_on("collapse"))
            self._advance("expanding batches of directions", *expanded)

    def expand_derivatives(self) -> None:
        veto = None
        if not self._is_on("taylor"):
            veto = Veto(GradientReason.TAYLOR_OFF)
        elif Risk.STREAM in self._taken.avoided:
            veto = Veto(GradientReason.OUT_OF_RANGE)
        self._lay_out_rows(for_gradients=veto is None)
        # Now every stream gains, and the backward pass too.
        self._reorder_products(self._new_graph)
        expanded = expand_derivatives(self.graph, self._expander(), veto)
        self._advance("expanding derivatives", *expanded)

    def survey(self) -> tuple[Graph, Survey]:
        self._lay_out_rows(for_gradients=True)
        deferred, _, _ = defer_gradients(self.graph, self._expander())
        return survey_graph(deferred, self._new_graph())

    def simplify(self, types: Sequence[Type]) -> None:
        graph = self.graph
        into = self._final_graph()
        visit = _inline_call if self._is_body else None
        self._advance("simplifying", rebuild(lambda *xs: Replay(graph, xs).run(visit), types, into))
        # A Program's notes also cover what these results do not need.
        notes = [note for note in into.notes if isinstance(note, Expansion)]
        self.decisions += [_as_decision(note) for note in notes if note.line in self._lines]

    def cut_tiles(self) -> None:
        if not self._is_on("tiles"):
            return
        backend = host_backend()
        self._advance(
            "masking selections", *mask_selections(self.graph, backend, self._final_graph())
        )
        self._cut("cutting row tiles", cut_row_tiles)

    def _cut(self, stage: str, cut: Callable[..., tuple[Graph, list[Decision]]]) -> None:
        hoist = self._is_on("hoist") and Risk.LATE_FACTOR not in self._taken.avoided
        # A hoisted graph may have to run again, which nobody must be able to see.
        hoist = hoist and not any(map(is_observable, self.graph.nodes))
        graph, decisions = cut(self.graph, hoist, host_backend())
        risks = [Risk.LATE_FACTOR] * (len(graph.outputs) - len(self.graph.outputs))
        self._advance(stage, graph, decisions, risks)

    def _lay_out_rows(self, for_gradients: bool) -> None:
        restates = for_gradients and self._is_on("simplify")
        if restates:
            self._advance("flattening grids", flatten_grids(self.graph))
        if self._has_transforms:
            self._advance("sharing markers", share_markers(self.graph, self._new_graph()))
        if restates:
            self._advance("splitting batches", *split_batches(self.graph))

    @property
    def _may_reorder(self) -> bool:
        return self._is_on("reorder") and Risk.ORDER not in self._taken.avoided

    def _reorder_products(self, new_graph: Callable[[], Graph]) -> None:
        if self._may_reorder:
            self._advance("splitting products", *multiply_rows_once(self.graph, new_graph()))
            self._advance("reordering products", *reorder_products(self.graph, new_graph))

    def _expander(self) -> Expander:
        return Expander(self._new_graph, self._is_on("collapse"), self._taken)

    def _is_on(self, name: str) -> bool:
        return name not in self._options.disabled

    def _new_graph(self) -> Graph:
        return Simplifier(self._is_on("simplify"))

    def _final_graph(self) -> Graph:
        return Simplifier(self._is_on("simplify"), final=True)

    def _advance(
        self,
        stage: str,
        graph: Graph,
        decisions: Sequence[Decision] = (),
        risks: Sequence[Risk] = (),
    ) -> None:
        if self._options.verify:
            verify(graph, self.graph, stage)
        self.graph = graph
        self.decisions += decisions
        self.risks += risks


def _inline_call(node: GraphNode, replay: Replay) -> list[Value] | None:
    """Replace a checkpoint or a custom derivative by its body, which a loop can then hold."""
    if not isinstance(node.op, OpWithBodies) or not node.op.is_call:
        return None
    operands = replay.operands(node)
    (body,) = node.op.bodies(list(map(type_of, operands)), replay.attrs(node))
    return Replay(expand_gradients(body.graph), operands).run(_inline_call)


def _as_decision(note: Expansion) -> Decision:
    reason = TransformReason.EXPANDED_AT_OP if note.op else TransformReason.EXPANDED
    facts = {"transform": note.transform, "cause": note.cause}
    return Decision(reason, note.op, note.line, facts)
