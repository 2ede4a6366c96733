"""A user's function of residuals as a function of the parameter vector, with its derivatives."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

import prim
from framework.calculus.graph_rules import vjp_graph
from framework.compiler import CompiledGraph
from framework.compiler.conditions import ALL_PRECAUTIONS, NO_PRECAUTIONS, Precautions
from framework.compiler.options import current_options
from framework.compiler.pipeline import expand_differentiably
from framework.core.collector import collector_paused
from framework.core.graph import Graph, trace
from framework.core.lru_cache import LRUCache
from framework.core.places import CPU
from framework.core.replay import evaluate
from framework.core.tensor import Tensor
from framework.optimizer.least_squares.cones import size_of
from framework.optimizer.least_squares.jacobian import Jacobian, JacobianPlan
from framework.optimizer.least_squares.recording import (
    Recording,
    constants_of,
    record,
    with_constants_as_inputs,
)
from framework.optimizer.least_squares.subspace import Subspace
from framework.optimizer.objective import ParameterVector, flatten
from prim.dtypes import float64
from prim.layout import astype, reshaped
from prim.shapes import type_of
from prim.value import Value

# A constant with more elements is taken for data from the start.
_SMALL = 16


class _Code:
    """What is compiled for a graph whose first `count` inputs are the parameters.

    The constants at the `lifted` positions are its last inputs.
    """

    def __init__(self, graph: Graph, count: int, lifted: Sequence[int]) -> None:
        self._count = count
        source = with_constants_as_inputs(graph, lifted)
        self._types = list(map(type_of, source.inputs))
        # A copy, so that the recorder and its tensors can go.
        self._graph = trace(lambda *inputs: evaluate(source, inputs), self._types)
        self._plans: dict[Precautions, JacobianPlan] = {}
        self.forward = CompiledGraph(trace(self._joined, self._types))

    @cached_property
    def backward(self) -> CompiledGraph:
        """The graph from the inputs, and a vector, to the vector's product with the Jacobian."""
        wanted = tuple(k < self._count for k in range(len(self._types)))
        return CompiledGraph(vjp_graph(self.forward.graph, self._types, (True,), wanted))

    def plan(self, taken: Precautions) -> JacobianPlan:
        if taken not in self._plans:
            with collector_paused():
                expanded = expand_differentiably(self._graph, current_options(), taken)
                self._plans[taken] = JacobianPlan(expanded, self._count)
        return self._plans[taken]

    def _joined(self, *inputs: Value) -> list[Value]:
        outputs = evaluate(self._graph, inputs)
        flat = [reshaped(astype(x, float64), (size_of(x),)) for x in outputs]
        return [prim.concat(*flat, axis=0)]


_CODE: LRUCache[Hashable, _Code] = LRUCache(8)


class Residuals(ParameterVector):
    """The residuals for one step, as a float64 vector. They are computed on the host.

    The function finds other tensors as they were when this was made, so random points are drawn
    once a step. `commit()` makes its changes to them.

    Attributes:
        built_in: For each of the function's constants, its bytes in hexadecimal if the code relies
            on them, or else "". One that differs from the last step's is an input from now on, as
            the weight of a term should be. That can change the rounding, so it is saved state.
    """

    def __init__(
        self, function: Callable[[], Any], params: Sequence[Tensor], built_in: Sequence[str] = ()
    ) -> None:
        super().__init__(params)
        self._function = function
        recording = record(function, params, {})
        self.built_in = list(built_in)
        self._adopt(recording)
        self._frozen = recording.written
        self._is_pinned = recording.pinned_at is not None
        self._recorded_at = self.accepted
        self.size = sum(map(size_of, recording.graph.outputs))
        self.dtype = np.result_type(*(x.dtype for x in recording.graph.outputs))
        self.commit = recording.commit
        if self._is_pinned:
            warnings.warn(
                f"LevenbergMarquardt: at {recording.pinned_at}, Python reads a value that depends "
                "on the parameters. So the function runs again for every evaluation, which is "
                "slow. To log the loss, use callback=.",
                stacklevel=3,
            )

    def __call__(self, point: np.ndarray) -> np.ndarray:
        self.evaluations += 1
        arguments = self._arguments(point)
        return np.asarray(self._code.forward(arguments, CPU)[0])

    def jacobian(self, point: np.ndarray, subspace: Subspace) -> Jacobian:
        """Linearise at `point`: in Taylor mode, unless that would leave the range of the dtype."""
        arguments = self._arguments(point)
        plan = self._code.plan(NO_PRECAUTIONS)
        if plan.is_constant:
            raise RuntimeError(
                "LevenbergMarquardt.step: no residual has a gradient in the parameters. The "
                "function must compute them itself, detach none, and use create_graph=True."
            )
        found = plan.at(arguments, subspace)
        found = found or self._code.plan(ALL_PRECAUTIONS).at(arguments, subspace)
        assert found is not None
        return found

    def pullback(self, point: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Make the function that multiplies a vector by the Jacobian at `point`, from the left."""
        arguments = self._arguments(point)
        code = self._code
        return lambda vector: flatten(code.backward([*arguments, vector], CPU))

    def _arguments(self, point: np.ndarray) -> list[np.ndarray]:
        if self._is_pinned and point is not self._recorded_at:
            self.load(point)
            recording = record(self._function, self.params, self._frozen)
            if (size := sum(map(size_of, recording.graph.outputs))) != self.size:
                raise ValueError(
                    f"LevenbergMarquardt.step: there were {self.size} residuals, and now there "
                    f"are {size}. Keep their number fixed within a step, as fw.where does."
                )
            self._adopt(recording)
            self._recorded_at = point
        return [*self.split(point), *self._data]

    def _adopt(self, recording: Recording) -> None:
        """Find or make the code for a recording, and keep its inputs after the parameters."""
        graph = recording.graph
        constants = [symbol.node.attrs["value"] for symbol in constants_of(graph)]
        now = [x.tobytes().hex() if x.size <= _SMALL else "" for x in constants]
        before = self.built_in if len(self.built_in) == len(now) else now
        self.built_in = [new if new == old else "" for new, old in zip(now, before, strict=True)]
        lifted = [k for k, digits in enumerate(self.built_in) if not digits]
        count = len(self.params)
        structure = with_constants_as_inputs(graph, lifted).fingerprint()
        key = (structure, count, current_options())
        self._code = _CODE.get(key) or _CODE.put(key, _Code(graph, count, lifted))
        self._data = [*recording.data, *(constants[k] for k in lifted)]
