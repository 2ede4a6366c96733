"""Runs a graph on arrays."""

from collections.abc import Sequence

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.core.graph import Graph, evaluate
from prim.operand import recording


def interpret(graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The reference: reverse mode and one NumPy kernel for each op."""
    with recording(None):
        return [np.asarray(result) for result in evaluate(expand_gradients(graph), arrays)]


class Executable:
    """A graph ready to run. It may hold composites, `gradient` nodes and symbolic dimensions.

    Arguments have the inputs' dtypes, in any layout, and are never written to. A result may share
    memory with an argument or a constant, but no later call changes it. Threads may share one.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = expand_gradients(graph)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return interpret(self._graph, arrays)

    def explain(self, arrays: Sequence[np.ndarray]) -> str:
        """How the graph runs for arguments like these."""
        return f"{len(self._graph.nodes)} ops run with NumPy."
