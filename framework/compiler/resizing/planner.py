"""Plans the two halves of compiling: the passes, and then what a backend makes of their graphs.

A backend weighs sizes in more ways than the passes do. With plans of its own, a size that needs
other loops does not need the passes again.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from framework.compiler.resizing.plans import Plans, Result
from framework.compiler.resizing.structure import split_parameters, with_parameters
from framework.compiler.resizing.template import Template, make_template
from framework.compiler.resizing.traced import Tape, as_count
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from prim.shapes import Type

Facts = TypeVar("Facts")
# Takes a graph and its inputs' types. Returns graphs for a backend, and plain data about them.
Passes: TypeAlias = Callable[[Graph, Sequence[Type]], tuple[Sequence[Graph], Facts]]

_STRUCTURES_NOTED = 1024
_STRUCTURES_PLANNED = 64
_ELEMENTS_HASHED = 1024


class PlannedGraph(NamedTuple):
    """A graph as a template and the values for it. All sizes of the template share `plans`."""

    template: Template
    slots: Sequence[Any]
    plans: defaultdict[Hashable, Plans]


def lower(
    function: Callable[..., Result], graph: Graph | PlannedGraph, *settings: Hashable
) -> Result:
    """Return `function(graph, *settings)`, which must be plain data."""
    if isinstance(graph, Graph):
        return function(graph, *settings)
    template, slots, plans = graph

    def trace(tape: Tape, stand_ins: list[Any]) -> Template:
        traced = template(stand_ins)
        return make_template(function(traced, *settings), tape, traced)

    return plans[function, *settings].result(
        slots, range(len(slots)), trace, lambda: function(template(slots), *settings)
    )


class _History(NamedTuple):
    """Hashes of a structure's first parameters, and the positions that have changed since."""

    first: Sequence[int]
    varying: frozenset[int] = frozenset()


# This only says what to trace, so hashes will do, and they keep nothing of a graph alive.
_histories: LRUCache[Hashable, _History] = LRUCache(_STRUCTURES_NOTED)
_plans: LRUCache[Hashable, Plans] = LRUCache(_STRUCTURES_PLANNED)


class Planner:
    """Runs passes over one graph. It shares plans with all graphs of the same structure."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._structure, self._parameters = split_parameters(graph)
        # Whether some size of this graph has found no plan.
        self.ran_passes = False

    def run(
        self, passes: Passes[Facts], types: Sequence[Type], settings: Hashable
    ) -> tuple[Sequence[Graph | PlannedGraph], Facts]:
        """Return `passes(graph, types)`. `settings` must name all else that this depends on."""
        inputs = [*self._parameters, *[as_count(size) for x in types for size in x.shape]]
        form = (self._structure, *[(x.ndim, x.dtype) for x in types])
        varying = _note_inputs((hash(form), len(inputs)), inputs)

        def run_passes(graph: Graph, types: Sequence[Type]) -> tuple[Sequence[Graph], Facts]:
            self.ran_passes = True
            return passes(graph, types)

        if not varying:
            return run_passes(self._graph, types)

        def trace(tape: Tape, stand_ins: list[Any]) -> Template:
            remaining = iter(stand_ins)
            source = with_parameters(self._graph, remaining)
            traced_types = [Type(tuple(islice(remaining, x.ndim)), x.dtype) for x in types]
            return _template_of_passes(*run_passes(source, traced_types), tape, source)

        plans = _plans.get((form, settings)) or _plans.put((form, settings), Plans())
        return plans.result(inputs, varying, trace, lambda: run_passes(self._graph, types))


def _template_of_passes(graphs: Sequence[Graph], facts: Any, tape: Tape, source: Graph) -> Template:
    """The graphs are left unbuilt, as a backend's plan for them will seldom need them."""
    fill_facts = make_template(facts, tape, source)
    blanks = [PlannedGraph(make_template(x, tape, source), (), defaultdict(Plans)) for x in graphs]
    return lambda slots: ([blank._replace(slots=slots) for blank in blanks], fill_facts(slots))


def _note_inputs(key: Hashable, inputs: Sequence[int | np.ndarray]) -> frozenset[int]:
    """Add to a structure's history, and return the positions that have ever changed."""
    hashes = [x if isinstance(x, int) else _sample_hash(x) for x in inputs]
    first, varying = _histories.get(key) or _History(hashes)
    varying |= {position for position, value in enumerate(hashes) if value != first[position]}
    return _histories.put(key, _History(first, varying)).varying


def _sample_hash(array: np.ndarray) -> int:
    sample = array.flat[:: 1 + array.size // _ELEMENTS_HASHED]
    return hash((array.shape, sample.tobytes()))
