"""Generates the native function with which a thread takes shares of the rows through a region.

The row count is an argument and every constant an input, so the code serves any batch size.
"""

from collections.abc import Sequence

import numpy as np

from framework.compiler.cpu.llvm.builder import POINTER, Builder, Module, Register
from framework.compiler.cpu.llvm.lowering import cast, lower
from framework.compiler.cpu.tiles.instructions import Instruction
from framework.compiler.cpu.tiles.memory import Scratch, aligned
from framework.compiler.cpu.tiles.products import VECTORS, Contraction, Tile, product
from framework.compiler.cpu.tiles.schedule import Loop, Task
from framework.compiler.tiles.region import SUMS, StepKind
from prim.dtypes import float64, int64, uint8

ENTRY = "run_tiles"
# The slots of the argument record. The arrays with rows follow, in the order of `Emitter.arrays`.
ROWS, WORKSPACE, STRIDE, UNIFORMS, TOTALS, SHARES, BOUNDS, NEXT_SHARE, ARRAYS = range(9)
# Sums move into float64 totals after this many tiles, so that their error does not grow with the batch.
_TILES_PER_FLUSH = 64
# The pairs of one contraction call must stay in the second-level cache while it sweeps over them.
_CONTRACTION_BYTES = 256 * 1024


class Emitter:
    """A thread's workspace holds the tile's scratch, then the running sums. Each share has its own totals."""

    def __init__(self, steps: Sequence[Instruction], tasks: list[Task], tile: Tile) -> None:
        self.tasks, self.tile, self.module = tasks, tile, Module()
        self.scratch = Scratch(tasks, tile.rows)
        self.arrays = [step for step in steps if step.kind in (StepKind.LOAD, StepKind.STORE)]
        self.uniforms: dict[Instruction, int] = {}
        self.uniform_bytes = 0
        for step in steps:
            if step.kind is StepKind.UNIFORM:
                self.uniforms[step] = self.uniform_bytes
                self.uniform_bytes += aligned(step.width * step.dtype.itemsize)
        self._contractions: dict[tuple[int, int], Contraction] = {}
        self.sums: dict[Instruction, int] = {}
        # For each result that is a sum, which of its elements each running sum belongs to, or -1.
        self.positions = {step: self._positions(step) for step in steps if step.kind in SUMS}
        self.sum_count = 0
        for step, positions in self.positions.items():
            self.sums[step] = self.sum_count
            self.sum_count += aligned(len(positions))
        self.workspace_bytes = self.scratch.size + self.sum_count * tile.dtype.itemsize

    def text(self) -> str:
        """The module."""
        b = self.module.function(ENTRY, [POINTER, int64, int64])
        record, part, _ = b.arguments
        workspace = b.offset(b.field(record, WORKSPACE), part * b.field(record, STRIDE, int64))
        self._zero(
            b, b.offset(workspace, self.scratch.size), self.workspace_bytes - self.scratch.size
        )
        shares = b.field(record, SHARES, int64)
        with b.loop(0, shares, carried=[part]) as turn:
            (share,) = turn.next = list(turn.values)
            with b.when(share < shares, turn.next):
                self._share(b, record, workspace, share)
                turn.next[0] = b.take_number(b.offset(record, NEXT_SHARE, int64))
        return str(self.module)

    def _share(self, b: Builder, record: Register, workspace: Register, share: Register) -> None:
        rows, tile_rows = b.field(record, ROWS, int64), self.tile.rows
        first, stop = (
            b.field(b.offset(b.field(record, BOUNDS), share, int64), k, int64) for k in range(2)
        )
        totals = b.offset(b.field(record, TOTALS), share * self.sum_count, float64)
        self._zero(b, totals, self.sum_count * float64.itemsize)
        with b.loop(first, stop, _TILES_PER_FLUSH) as run:
            with b.loop(run.index, b.minimum(run.index + _TILES_PER_FLUSH, stop)) as each:
                row = each.index * tile_rows
                frame = workspace, b.field(record, UNIFORMS), b.minimum(rows - row, tile_rows)
                for task in self.tasks:
                    if isinstance(task, Loop):
                        b.call(self._loop(task), *frame)
                    elif task.kind in (StepKind.LOAD, StepKind.STORE):
                        array = b.field(record, ARRAYS + self.arrays.index(task))
                        self._transfer(
                            b,
                            task,
                            b.offset(array, row * task.width, task.dtype),
                            workspace,
                            frame[2],
                        )
                    else:
                        self._step(b, task, *frame)
            self._flush(b, workspace, totals)

    def _positions(self, step: Instruction) -> np.ndarray:
        if step.kind is StepKind.TOTAL:
            return np.arange(step.width).repeat(self.tile.lanes)
        return self._contraction(step).positions

    def _contraction(self, step: Instruction) -> Contraction:
        widths = step.operands[0].width, step.operands[1].width
        if widths not in self._contractions:
            self._contractions[widths] = Contraction(self.tile, *widths)
        return self._contractions[widths]

    def _place(self, b: Builder, workspace: Register, step: Instruction) -> Register:
        if step.kind in SUMS:
            return b.offset(workspace, self.scratch.size + self.sums[step] * step.dtype.itemsize)
        return b.offset(workspace, self.scratch.offset[step])

    def _step(
        self,
        b: Builder,
        step: Instruction,
        workspace: Register,
        uniforms: Register,
        valid: Register,
    ) -> None:
        if step.kind is StepKind.PRODUCT:
            x, weights = step.operands
            places = self._place(b, workspace, x), b.offset(uniforms, self.uniforms[weights])
            b.call(
                product(self.module, self.tile, x.width, step.width),
                *places,
                self._place(b, workspace, step),
            )
        elif step.kind is StepKind.CONTRACT:
            self._contract(b, step, workspace, valid)
        elif step.kind is StepKind.REDUCE:
            self._reduce(b, step, workspace)
        elif step.kind is StepKind.CUMSUM:
            self._cumsum(b, step, workspace)
        elif step.kind is StepKind.GATHER:
            self._gather(b, step, workspace, uniforms)
        elif step.kind is StepKind.SCATTER_ADD:
            self._scatter_add(b, step, workspace, uniforms)
        elif step.kind is StepKind.PICK:
            self._pick(b, step, workspace)
        elif step.kind is StepKind.JOIN:
            out, feature_bytes = (
                self._place(b, workspace, step),
                self.tile.rows * step.dtype.itemsize,
            )
            if sum(x.width for x in step.operands) < step.width:
                self._zero(b, out, step.width * feature_bytes)
            for x, at in zip(step.operands, step.attrs["starts"], strict=True):
                b.call(
                    self._copier(),
                    self._place(b, workspace, x),
                    b.offset(out, at * feature_bytes),
                    x.width * feature_bytes,
                )

    def _loop(self, loop: Loop) -> str:
        name, lanes = f"loop_{len(self.module.functions)}", self.tile.lanes
        b = self.module.function(name, [POINTER, POINTER, int64], "noinline")
        workspace, uniforms, valid = b.arguments
        with b.loop(0, loop.width) as feature, b.loop(0, self.tile.rows, lanes) as row:
            element = feature.index * self.tile.rows + row.index

            def place(step: Instruction) -> Register:
                # The moving part first, so that every value of a dtype shares one address register.
                moved = b.offset(
                    workspace, element if step.width == loop.width else row.index, step.dtype
                )
                return b.offset(moved, self.scratch.offset[step])

            values: dict[Instruction, Register] = {}
            for step in loop.body:
                if step.kind is StepKind.UNIFORM:
                    at = b.offset(uniforms, feature.index if step.width > 1 else 0, step.dtype)
                    values[step] = b.splat(
                        b.load(b.offset(at, self.uniforms[step]), step.dtype), lanes
                    )
                elif step in loop.reads:
                    values[step] = b.load(place(step), step.dtype, lanes)
                elif step.kind is StepKind.TOTAL:
                    first, *rest = (values[x] for x in step.operands)
                    real = b.select(b.first_lanes(valid - row.index, lanes), sum(rest, first), 0)
                    at = b.offset(
                        self._place(b, workspace, step), feature.index * lanes, step.dtype
                    )
                    b.store(b.load(at, step.dtype, lanes) + real, at)
                else:
                    assert step.op is not None
                    values[step] = lower(b, step.op, [values[x] for x in step.operands], step.attrs)
                    if step in loop.stored:
                        b.store(values[step], place(step))
        return name

    def _transfer(
        self, b: Builder, step: Instruction, array: Register, workspace: Register, valid: Register
    ) -> None:
        """Transpose between a row-major array and the tile. Padding repeats the last real row."""
        loading = step.kind is StepKind.LOAD
        tile = self._place(b, workspace, step if loading else step.operands[0])
        with b.loop(0, self.tile.rows if loading else valid) as row:
            line = b.offset(array, b.minimum(row.index, valid - 1) * step.width, step.dtype)
            with b.loop(0, step.width) as feature:
                outside = b.offset(line, feature.index, step.dtype)
                inside = b.offset(tile, feature.index * self.tile.rows + row.index, step.dtype)
                source, destination = (outside, inside) if loading else (inside, outside)
                b.store(b.load(source, step.dtype), destination)

    def _contract(
        self, b: Builder, step: Instruction, workspace: Register, valid: Register
    ) -> None:
        with b.when(valid < self.tile.rows, rare=True):
            for x in dict.fromkeys(step.operands):
                b.call(self._padding_clearer(), self._place(b, workspace, x), x.width, valid)
        table = b.table([self.scratch.offset[x] for x in step.operands])
        pair_bytes = (
            (step.operands[0].width + step.operands[1].width) * self.tile.rows * step.dtype.itemsize
        )
        pairs, most = len(step.operands) // 2, max(1, _CONTRACTION_BYTES // pair_bytes)
        calls = -(-pairs // most)
        for k in range(calls):
            first, stop = pairs * k // calls, pairs * (k + 1) // calls
            offsets = b.offset(table, 2 * first, int64)
            function = self._contraction(step).function(self.module)
            b.call(function, workspace, offsets, stop - first, self._place(b, workspace, step))

    def _pick(self, b: Builder, step: Instruction, workspace: Register) -> None:
        feature_bytes, picks = self.tile.rows * step.dtype.itemsize, step.attrs["picks"]
        if -1 in picks:
            self._zero(b, self._place(b, workspace, step), step.width * feature_bytes)
        sources = [
            self.scratch.offset[x] + k * feature_bytes
            for x in step.operands
            for k in range(x.width)
        ]
        moves = [
            (sources[at], self.scratch.offset[step] + k * feature_bytes)
            for k, at in enumerate(picks)
            if at >= 0
        ]
        table = b.table([offset for move in moves for offset in move])
        with b.loop(0, 2 * len(moves), 2) as move:
            source, out = (
                b.offset(workspace, b.field(b.offset(table, move.index, int64), k, int64))
                for k in range(2)
            )
            self._store_feature(b, self._load_feature(b, source, step), out)

    def _reduce(self, b: Builder, step: Instruction, workspace: Register) -> None:
        assert step.op is not None
        (x,), rows, stride = step.operands, self.tile.rows, step.attrs["stride"]
        count = x.width // step.width
        with b.loop(0, step.width) as result:
            first = result.index // stride * (count * stride) + result.index % stride
            source = b.offset(self._place(b, workspace, x), first * rows, step.dtype)
            with b.loop(1, count, carried=self._load_feature(b, source, step)) as term:
                fresh = self._load_feature(
                    b, b.offset(source, term.index * (stride * rows), step.dtype), step
                )
                term.next = [
                    lower(b, step.op, pair, {}) for pair in zip(term.values, fresh, strict=True)
                ]
            out = b.offset(self._place(b, workspace, step), result.index * rows, step.dtype)
            self._store_feature(b, term.results, out)

    def _cumsum(self, b: Builder, step: Instruction, workspace: Register) -> None:
        """Keep the running sums in float64, as NumPy's kernel does, so that they overflow alike."""
        (x,) = step.operands
        length = step.attrs["length"]
        stride = step.attrs["stride"]
        # Adding to -0.0 changes nothing, not even the sign of a zero.
        nothing = [b.constant(-0.0, float64, self.tile.lanes)] * VECTORS
        with b.loop(0, step.width // length) as run:
            first = run.index // stride * (length * stride) + run.index % stride
            with b.loop(0, length, carried=nothing) as term:
                along = length - 1 - term.index if step.attrs["reverse"] else term.index
                feature = first + along * stride
                terms = self._load_feature(b, self._feature(b, workspace, x, feature), x)
                term.next = _add_in_float64(term.values, terms)
                sums = [cast(total, dtype=step.dtype) for total in term.next]
                self._store_feature(b, sums, self._feature(b, workspace, step, feature))

    def _gather(
        self, b: Builder, step: Instruction, workspace: Register, uniforms: Register
    ) -> None:
        x, positions = step.operands
        table = b.offset(uniforms, self.uniforms[positions])
        with b.loop(0, step.width) as feature:
            position = b.load(b.offset(table, feature.index, int64), int64)
            vectors = self._load_feature(b, self._feature(b, workspace, x, position), x)
            self._store_feature(b, vectors, self._feature(b, workspace, step, feature.index))

    def _scatter_add(
        self, b: Builder, step: Instruction, workspace: Register, uniforms: Register
    ) -> None:
        x, positions = step.operands
        table = b.offset(uniforms, self.uniforms[positions])
        size = step.width * self.tile.rows * step.dtype.itemsize
        self._zero(b, self._place(b, workspace, step), size)
        with b.loop(0, x.width) as feature:
            position = b.load(b.offset(table, feature.index, int64), int64)
            terms = self._load_feature(b, self._feature(b, workspace, x, feature.index), x)
            at = self._feature(b, workspace, step, position)
            self._store_feature(b, _add_in_float64(self._load_feature(b, at, step), terms), at)

    def _feature(
        self, b: Builder, workspace: Register, step: Instruction, feature: Register
    ) -> Register:
        """Return the address of one feature of a value."""
        return b.offset(self._place(b, workspace, step), feature * self.tile.rows, step.dtype)

    def _load_feature(self, b: Builder, at: Register, step: Instruction) -> list[Register]:
        lanes = self.tile.lanes
        return [
            b.load(b.offset(at, v * lanes, step.dtype), step.dtype, lanes) for v in range(VECTORS)
        ]

    def _store_feature(self, b: Builder, vectors: Sequence[Register], at: Register) -> None:
        for v, vector in enumerate(vectors):
            b.store(vector, b.offset(at, v * self.tile.lanes, vector.dtype))

    def _flush(self, b: Builder, workspace: Register, totals: Register) -> None:
        dtype, lanes = self.tile.dtype, self.tile.lanes
        with b.loop(0, self.sum_count, lanes) as each:
            running = b.offset(b.offset(workspace, self.scratch.size), each.index, dtype)
            total = b.offset(totals, each.index, float64)
            value = b.load(running, dtype, lanes)
            b.store(
                b.load(total, float64, lanes)
                + (value if dtype == float64 else b.convert("fpext", value, float64)),
                total,
            )
            b.store(b.constant(0, dtype, lanes), running)

    def _zero(self, b: Builder, at: Register, size: int) -> None:
        step = min(size & -size, b.target.vector_bytes) or 1
        with b.loop(0, size, step) as each:
            b.store(b.constant(0, uint8, step), b.offset(at, each.index))

    def _copier(self) -> str:
        """The function `(source, destination, bytes)`, for whole features."""
        if "copy" not in self.module.functions:
            b = self.module.function("copy", [POINTER, POINTER, int64], "noinline")
            source, destination, size = b.arguments
            with b.loop(0, size, self.tile.lanes) as each:
                b.store(
                    b.load(b.offset(source, each.index), uint8, self.tile.lanes),
                    b.offset(destination, each.index),
                )
        return "copy"

    def _padding_clearer(self) -> str:
        """The function `(value, width, valid)`, which zeroes the rows of a last tile that are not real."""
        if "clear_padding" not in self.module.functions:
            b = self.module.function("clear_padding", [POINTER, int64, int64], "noinline")
            (value, width, valid), tile = b.arguments, self.tile
            with b.loop(0, width) as feature:
                for v in range(VECTORS):
                    at, real = (
                        tile.at(b, value, feature.index, v),
                        b.first_lanes(valid - v * tile.lanes, tile.lanes),
                    )
                    b.store(b.select(real, b.load(at, tile.dtype, tile.lanes), 0), at)
        return "clear_padding"


def _add_in_float64(totals: Sequence[Register], terms: Sequence[Register]) -> list[Register]:
    return [total + cast(term, dtype=float64) for total, term in zip(totals, terms, strict=True)]
