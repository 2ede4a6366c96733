"""Runs a graph on arrays, compiling it once for each set of shapes."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.compiler.cpu.llvm.target import current_target
from framework.compiler.cpu.loops import Plan, direct
from framework.compiler.decisions import Explanation, as_decisions
from framework.compiler.options import Options, current_options
from framework.compiler.pipeline import optimise
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.operand import RECORDER, recording
from prim.shapes import Type

_SHAPES_KEPT = 16


def interpret(graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The reference: reverse mode and one NumPy kernel for each op."""
    token = direct.ENABLED.set(False)
    try:
        with recording(None):
            return [np.asarray(result) for result in evaluate(expand_gradients(graph), arrays)]
    finally:
        direct.ENABLED.reset(token)


class _Specialised(NamedTuple):
    run: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    describe: Callable[[], Explanation]
    conditions: int


class CompiledGraph:
    """A graph ready to run. It may hold composites, `gradient` nodes and symbolic dimensions.

    Arguments have the inputs' dtypes, in any layout, and are never written to. A result may share
    memory with an argument or a constant, but no later call changes it. Threads may share one.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = prune(graph)
        self._by_shapes: LRUCache[Hashable, _Specialised] = LRUCache(_SHAPES_KEPT)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if RECORDER.get() is None:
            return self._run(arrays, current_options())
        with recording(None):
            return self._run(arrays, current_options())

    def explain(self, arrays: Sequence[np.ndarray]) -> Explanation:
        """How the graph runs for arguments like these."""
        with recording(None):
            return self._specialised(arrays, current_options()).describe()

    def _run(self, arrays: Sequence[np.ndarray], options: Options) -> list[np.ndarray]:
        run, _, conditions = self._specialised(arrays, options)
        results = run(arrays)
        if not conditions:
            return results
        if all(results[-conditions:]):
            return results[:-conditions]
        return self._run(arrays, options._replace(disabled=options.disabled | {"hoist"}))

    def _specialised(self, arrays: Sequence[np.ndarray], options: Options) -> _Specialised:
        key = (options, current_target(), *[array.shape for array in arrays])
        # Threads that race here each compile, but share the machine code, which is cached by its text.
        return self._by_shapes.get(key) or self._by_shapes.put(key, self._compile(arrays, options))

    def _compile(self, arrays: Sequence[np.ndarray], options: Options) -> _Specialised:
        types = [
            Type(array.shape, x.dtype) for array, x in zip(arrays, self.graph.inputs, strict=True)
        ]
        graph, account, conditions = optimise(self.graph, types, options)
        plan = Plan(graph)
        return _Specialised(
            plan, lambda: Explanation(as_decisions([*account, plan.describe()])), conditions
        )
