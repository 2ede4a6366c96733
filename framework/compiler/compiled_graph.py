"""Runs a graph on arrays, with code for each set of shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

from framework.calculus.gradient_op import expand_gradients
from framework.compiler.backend import EAGER_KERNELS_ENABLED, Backend, backend_for, host_backend
from framework.compiler.decisions import Explanation
from framework.compiler.options import Options, current_options
from framework.compiler.resizing import Planner
from framework.compiler.specialisation import Specialisation
from framework.core.cuda_driver import DEVICES
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from framework.core.placement import Array, as_array, device_among, on_place
from framework.core.places import CPU, Place
from framework.core.pruning import prune
from framework.core.replay import Replay, evaluate
from framework.core.symbol import GraphNode
from prim.dims import Size, as_size
from prim.operand import RECORDER, recording
from prim.shapes import Type, is_concrete
from prim.value import HasType

Extra = TypeVar("Extra")

# Many sets of shapes are kept, but few of those whose code holds much memory.
_SMALL_KEPT = 128
_LARGE_KEPT = 16
_SMALL_BYTES = 2 * 2**20
_DERIVED_KEPT = 16

_shape_and_dtype = attrgetter("shape", "dtype")


def interpret(graph: Graph, arrays: Sequence[Array], place: Place = CPU) -> list[Array]:
    """Run a graph the reference way: reverse mode, and one kernel for each op."""

    def apply_on_gpu(node: GraphNode, replay: Replay) -> list[Array]:
        # Constants too, or the host would compute from them, and round in its own way.
        return [on_place(result, place) for result in replay.apply(node)]

    visit = None if place == CPU else apply_on_gpu
    token = EAGER_KERNELS_ENABLED.set(False)
    try:
        with recording(None):
            return list(map(as_array, evaluate(expand_gradients(graph), arrays, visit=visit)))
    finally:
        EAGER_KERNELS_ENABLED.reset(token)


class CompiledGraph:
    """A graph ready to run. It may hold composites, `gradient` nodes and symbolic dimensions.

    Arguments have the inputs' dtypes, in any layout, and are never written to. A result may share
    memory with an argument or a constant, but no later call changes it. Threads may share one.

    Given a function in place of a graph, it calls that when the graph is first needed.
    """

    def __init__(self, graph: Graph | Callable[[], Graph]) -> None:
        self._graph = prune(graph) if isinstance(graph, Graph) else graph
        self._small: LRUCache[Hashable, Specialisation] = LRUCache(_SMALL_KEPT)
        self._large: LRUCache[Hashable, Specialisation] = LRUCache(_LARGE_KEPT)
        # The signature of the last call that succeeded, and its code.
        self._last: tuple[list[Hashable], Specialisation] | None = None
        self._derived: LRUCache[Hashable, tuple[CompiledGraph, Any]] = LRUCache(_DERIVED_KEPT)

    @property
    def graph(self) -> Graph:
        """The graph, without dead code."""
        graph = self._graph
        if not isinstance(graph, Graph):
            graph = self._graph = prune(graph())
        return graph

    def __call__(self, arrays: Sequence[Array], place: Place | None = None) -> list[Array]:
        """Run in `place`: by default on the GPU that holds some argument, or else on the CPU."""
        if RECORDER.get() is not None:
            with recording(None):
                return self(arrays, place)
        backend = _backend_for_call(arrays, place)
        signature = [current_options(), backend.target, *map(_shape_and_dtype, arrays)]
        if (last := self._last) is not None and last[0] == signature:
            return last[1](arrays, is_checked=True)
        specialisation = self._specialise(arrays, backend)
        results = specialisation(arrays)
        self._last = (signature, specialisation)
        return results

    def run_unchecked(self, arrays: Sequence[Array], place: Place | None = None) -> list[Array]:
        """Call, for a caller that gives arguments of the same types every time."""
        last = self._last
        settings = [current_options(), _backend_for_call(arrays, place).target]
        if last is None or last[0][:2] != settings or RECORDER.get() is not None:
            return self(arrays, place)
        return last[1](arrays, is_checked=True)

    def prepare(self, types: Sequence[HasType], place: Place = CPU) -> bool:
        """Compile now for arguments of these types. Say whether the passes have had to run."""
        with recording(None):
            self._specialise(types, backend_for(place))
        return self._planner.ran_passes

    def explain(self, arrays: Sequence[HasType], place: Place | None = None) -> Explanation:
        """Report how the graph runs for arguments of these shapes."""
        with recording(None):
            backend = _backend_for_call(arrays, place)
            return Explanation(self._specialise(arrays, backend).decisions())

    def derive(
        self, rule: Callable[..., tuple[Graph, Extra]], *settings: Hashable
    ) -> tuple[CompiledGraph, Extra]:
        """Compile the graph that `rule(self.graph, *settings)` returns, and keep it for next time.

        The rule's second result is kept and returned with it.
        """
        key = (rule, *settings)
        if (derived := self._derived.get(key)) is None:
            graph, extra = rule(self.graph, *settings)
            derived = self._derived.put(key, (CompiledGraph(graph), extra))
        return derived

    def with_sizes(self, sizes: Mapping[str, Size]) -> CompiledGraph:
        """Replace symbolic dimensions, for when this is an attribute of a node."""
        if all(is_concrete(x.shape) for x in self.graph.inputs):
            return self
        # A traced size must not outlive its tape in this cache.
        plain = frozenset((name, as_size(size)) for name, size in sizes.items())
        return self.derive(_with_sizes, plain)[0]

    def _specialise(self, arrays: Sequence[HasType], backend: Backend) -> Specialisation:
        options = current_options()
        key = (options, backend.target, *[array.shape for array in arrays])
        if found := self._small.get(key) or self._large.get(key):
            return found
        # Threads that race here each run the passes, but share the machine code.
        made = self._compile(arrays, options, backend)
        return (self._small if made.nbytes <= _SMALL_BYTES else self._large).put(key, made)

    def _compile(
        self, arrays: Sequence[HasType], options: Options, backend: Backend
    ) -> Specialisation:
        pairs = zip(arrays, self.graph.inputs, strict=True)
        types = [Type(array.shape, x.dtype) for array, x in pairs]
        return Specialisation(self._planner, types, options, backend)

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.graph)


def _backend_for_call(arrays: Sequence[Any], place: Place | None) -> Backend:
    if not DEVICES:
        return host_backend()
    return backend_for(place or device_among("A compiled graph", arrays))


def _with_sizes(graph: Graph, sizes: frozenset[tuple[str, Size]]) -> tuple[Graph, None]:
    return graph.with_sizes(dict(sizes)), None
