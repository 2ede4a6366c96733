"""The base of the ops that hold graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

from framework.calculus.gradient_op import expand_gradients
from framework.compiler import CompiledGraph
from framework.core.bodies import OpWithBodies
from framework.core.device_array import DeviceArray
from framework.core.graph import Graph, trace
from framework.core.placement import Array, as_array, device_among, on_place
from framework.core.places import CPU
from framework.core.replay import evaluate
from framework.core.rewriting import map_nodes
from prim.op import Flags
from prim.operand import RECORDER, Attrs, Dispatcher, recording
from prim.registry import add_engine_node
from prim.shapes import Type
from prim.value import Value

Runner: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
# Makes a graph callable, by compiling it or by interpreting it.
Prepare: TypeAlias = Callable[[Graph], Runner]

# Each body's code lives exactly as long as the body does.
_COMPILED: WeakKeyDictionary[Graph, CompiledGraph] = WeakKeyDictionary()


class GraphOp(OpWithBodies):
    """An op whose kernel compiles its graphs. Applied to arrays directly, it interprets them.

    Such an op has no samples to be checked from, so it is not registered. Stored models refer to
    it, so its name and attributes are part of the file format. The name is also that of its global
    in its module, by which it is pickled.
    """

    multiple = True
    reentrant = True

    def __init__(self, name: str) -> None:
        super().__init__(name, doc=type(self).__doc__ or "", kernel=self._kernel)
        add_engine_node(name)

    def execute(self, prepare: Prepare, arrays: list[Array], attrs: Attrs) -> Sequence[Array]:
        """Compute the results, running each graph through `prepare`."""
        raise NotImplementedError

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        if RECORDER.get() is not None or any(map(_has_engine, operands)):
            return super().__call__(*operands, **attrs)
        return self._execute_in_one_place(_interpreted, operands, attrs)

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True,) * len(wanted), False

    def has_jvp(self, attrs: Attrs) -> bool:
        """Say whether forward mode can pass through every op in the graphs."""
        graphs = [value for value in attrs.values() if isinstance(value, Graph)]
        nodes = (node for graph in graphs for node in graph.nodes)
        return all(node.op.has_jvp(node.attrs) for node in nodes if isinstance(node.op, GraphOp))

    def __reduce__(self) -> Any:
        return self.name

    def _kernel(self, *arrays: Value, **attrs: Any) -> tuple[Value, ...]:
        with recording(None):
            return self._execute_in_one_place(_compiled, arrays, attrs)

    def _execute_in_one_place(
        self, prepare: Prepare, operands: Sequence[Any], attrs: Attrs
    ) -> tuple[Value, ...]:
        place = device_among(self.name, operands)
        results = self.execute(prepare, [on_place(x, place) for x in operands], attrs)
        return tuple(results if place == CPU else (on_place(x, place) for x in results))


def _has_engine(operand: Any) -> bool:
    return isinstance(operand, Dispatcher) and type(operand) is not DeviceArray


def trace_body(function: Callable[..., Sequence[Value]], types: Sequence[Type]) -> Graph:
    """Trace a body that a rule builds. Its own ops get the user's line of the op being derived."""
    body = Graph()
    body.line = getattr(RECORDER.get(), "line", None)
    return trace(function, types, body)


def _interpreted(graph: Graph) -> Runner:
    return cast(Runner, partial(evaluate, expand_gradients(graph)))


def _compiled(graph: Graph) -> Runner:
    compiled = _COMPILED.get(graph)
    if compiled is None:
        # A copy, because the original's symbols refer to the key and would keep it alive.
        compiled = _COMPILED[graph] = CompiledGraph(map_nodes(graph, lambda node, replay: None))
    return lambda arrays: compiled(list(map(as_array, arrays)))
