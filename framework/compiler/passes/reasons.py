"""What `explain` says about derivatives."""

from framework.compiler.decisions import Reason


class GradientReason(Reason):
    """Which way one gradient goes. The op is the one that kept it in reverse mode, if one did."""

    FORWARD = "gradient: forward, order {order}: rows are independent"
    TAYLOR_OFF = "gradient: reverse: Taylor mode is switched off"
    OUT_OF_RANGE = "gradient: reverse: Taylor streams would leave the range of their dtype"
    SIZE_FROM_DATA = "gradient at {gradient}: reverse: the data decide the size of {op}'s result"
    EMPTY = "gradient at {gradient}: reverse: {op} has an empty result"
    BLOCKED = "gradient: reverse: it stops at a hook or a constant"
    STACKED_SEEDS = "gradient: reverse: its seeds are batched"
    NO_ROWS = "gradient: reverse: the target has no rows"
    COMPLEX_TARGET = "gradient: reverse: the target is complex"
    PARAMETER = "gradient: reverse: every row uses the target, as it does a parameter"
    THROUGH_GRADIENT = "gradient at {gradient}: reverse: it passes through a reverse gradient"
    THROUGH_TARGET = "gradient at {gradient}: reverse: it passes through another gradient's target"
    MIXES_ROWS = "gradient at {gradient}: reverse: {op} mixes the target's rows"
    NO_AXIS_MAP = "gradient at {gradient}: reverse: {op} does not declare how it treats axes"
    NO_JVP = "gradient at {gradient}: reverse: {op} has no forward rule"
    RULE_FAILED = "gradient: reverse: a forward rule cannot be differentiated again: {error}"
    TOO_MANY_COLUMNS = "gradient: reverse: the target has too many columns ({columns})"
    INFINITE_SEED = (
        "gradient at {gradient}: reverse: an exact zero from {op} might meet an infinite seed"
    )
    COSTLIER = (
        "gradient: reverse: forward mode needs {streams:stream/streams} and reverse mode {passes}"
    )


class TransformReason(Reason):
    """What became of one call of a transform from `fw.func`."""

    TAYLOR = "fw.func.{transform}: forward, order {order}, in the compiler's Taylor mode"
    SUMMED = "the derivatives along {directions} directions travel as their sum"
    EXPANDED = "fw.func.{transform}: compiled as written: {cause}"
    EXPANDED_AT_OP = "fw.func.{transform}: compiled as written: {cause} ({op})"


class StreamReason(Reason):
    """What Taylor mode carries through the graph."""

    CARRIED = "Taylor mode carries {streams:derivative stream/derivative streams} beside the values"
    COLLAPSED = "{derivatives} derivatives travel as {streams}"
    WINDOW = "{rows} rows are cut apart, since a derivative is read on [{start}:{stop}] alone"
    IN_UNITS = "Taylor mode steps along the inputs by {steps}, to keep its streams in range"
    COEFFICIENTS_STAY = "terms with a coefficient that is extreme or not finite travel apart"


class ProductReason(Reason):
    """What became of a chain or a sum of matrix products."""

    REORDERED = (
        "a chain of products is taken in another order, which saves {saving:,} multiply-adds"
    )
    ROWS_ONCE = "rows that repeat are multiplied once, which saves {saving:,} multiply-adds"
    FACTORED = "{products} products in a sum share a matrix, and are taken as one"
