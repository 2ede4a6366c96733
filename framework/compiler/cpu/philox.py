"""The CPU's kernel for uniform draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from framework.compiler.cpu.calling_convention import (
    LaunchArguments,
    RecordReader,
    batch_offset,
    format_label,
    locate,
    part_count,
)
from framework.compiler.fusion.views import View
from framework.compiler.llvm.builder import Module
from framework.compiler.llvm.philox import philox_block
from framework.compiler.native.ops import DRAWS_PER_BLOCK
from prim.dtypes import float64, int64

# In instructions.
_BLOCK_WORK = 120
_WORK_PER_PART = 40_000


@dataclass(frozen=True)
class PhiloxKernel:
    """Each task is one block of one key."""

    batch_rank: int

    def emit(self, module: Module, name: str) -> None:
        record = RecordReader(module, name)
        b = record.builder
        tasks, blocks = record.integers(2)
        batch = record.integers(self.batch_rank)
        keys, out = record.pointer(), record.pointer()
        *strides, word_stride = record.integers(self.batch_rank + 1)
        with b.loop(*record.chunk(tasks)) as task:
            first = b.offset(keys, batch_offset(task.index // blocks, batch, strides), int64)
            key = [
                b.load(address, int64) for address in (first, b.offset(first, word_stride, int64))
            ]
            for k, draw in enumerate(philox_block(task.index % blocks, key)):
                b.store(draw, b.offset(out, task.index * DRAWS_PER_BLOCK + k, float64))


@dataclass
class PhiloxLaunch:
    """The operands and the results are those of a `philox` node."""

    operands: Sequence[View]
    results: Sequence[View]

    @property
    def kernel(self) -> PhiloxKernel:
        return PhiloxKernel(len(self.operands[0].shape) - 1)

    @property
    def views(self) -> list[View]:
        return [*self.operands, *self.results]

    @property
    def work(self) -> int:
        return self.results[0].size // DRAWS_PER_BLOCK * _BLOCK_WORK

    @property
    def label(self) -> str:
        return format_label("random bits {}", self.results[0].shape)

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        keys, out = self.views
        *batch, count = out.shape
        blocks = count // DRAWS_PER_BLOCK
        record = [math.prod(batch) * blocks, blocks, *batch, *locate(keys), *locate(out)]
        parts = part_count(threads, self.work // _WORK_PER_PART)
        return LaunchArguments(parts, [*record, *keys.strides])
