"""The base of the ops that hold graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.compiler import CompiledGraph
from framework.core.bodies import OpWithBodies
from framework.core.graph import Graph
from framework.core.replay import evaluate
from prim.op import Flags
from prim.operand import RECORDER, Attrs, Dispatcher, recording
from prim.registry import add_engine_node
from prim.value import Value

Runner: TypeAlias = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

# By name. Stored models refer to these ops, so their names and attributes are part of the file format.
GRAPH_OPS: dict[str, "GraphOp"] = {}


class GraphOp(OpWithBodies):
    """Compiled code calls its kernel, which compiles the graphs. Applied to arrays directly, it interprets them.

    Such an op has no samples to be checked from, so it is not registered. Its name is its global in its module.
    """

    multiple = True
    reentrant = True
    # Whether `vjp` accepts `Masked` cotangents, so that a branch not taken stays out of the gradient across the op.
    takes_masks = False

    def __init__(self, name: str) -> None:
        super().__init__(name, doc=type(self).__doc__ or "", kernel=self._kernel)
        GRAPH_OPS[name] = self
        add_engine_node(name)

    def execute(
        self, prepare: Callable[[Graph], Runner], arrays: list[np.ndarray], attrs: Attrs
    ) -> Sequence[Value]:
        """The results. `prepare` makes a graph callable."""
        raise NotImplementedError

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        if RECORDER.get() is not None or any(
            isinstance(operand, Dispatcher) for operand in operands
        ):
            return super().__call__(*operands, **attrs)
        return tuple(self.execute(_interpreted, [np.asarray(x) for x in operands], attrs))

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def has_jvp(self, attrs: Attrs) -> bool:
        """Whether forward mode can pass through every op in the graphs."""
        nodes = (
            node for graph in attrs.values() if isinstance(graph, Graph) for node in graph.nodes
        )
        return all(node.op.has_jvp(node.attrs) for node in nodes if isinstance(node.op, GraphOp))

    def __reduce__(self) -> Any:
        return self.name

    def _kernel(self, *arrays: Value, **attrs: Any) -> tuple[Value, ...]:
        with recording(None):
            return tuple(self.execute(_compiled, [np.asarray(x) for x in arrays], attrs))


def _interpreted(graph: Graph) -> Runner:
    return partial(evaluate, expand_gradients(graph))


def _compiled(graph: Graph) -> Runner:
    # Kept on the graph, so that the code lives exactly as long as it does.
    if "executable" not in vars(graph):
        vars(graph)["executable"] = CompiledGraph(graph)
    executable: CompiledGraph = vars(graph)["executable"]
    return lambda arrays: executable([np.asarray(x) for x in arrays])
