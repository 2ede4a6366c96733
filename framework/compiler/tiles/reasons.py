"""What the tile pass can decide about a batch, and why a tile may not carry a node."""

from enum import Enum

from framework.compiler.decisions import Reason


class Refusal(Enum):
    """Why a node runs outside the tiles. It is the fact `cause` of a decision about that node."""

    MIXES_ROWS = "mixes or regroups rows"
    SUMS_ROWS = "adds up all the rows"
    UNDECLARED_AXES = "does not declare how it treats axes"
    NO_TILE_CODE = "keeps rows apart but has no native code for tiles"
    WEIGHTS_TOO_LARGE = "has weights too large for the cache"
    ROWS_TOO_WIDE = "rearranges rows that are too wide for a tile"
    DTYPE = "is in a dtype that these tiles do not have"
    EMPTY = "has an empty operand or result"
    SIZE_FROM_DATA = "has a size that the data decide"
    NO_ROWS = "does not work on these rows"

    def __str__(self) -> str:
        return self.value


class Tiling(Reason):
    """The outcomes of `cut_row_tiles` and `cut_chunks`."""

    TILED = (
        "{rows} rows, phase {phase}: tiles carry {products:product/products} and "
        "{contractions:weight gradient/weight gradients} ({multiply_adds} multiply-adds a row)"
    )
    NEW_PHASE = "{rows} rows: phase {phase} waits for {op}, which {cause}"
    LEAVES_TILES = "{rows} rows: values leave the tiles for {op}, which {cause}"

    UNSTACKED = "{rows} rows: a product of several rows for each point runs as several products"
    MASKED = "{rows} rows: work on a slice of the rows is done on all of them, under a mask"
    HOISTED = "{rows} rows: a factor that waits for {op} is hoisted out of the backward pass"
    SELECTED = "work on the rows that a boolean index selects is done on all of them, under a mask"
    KEPT = "{rows} rows: {values:value is/values are} kept for a later phase ({size:,} bytes)"

    CHUNKED = "{rows} points: the loops take {size} at a time"
    BY_NETWORK = "{count} networks in one batched product are taken one at a time"

    NO_PRODUCT = "not tiled: there is no product of a batch of rows with one matrix"
    ONLY_OUTER_PRODUCTS = "{rows} rows: not tiled: every product has only one term"
    TOO_FEW_ROWS = "{rows} rows: not tiled: tiles need at least {needed}"
    TOO_FEW_ROWS_FOR_WIDTH = "{rows} rows: not tiled: layers {width} wide need at least {needed}"
    DTYPE = "{rows} rows: not tiled: {op} is in {dtype}, and tiles need float32 or float64"
    WEIGHTS_TOO_LARGE = (
        "{rows} rows: not tiled: {op} has {size:,} bytes of weights, and the cache keeps {limit:,}"
    )
    PRODUCT_OUTSIDE = "{rows} rows: not tiled: they go into a {op} that {cause}"
    TOO_MANY_PHASES = (
        "{rows} rows: not tiled: that would take {phases} phases, because of {op}, which {cause}"
    )
    MOSTLY_TRANSFERS = (
        "{rows} rows: not tiled: too many values would enter or leave the tiles, "
        "the widest for {op}, which {cause}"
    )
    PHASES_COST_MORE = (
        "{rows} rows: not tiled: {phases} phases would be slower than loops, "
        "because of {op}, which {cause}"
    )
    TOO_LITTLE_WORK = (
        "{rows} rows: not tiled: too little is computed for each value read or written"
    )
