"""A graph compiled for one set of shapes, on one GPU."""

from collections.abc import Sequence
from typing import Any

from framework.compiler.cuda.products import Product
from framework.compiler.cuda.reasons import OnDevice
from framework.compiler.cuda.routine import Routine
from framework.compiler.cuda.schedule import Schedule
from framework.compiler.cuda.stages import EagerCall, Replay
from framework.compiler.decisions import Decision, list_launches
from framework.compiler.fusion.op_calls import check_arguments
from framework.core.device_array import dense
from framework.core.graph import Graph
from framework.core.placement import on_place
from framework.core.places import CUDAPlace


class CUDAExecutable:
    """CUDA graphs for a graph whose inputs have concrete shapes. See `backend.Executable`.

    An argument that is on the host, as a learning rate is, is uploaded.
    """

    def __init__(self, graph: Graph, place: CUDAPlace, conditions: int) -> None:
        self._place = place
        schedule = Schedule(graph)
        self._types = [(buffer.shape, buffer.dtype) for buffer in schedule.inputs]
        self._routine = Routine(schedule, place, conditions, replayed=True)
        self._replays = [stage for stage in self._routine.stages if isinstance(stage, Replay)]
        self._scratch_bytes = max((stage.scratch_bytes for stage in self._replays), default=0)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        check_arguments(arguments, self._types)
        return self.run(arguments)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        return self._routine([dense(on_place(x, self._place)) for x in arguments])

    @property
    def nbytes(self) -> int:
        return self._scratch_bytes + self._routine.constant_bytes

    def decisions(self) -> list[Decision]:
        """List the launches, and what each op outside the CUDA graphs runs as."""
        steps = [step for stage in self._replays for step in stage.steps]
        products = sum(isinstance(step, Product) for step in steps)
        summary = OnDevice.SUMMARY.about(
            place=self._place,
            launches=len(steps) - products,
            products=products,
            graphs=len(self._replays),
            scratch_bytes=self._scratch_bytes,
        )
        calls = [stage.call for stage in self._routine.stages if isinstance(stage, EagerCall)]
        explained = [decision for call in calls for decision in call.explain(self._place)]
        return [summary._replace(inside=list_launches(step.label for step in steps)), *explained]
