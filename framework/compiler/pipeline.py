"""The passes, in order: specialise shapes, expand derivatives, simplify, cut out row tiles."""

from collections.abc import Sequence

from framework.calculus.derivative_op import derivative
from framework.calculus.gradient_op import gradient
from framework.calculus.notes import Expansion
from framework.compiler.backend import backend_for
from framework.compiler.conditions import NO_PRECAUTIONS, Precautions, Rewritten, Risk
from framework.compiler.decisions import Decision
from framework.compiler.options import Options
from framework.compiler.passes.batches import split_batches
from framework.compiler.passes.curves import Inliner, expand_curves
from framework.compiler.passes.expansion import Expander
from framework.compiler.passes.gradients import (
    defer_gradients,
    expand_either_way,
    expand_in_reverse,
)
from framework.compiler.passes.grids import flatten_grids
from framework.compiler.passes.markers import replay_with_variables
from framework.compiler.passes.reasons import GradientReason, TransformReason
from framework.compiler.passes.simplify import Simplifier
from framework.compiler.passes.units import Survey, survey_graph
from framework.compiler.passes.verify import verify
from framework.compiler.tiles import Tiling, cut_row_tiles
from framework.core.graph import Graph
from framework.core.replay import evaluate
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode
from prim.shapes import Type, is_concrete


def optimise(
    graph: Graph, types: Sequence[Type], options: Options, taken: Precautions = NO_PRECAUTIONS
) -> Rewritten:
    """Specialise `graph` for inputs of these types, and run every pass over it."""
    pipeline = _Pipeline(graph, options, taken)
    if any(node.op in (gradient, derivative) for node in graph.nodes):
        pipeline.specialise(types)
        pipeline.expand_gradients()
    pipeline.simplify(types)
    pipeline.cut_tiles()
    return Rewritten(pipeline.graph, pipeline.decisions, pipeline.risks)


def optimise_survey(graph: Graph, types: Sequence[Type], options: Options) -> tuple[Graph, Survey]:
    """Make the graph of primitives that finds units for the Taylor streams of `graph`."""
    pipeline = _Pipeline(graph, options, NO_PRECAUTIONS)
    pipeline.specialise(types)
    surveying, survey = pipeline.survey()
    # It has to be right the first time.
    cautious = NO_PRECAUTIONS.avoiding(Risk.STREAM).avoiding(Risk.LATE_FACTOR)
    return optimise(surveying, types, options, cautious).graph, survey


class _Pipeline:
    """A graph on its way through the passes."""

    def __init__(self, graph: Graph, options: Options, taken: Precautions) -> None:
        self.graph = graph
        self.decisions: list[Decision] = []
        self.risks: list[Risk] = []
        self._options = options
        self._taken = taken
        self._lines = {node.line for node in graph.nodes}

    def specialise(self, types: Sequence[Type]) -> None:
        """Fix the sizes, mark the gradients' targets, and expand the forward derivatives."""
        graph = self.graph
        into = self._new_graph()
        inliner = Inliner(into)
        visit = inliner if self._is_on("taylor") else None
        marked = rebuild(lambda *inputs: replay_with_variables(graph, inputs, visit), types, into)
        self._advance("specialising", marked, inliner.decisions)
        if inliner.decisions:
            expanded = expand_curves(marked, self._expander())
            self._advance("expanding forward derivatives", *expanded)

    def expand_gradients(self) -> None:
        if not any(node.op is gradient for node in self.graph.nodes):
            return
        if not self._is_on("taylor"):
            expanded = expand_in_reverse(self.graph, GradientReason.TAYLOR_OFF)
        elif Risk.STREAM in self._taken.avoided:
            expanded = expand_in_reverse(self.graph, GradientReason.OUT_OF_RANGE)
        elif culprit := _sized_by_data(self.graph):
            expanded = expand_in_reverse(self.graph, GradientReason.SIZE_FROM_DATA, culprit)
        else:
            self._lay_out_rows()
            expanded = expand_either_way(self.graph, self._expander())
        self._advance("expanding gradients", *expanded)

    def survey(self) -> tuple[Graph, Survey]:
        self._lay_out_rows()
        deferred, _, _ = defer_gradients(self.graph, self._expander())
        return survey_graph(deferred, self._new_graph())

    def simplify(self, types: Sequence[Type]) -> None:
        graph = self.graph
        into = Simplifier(self._is_on("simplify"), final=True)
        self._advance("simplifying", rebuild(lambda *inputs: evaluate(graph, inputs), types, into))
        # A Program's notes also cover what these results do not need.
        notes = [note for note in into.notes if isinstance(note, Expansion)]
        self.decisions += [_as_decision(note) for note in notes if note.line in self._lines]

    def cut_tiles(self) -> None:
        if not self._is_on("tiles"):
            return
        if culprit := _sized_by_data(self.graph):
            self.decisions.append(Tiling.SIZE_FROM_DATA.about(culprit))
        else:
            hoist = self._is_on("hoist") and Risk.LATE_FACTOR not in self._taken.avoided
            tiled, decisions = cut_row_tiles(self.graph, hoist, backend_for())
            risks = [Risk.LATE_FACTOR] * (len(tiled.outputs) - len(self.graph.outputs))
            self._advance("cutting row tiles", tiled, decisions, risks)

    def _lay_out_rows(self) -> None:
        if self._is_on("simplify"):
            self._advance("laying points out as rows", *split_batches(flatten_grids(self.graph)))

    def _expander(self) -> Expander:
        return Expander(self._new_graph, self._is_on("collapse"), self._taken)

    def _is_on(self, name: str) -> bool:
        return name not in self._options.disabled

    def _new_graph(self) -> Graph:
        return Simplifier(self._is_on("simplify"))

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


def _sized_by_data(graph: Graph) -> GraphNode | None:
    """Find the first node with a result whose size depends on data, as that of `nonzero` does."""
    for node in graph.nodes:
        if not all(is_concrete(out.shape) for out in node.outputs):
            return node
    return None


def _as_decision(note: Expansion) -> Decision:
    reason = TransformReason.EXPANDED_AT_OP if note.op else TransformReason.EXPANDED
    facts = {"transform": note.transform, "cause": note.cause}
    return Decision(reason, note.op, note.line, facts)
