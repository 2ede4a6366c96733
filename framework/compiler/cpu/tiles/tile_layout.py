"""Where a tile kernel keeps its values."""

from collections.abc import Iterator

import numpy as np

from framework.compiler.cpu.scratch import CACHE_LINE, whole_lines
from framework.compiler.cpu.tiles.linking import LinkedStep, link
from framework.compiler.cpu.tiles.microkernels import Contraction, TileShape
from framework.compiler.cpu.tiles.ordering import FeatureLoop, TileTask, order_tasks
from framework.compiler.cpu.tiles.panels import PanelContraction, choose_contraction
from framework.compiler.fusion.liveness import Footprint, plan_scratch
from framework.compiler.tiles.region import SUMS, Region, StepKind


class TileLayout:
    """A region's tasks, and the memory that they work in.

    All threads read one block of uniform operands. Each thread has a workspace, which holds one
    tile's values and then the running sums. A value is `width` runs of `tile.rows` elements.

    Attributes:
        arrays: The steps that read or write an array with rows.
        uniforms: The byte at which each uniform operand starts in their block.
        offsets: The byte at which each value, or each sum's running sums, starts in a workspace.
        sums: The index of the first running sum of each step that sums over rows.
        clock: The byte at which a workspace keeps the profiler's clock.
    """

    def __init__(self, region: Region, tile: TileShape) -> None:
        steps = link(region)
        self.tile = tile
        self.tasks = order_tasks(steps)
        self.arrays = [step for step in steps if step.kind in (StepKind.LOAD, StepKind.STORE)]
        self._contractions: dict[tuple[int, int, int], Contraction | PanelContraction] = {}

        self.uniforms: dict[LinkedStep, int] = {}
        self.uniform_bytes = 0
        for step in steps:
            if step.kind is StepKind.UNIFORM:
                self.uniforms[step] = self.uniform_bytes
                self.uniform_bytes += whole_lines(step.width * step.dtype.itemsize)

        uses = [use for task in self.tasks for use in _uses(task)]
        self.offsets, self.value_bytes = plan_scratch(uses, self._footprint)
        for step in steps:
            if step.kind is StepKind.SLICE:
                skipped = step.attrs["start"] * self.feature_bytes(step)
                self.offsets[step] = self.offsets[step.operands[0]] + skipped

        self.sums: dict[LinkedStep, int] = {}
        self.sum_count = 0
        for step in steps:
            if step.kind in SUMS:
                self.sums[step] = self.sum_count
                self.offsets[step] = self.value_bytes + self.sum_count * tile.dtype.itemsize
                # Whole lines in any dtype, and so whole vectors.
                self.sum_count += whole_lines(self._count_running_sums(step))
        self.clock = self.value_bytes + self.sum_count * tile.dtype.itemsize
        self.workspace_bytes = self.clock + CACHE_LINE

    def start(self, step: LinkedStep) -> int:
        """Return the byte at which a value starts, among the uniforms or else in a workspace."""
        return self.uniforms[step] if step.kind is StepKind.UNIFORM else self.offsets[step]

    def feature_bytes(self, step: LinkedStep) -> int:
        return self.tile.rows * step.dtype.itemsize

    def contraction(self, step: LinkedStep) -> Contraction | PanelContraction:
        sizes = (step.operands[0].width, step.operands[1].width, len(step.operands) // 2)
        if sizes not in self._contractions:
            self._contractions[sizes] = choose_contraction(self.tile, *sizes)
        return self._contractions[sizes]

    def running_sums(self, step: LinkedStep) -> tuple[np.ndarray, int]:
        """Return where the running sums of each element of a sum start, and how many each has."""
        if step.kind is StepKind.TOTAL:
            return self.sums[step] + np.arange(step.width) * self.tile.lanes, self.tile.lanes
        elements = self.contraction(step).elements
        (used,) = np.nonzero(elements >= 0)
        starts = np.empty_like(used)
        starts[elements[used]] = used
        return self.sums[step] + starts, 1

    def _count_running_sums(self, step: LinkedStep) -> int:
        if step.kind is StepKind.TOTAL:
            return step.width * self.tile.lanes
        return len(self.contraction(step).elements)

    def _footprint(self, step: LinkedStep) -> Footprint:
        # An odd number of lines, so that the values of one loop fall into different cache sets.
        nbytes = whole_lines(step.width * self.feature_bytes(step)) | CACHE_LINE
        # A loop may overwrite an operand, which is safe only if their elements coincide.
        return Footprint(nbytes, layout=(step.width, step.dtype.itemsize))


def _uses(task: TileTask) -> Iterator[list[LinkedStep]]:
    """Yield the values that are in use together at each point of a task."""
    if not isinstance(task, FeatureLoop):
        has_room = task.kind not in (StepKind.SLICE, StepKind.STORE, StepKind.CONTRACT)
        operands = [_owner(x) for x in task.operands if x.kind is not StepKind.UNIFORM]
        yield [task, *operands] if has_room else operands
        return
    # A loop reads each element once, so a result may take the room of an operand already read.
    for step in task.body:
        if step in task.stored or (step in task.reads and step.kind is not StepKind.UNIFORM):
            yield [_owner(step)]
    # But a slice is read at other positions than the loop writes, so it lives to the end.
    yield [_owner(x) for x in task.body if x in task.reads and x.kind is StepKind.SLICE]


def _owner(step: LinkedStep) -> LinkedStep:
    """Return the value whose memory a step's result lies in."""
    while step.kind is StepKind.SLICE:
        step = step.operands[0]
    return step
