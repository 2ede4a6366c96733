"""The code of a region's tasks. `StepKind` says what each step does."""

from collections.abc import Sequence
from functools import partial

from framework.compiler.cpu.interleaving import gains_from_interleaving
from framework.compiler.cpu.loops.transposing import transpose_square
from framework.compiler.cpu.subroutines import subroutine
from framework.compiler.cpu.tiles.addressing import Offsets
from framework.compiler.cpu.tiles.linking import LinkedStep
from framework.compiler.cpu.tiles.microkernels import VECTORS, TileShape, product_function
from framework.compiler.cpu.tiles.ordering import FeatureLoop
from framework.compiler.cpu.tiles.tile_layout import TileLayout
from framework.compiler.llvm.builder import Builder, Index, Register
from framework.compiler.llvm.lowering import LOWERINGS, cast, lower
from framework.compiler.tiles.region import StepKind
from prim.dtypes import DType, float64, int64, uint8

# The processor prefetches for so many arrays in one loop. With more, the code asks for each itself.
_ARRAYS_FOLLOWED = 64


class StepEmitter:
    """Emits steps on one tile, of which the first `valid_rows` rows are real."""

    def __init__(
        self,
        layout: TileLayout,
        offsets: Offsets,
        workspace: Register,
        uniforms: Register,
        valid_rows: Register,
    ) -> None:
        self.b = workspace.builder
        self.layout = layout
        self.offsets = offsets
        self.tile = layout.tile
        self.workspace = workspace
        self.uniforms = uniforms
        self.valid_rows = valid_rows

    def emit(self, step: LinkedStep) -> None:
        emitters = {
            StepKind.PRODUCT: self._product,
            StepKind.CONTRACT: self._contract,
            StepKind.JOIN: self._join,
            StepKind.PICK: self._pick,
            StepKind.REDUCE: self._reduce,
            StepKind.CUMSUM: self._cumsum,
            StepKind.GATHER: self._gather,
            StepKind.SCATTER_ADD: self._scatter_add,
        }
        # A slice is only an offset, which the layout holds.
        if step.kind is not StepKind.SLICE:
            emitters[step.kind](step)

    def loop(self, loop: FeatureLoop) -> None:
        b = self.b
        lanes = self.tile.rows if _is_interleaved(loop) else self.tile.lanes
        with b.loop(0, loop.width) as feature, b.loop(0, self.tile.rows, lanes) as row:
            self._loop_body(loop, feature.index, row.index, lanes)

    def transfer(self, step: LinkedStep, array: Register, first_row: Register) -> None:
        """Transpose between a row-major array and the tile. Padding repeats the last real row."""
        b = self.b
        dtype = step.dtype
        array = b.offset(array, first_row * step.width, dtype)
        is_load = step.kind is StepKind.LOAD
        value = self._address(step if is_load else step.operands[0])
        if step.attrs.get("as_tiles"):
            ends = (array, value) if is_load else (value, array)
            b.call(self._copy_function(step), *ends, step.width * self.layout.feature_bytes(step))
            return
        # Whole squares of a whole tile are transposed in registers.
        lanes = self.tile.lanes
        squares = step.width // lanes * lanes if dtype == self.tile.dtype else 0
        start: Index = 0
        if squares:
            is_whole = self.valid_rows >= self.tile.rows
            with b.when(is_whole):
                self._transfer_squares(step, array, value, squares)
            start = b.select(is_whole, b.index(squares), 0)
        with b.loop(0, self.tile.rows if is_load else self.valid_rows) as row:
            line = b.offset(array, b.minimum(row.index, self.valid_rows - 1) * step.width, dtype)
            with b.loop(start, step.width) as feature:
                outside = b.offset(line, feature.index, dtype)
                inside = b.offset(value, feature.index * self.tile.rows + row.index, dtype)
                if is_load:
                    b.store(b.load(outside, dtype), inside)
                else:
                    b.store(b.load(inside, dtype), outside)

    def _transfer_squares(
        self, step: LinkedStep, array: Register, value: Register, features: int
    ) -> None:
        b = self.b
        dtype, lanes, _ = self.tile
        transpose = subroutine(b.module, f"square.{dtype.name}", 2, 2, partial(_square, self.tile))
        with b.loop(0, features, lanes) as feature, b.loop(0, self.tile.rows, lanes) as row:
            outside = b.offset(array, row.index * step.width + feature.index, dtype)
            inside = b.offset(value, feature.index * self.tile.rows + row.index, dtype)
            if step.kind is StepKind.LOAD:
                b.call(transpose, outside, inside, step.width, self.tile.rows)
            else:
                b.call(transpose, inside, outside, self.tile.rows, step.width)

    def _loop_body(self, loop: FeatureLoop, feature: Register, row: Register, lanes: int) -> None:
        b = self.b
        element = feature * self.tile.rows + row

        def address(step: LinkedStep) -> Register:
            # The part that varies first, so that all values of a dtype share one address register.
            within = element if step.width == loop.width else row
            return b.offset(b.offset(self.workspace, within, step.dtype), self.offsets.of(step))

        in_memory = {x for x in loop.reads | loop.stored if x.kind is not StepKind.UNIFORM}
        values: dict[LinkedStep, Register] = {}
        for step in loop.body:
            if len(in_memory) > _ARRAYS_FOLLOWED and step in in_memory and step.width > 1:
                b.prefetch(b.offset(address(step), self.layout.feature_bytes(step)))
            if step.kind is StepKind.UNIFORM:
                base = b.offset(self.uniforms, feature if step.width > 1 else 0, step.dtype)
                number = b.load(b.offset(base, self.offsets.of(step)), step.dtype)
                values[step] = b.splat(number, lanes)
            elif step in loop.reads:
                values[step] = b.load(address(step), step.dtype, lanes)
            elif step.kind is StepKind.TOTAL:
                term = self._without_padding(values[step.operands[0]], row)
                sums = b.offset(self._address(step), feature * lanes, step.dtype)
                b.store(b.load(sums, step.dtype, lanes) + term, sums)
            else:
                assert step.op is not None
                values[step] = lower(b, step.op, [values[x] for x in step.operands], step.attrs)
                if step in loop.stored:
                    b.store(values[step], address(step))

    def _without_padding(self, vector: Register, row: Register) -> Register:
        """Zero the lanes that hold no real row, which only a last tile has."""
        b = self.b
        result = [vector]
        with b.when(self.valid_rows < self.tile.rows, result, rare=True):
            result[0] = b.select(b.first_lanes(self.valid_rows - row, vector.lanes), vector, 0)
        return result[0]

    def _product(self, step: LinkedStep) -> None:
        x, weights = step.operands
        function = product_function(self.b.module, self.tile, x.width, step.width)
        self.b.call(function, self._address(x), self._uniform(weights), self._address(step))

    def _contract(self, step: LinkedStep) -> None:
        b = self.b
        name = f"clear_padding.{self.tile.dtype.name}"
        clear_padding = subroutine(b.module, name, 1, 2, partial(_clear_padding, self.tile))
        table = self.offsets.of_operands(step)
        is_last = self.valid_rows < self.tile.rows
        with b.when(is_last, rare=True), b.loop(0, len(step.operands), 2) as pair:
            for k, x in enumerate(step.operands[:2]):
                start = b.field(b.offset(table, pair.index, int64), k, int64)
                b.call(clear_padding, b.offset(self.workspace, start), x.width, self.valid_rows)
        contraction = self.layout.contraction(step)
        function = contraction.function(b.module)
        pairs = len(step.operands) // 2
        calls = -(-pairs // contraction.pairs_at_once)
        for k in range(calls):
            first = pairs * k // calls
            stop = pairs * (k + 1) // calls
            offsets = b.offset(table, 2 * first, int64)
            b.call(function, self.workspace, offsets, self._address(step), stop - first)

    def _join(self, step: LinkedStep) -> None:
        b = self.b
        copy = self._copy_function(step)
        if sum(x.width for x in step.operands) < step.width:
            self._clear(step)
        for x, start in zip(step.operands, step.attrs["starts"], strict=True):
            size = x.width * self.layout.feature_bytes(step)
            b.call(copy, self._address(x), self._address(step, start), size)

    def _copy_function(self, step: LinkedStep) -> str:
        size = self.tile.lanes * step.dtype.itemsize
        return subroutine(self.b.module, f"copy.{size}", 2, 1, partial(_copy_bytes, size))

    def _pick(self, step: LinkedStep) -> None:
        b = self.b
        offsets = self.layout.offsets
        feature_bytes = self.layout.feature_bytes(step)
        picks = step.attrs["picks"]
        if -1 in picks:
            self._clear(step)
        sources = [offsets[x] + k * feature_bytes for x in step.operands for k in range(x.width)]
        moves: list[int] = []
        for feature, pick in enumerate(picks):
            if pick >= 0:
                moves += (sources[pick], offsets[step] + feature * feature_bytes)
        table = b.table(moves)
        with b.loop(0, len(moves), 2) as loop:
            move = b.offset(table, loop.index, int64)
            source = b.offset(self.workspace, b.field(move, 0, int64))
            destination = b.offset(self.workspace, b.field(move, 1, int64))
            self._store(self._load(source, step.dtype), destination)

    def _reduce(self, step: LinkedStep) -> None:
        assert step.op is not None
        b = self.b
        (x,) = step.operands
        stride = step.attrs["stride"]
        length = x.width // step.width
        with b.loop(0, step.width) as run:
            first = self._address(x, _first_feature(run.index, length, stride))
            with b.loop(1, length, carried=self._load(first, x.dtype)) as term:
                address = b.offset(first, term.index * (stride * self.tile.rows), x.dtype)
                pairs = zip(term.values, self._load(address, x.dtype), strict=True)
                term.next = [lower(b, step.op, pair, {}) for pair in pairs]
            self._store(term.results, self._address(step, run.index))

    def _cumsum(self, step: LinkedStep) -> None:
        """Keep the running sums in float64, as NumPy's kernel does, so that they overflow alike."""
        b = self.b
        (x,) = step.operands
        length = step.attrs["length"]
        stride = step.attrs["stride"]
        # Adding to -0.0 changes nothing, not even the sign of a zero.
        zeros = [b.constant(-0.0, float64, self.tile.lanes)] * VECTORS
        with b.loop(0, step.width // length) as run:
            first = _first_feature(run.index, length, stride)
            with b.loop(0, length, carried=zeros) as term:
                along = length - 1 - term.index if step.attrs["reverse"] else term.index
                feature = first + along * stride
                terms = self._load(self._address(x, feature), x.dtype)
                term.next = _add_in_float64(term.values, terms)
                sums = [cast(total, dtype=step.dtype) for total in term.next]
                self._store(sums, self._address(step, feature))

    def _gather(self, step: LinkedStep) -> None:
        b = self.b
        x, positions = step.operands
        table = self._uniform(positions)
        with b.loop(0, step.width) as feature:
            position = b.load(b.offset(table, feature.index, int64), int64)
            vectors = self._load(self._address(x, position), x.dtype)
            self._store(vectors, self._address(step, feature.index))

    def _scatter_add(self, step: LinkedStep) -> None:
        b = self.b
        x, positions = step.operands
        table = self._uniform(positions)
        self._clear(step)
        with b.loop(0, x.width) as feature:
            position = b.load(b.offset(table, feature.index, int64), int64)
            terms = self._load(self._address(x, feature.index), x.dtype)
            totals = self._address(step, position)
            self._store(_add_in_float64(self._load(totals, step.dtype), terms), totals)

    def _address(self, step: LinkedStep, feature: Index = 0) -> Register:
        value = self.b.offset(self.workspace, self.offsets.of(step))
        return self.b.offset(value, feature * self.tile.rows, step.dtype)

    def _uniform(self, step: LinkedStep) -> Register:
        return self.b.offset(self.uniforms, self.offsets.of(step))

    def _clear(self, step: LinkedStep) -> None:
        fill_with_zeros(self.b, self._address(step), step.width * self.layout.feature_bytes(step))

    def _load(self, feature: Register, dtype: DType) -> list[Register]:
        """Load all the rows of the feature at an address."""
        b = self.b
        lanes = self.tile.lanes
        return [b.load(b.offset(feature, v * lanes, dtype), dtype, lanes) for v in range(VECTORS)]

    def _store(self, vectors: Sequence[Register], feature: Register) -> None:
        for v, vector in enumerate(vectors):
            self.b.store(vector, self.b.offset(feature, v * self.tile.lanes, vector.dtype))


def fill_with_zeros(b: Builder, address: Register, nbytes: int) -> None:
    """Emit a loop that clears memory, in the largest vectors that divide its size."""
    step = min(nbytes & -nbytes, b.target.vector_bytes) or 1
    with b.loop(0, nbytes, step) as loop:
        b.store(b.constant(0, uint8, step), b.offset(address, loop.index))


def _is_interleaved(loop: FeatureLoop) -> bool:
    """Tell whether a loop takes all the rows of a feature at once."""
    # A total's running sums are one vector wide.
    if any(step.kind is StepKind.TOTAL for step in loop.steps):
        return False
    ops = [x.op for x in loop.body if x.op and x not in loop.reads]
    # Across a branch, LLVM would keep a value of three vectors as scalars.
    return gains_from_interleaving(ops) and not any(LOWERINGS[op.name].branches for op in ops)


def _first_feature(run: Register, length: int, stride: int) -> Register:
    """Find where a run starts, among runs of `length` features that lie `stride` apart."""
    return run // stride * (length * stride) + run % stride


def _add_in_float64(totals: Sequence[Register], terms: Sequence[Register]) -> list[Register]:
    return [total + cast(term, dtype=float64) for total, term in zip(totals, terms, strict=True)]


def _copy_bytes(lanes: int, b: Builder) -> None:
    """Copy whole features. Their size is a multiple of `lanes` bytes."""
    source, destination, nbytes = b.arguments
    with b.loop(0, nbytes, lanes) as loop:
        vector = b.load(b.offset(source, loop.index), uint8, lanes)
        b.store(vector, b.offset(destination, loop.index))


def _square(tile: TileShape, b: Builder) -> None:
    transpose_square(tile.dtype, tile.lanes, *b.arguments)


def _clear_padding(tile: TileShape, b: Builder) -> None:
    """Zero the rows of a last tile that are not real, in all the features of one value."""
    value, width, valid_rows = b.arguments
    with b.loop(0, width) as feature:
        for v in range(VECTORS):
            is_real = b.first_lanes(valid_rows - v * tile.lanes, tile.lanes)
            cleared = b.select(is_real, tile.load(b, value, feature.index, v), 0)
            b.store(cleared, tile.address(b, value, feature.index, v))
