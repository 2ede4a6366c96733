"""The instructions for each elementwise primitive. An entry in `LOWERINGS` makes an op fuse.

Results are NumPy's, NaN and division by zero included: bit for bit, or for an approximation to a
few units in the last place.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from framework.compiler.backend import Lowering
from framework.compiler.llvm import extended, inverses, maths
from framework.compiler.llvm.builder import Builder, Register
from framework.core.graph import Graph
from prim.dtypes import DType, bool_, float16, float32, int32, int64
from prim.kernel_tables import LARGE
from prim.op import Op
from prim.operand import Attrs

# NumPy's `where` branches on each element, which is ten times slower on a mask like a ReLU's.
_LARGE_MASK = 2**12


def find_lowering(op: Op, dtypes: Sequence[DType], attrs: Attrs) -> Lowering | None:
    """Return the op's lowering, if it has one that handles these dtypes and attributes."""
    lowering = LOWERINGS.get(op.name)
    every = (*dtypes, attrs.get("dtype", bool_))
    if lowering is None or any(dtype == float16 or dtype.kind == "c" for dtype in every):
        return None
    if lowering.accepts is not None and not lowering.accepts(dtypes, attrs):
        return None
    return lowering


def lower(builder: Builder, op: Op, operands: Sequence[Register], attrs: Attrs) -> Register:
    """Emit the op. Operands have any one number of lanes, or are scalars, which are repeated.

    As in NumPy, float16 is computed in float32 and rounded.
    """
    if op.name in ("cast", "identity") or all(x.dtype != float16 for x in operands):
        return LOWERINGS[op.name].emit(*builder.alike(*operands), **attrs)
    result = lower(builder, op, list(map(widened, operands)), attrs)
    return cast(result, dtype=float16) if result.dtype == float32 else result


def widened(x: Register) -> Register:
    """Convert float16 to float32, and leave any other dtype as it is."""
    return cast(x, dtype=float32) if x.dtype == float16 else x


def _is_nan(x: Register) -> Register:
    return x.builder.compare("!=", x, x)


def _extreme(relation: str) -> Callable[[Register, Register], Register]:
    def rule(x: Register, y: Register) -> Register:
        b = x.builder
        chosen = b.select(b.compare(relation, x, y), x, y)
        return b.select(_is_nan(x), x, chosen) if x.dtype.kind == "f" else chosen

    return rule


def _comparison(relation: str) -> Callable[[Register, Register], Register]:
    return lambda x, y: x.builder.compare(relation, x, y)


def _sign(x: Register) -> Register:
    b = x.builder
    rest = b.select(_is_nan(x), x, 0) if x.dtype.kind == "f" else x
    return b.select(x > 0, 1, b.select(x < 0, -1, rest))


def _abs(x: Register) -> Register:
    return maths.fabs(x) if x.dtype.kind == "f" else x.builder.select(x < 0, -x, x)


def _integer_divmod(x: Register, y: Register) -> tuple[Register, Register]:
    b = x.builder
    by_zero = b.compare("==", y, 0)
    if x.dtype.kind == "u":
        divisor = b.select(by_zero, 1, y)
        return b.select(by_zero, 0, x // divisor), x % divisor
    # The processor traps on these two divisors: the lowest integer over -1 overflows.
    traps = by_zero | b.compare("==", y, -1)
    divisor = b.select(traps, 1, y)
    quotient = x // divisor
    rest = x - quotient * divisor
    rounded_up = b.compare("!=", rest, 0) & ((rest ^ y) < 0)
    floor = b.select(traps, x * y, b.select(rounded_up, quotient - 1, quotient))
    return floor, b.select(rounded_up, rest + y, rest)


def _float_divmod(x: Register, y: Register) -> tuple[Register, Register]:
    b = x.builder
    rest = extended.fmod(x, y) if b.target.is_gpu else x % y
    ratio = x / y
    exact = b.compare("==", rest, 0)
    rounded_up = ~exact & ((y < 0) ^ (rest < 0))
    quotient = (x - rest) / y
    quotient = b.select(rounded_up, quotient - 1, quotient)
    whole = b.intrinsic("floor", quotient)
    whole = b.select(quotient - whole > 0.5, whole + 1, whole)
    whole = b.select(b.compare("==", quotient, 0), b.intrinsic("copysign", 0, ratio), whole)
    rest = b.select(exact, b.intrinsic("copysign", 0, y), b.select(rounded_up, rest + y, rest))
    return b.select(b.compare("==", y, 0), ratio, whole), rest


def _divmod(x: Register, y: Register) -> tuple[Register, Register]:
    return _float_divmod(x, y) if x.dtype.kind == "f" else _integer_divmod(x, y)


def _truncate(x: Register, dtype: DType) -> Register:
    """Convert a float to an integer. Out of range, give the lowest one, as `prim.casting` does."""
    b = x.builder
    lowest = int(np.iinfo(dtype).min)
    return b.select(maths.fabs(x) < -float(lowest), b.convert("fptosi", x, dtype), lowest)


def cast(x: Register, *, dtype: DType) -> Register:
    """Emit a conversion to `dtype`, as `astype` makes it."""
    b = x.builder
    source = x.dtype
    if dtype == source:
        return x
    if float16 in (source, dtype) and float32 not in (source, dtype):
        return cast(cast(x, dtype=float32), dtype=dtype)
    if dtype == bool_:
        return b.compare("!=", x, 0)
    if source.kind == "f":
        if dtype.kind == "f":
            return b.as_float(x, dtype)
        return cast(_truncate(x, int64 if dtype == int64 else int32), dtype=dtype)
    if dtype.kind == "f":
        return b.convert("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if source == bool_ or dtype.itemsize > source.itemsize:
        return b.convert("sext" if source.kind == "i" else "zext", x, dtype)
    return b.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", x, dtype)


def _power(x: Register, *, exponent: float) -> Register:
    return maths.power(x, exponent) if x.dtype.kind == "f" else maths.whole_power(x, int(exponent))


def _accepts_power(dtypes: Sequence[DType], attrs: Attrs) -> bool:
    exponent = attrs["exponent"]
    if dtypes[0].kind == "f":
        return type(exponent) in (int, float)
    # NumPy refuses negative powers of integers, and only its kernel can raise.
    return type(exponent) is int and exponent >= 0


def _select(condition: Register, x: Register, y: Register) -> Register:
    return x.builder.select(condition, x, y)


def _xlogy(x: Register, y: Register) -> Register:
    b = x.builder
    vanishes = b.compare("==", x, 0) & ~_is_nan(y)
    return b.select(vanishes, 0, x * maths.log(y))


def _formula(x: Register, *, graph: Graph) -> Register:
    values = {graph.inputs[0]: x}
    for node in graph.nodes:
        (out,) = node.outputs
        if node.type == "constant":
            values[out] = x.builder.constant(node.attrs["value"].item(), out.dtype, x.lanes)
        else:
            operands = [values[symbol] for symbol in node.inputs]
            values[out] = LOWERINGS[node.type].emit(*operands, **node.attrs)
    return values[graph.outputs[0]]


_approximation = partial(Lowering, approximate=True)
_circular = partial(_approximation, branches=True)

LOWERINGS: dict[str, Lowering] = {
    "identity": Lowering(lambda x: x, cost=0),
    "stop_gradient": Lowering(lambda x: x, cost=1),
    "cast": Lowering(cast, cost=1),
    "where": Lowering(_select, cost=0, eager_size=_LARGE_MASK),
    "select": Lowering(_select, cost=0, eager_size=_LARGE_MASK),
    "add": Lowering(lambda x, y: x | y if x.dtype == bool_ else x + y, cost=0, eager_size=LARGE),
    "subtract": Lowering(lambda x, y: x - y, cost=0, eager_size=LARGE),
    "multiply": Lowering(
        lambda x, y: x & y if x.dtype == bool_ else x * y, cost=0, eager_size=LARGE
    ),
    "divide": Lowering(lambda x, y: x / y, cost=4, eager_size=LARGE),
    "negative": Lowering(lambda x: -x, cost=0, eager_size=LARGE),
    "floor_divide": Lowering(lambda x, y: _divmod(x, y)[0], cost=100),
    "remainder": Lowering(lambda x, y: _divmod(x, y)[1], cost=100),
    "abs": Lowering(_abs, cost=1),
    "sign": Lowering(_sign, cost=1),
    "maximum": Lowering(_extreme(">"), cost=1, eager_size=LARGE),
    "minimum": Lowering(_extreme("<"), cost=1, eager_size=LARGE),
    "floor": Lowering(lambda x: x.builder.intrinsic("floor", x), cost=1),
    "round": Lowering(lambda x: x.builder.intrinsic("rint", x), cost=1),
    "sqrt": Lowering(lambda x: x.builder.intrinsic("sqrt", x), cost=6, eager_size=LARGE),
    "power": _approximation(_power, cost=1, accepts=_accepts_power),
    "pow": _approximation(
        maths.general_power,
        cost=200,
        accepts=lambda dtypes, _attrs: dtypes[0].kind == "f",
    ),
    "equal": Lowering(_comparison("=="), cost=1),
    "not_equal": Lowering(_comparison("!="), cost=1),
    "less_than": Lowering(_comparison("<"), cost=1),
    "less_equal": Lowering(_comparison("<="), cost=1),
    "bitwise_and": Lowering(lambda x, y: x & y, cost=1),
    "bitwise_or": Lowering(lambda x, y: x | y, cost=1),
    "bitwise_xor": Lowering(lambda x, y: x ^ y, cost=1),
    "bitwise_not": Lowering(lambda x: ~x, cost=1),
    "exp": _approximation(maths.exp, cost=12, eager_size=LARGE),
    "expm1": _approximation(maths.expm1, cost=12, eager_size=LARGE),
    "log": _approximation(maths.log, cost=12, eager_size=LARGE),
    "log1p": _approximation(maths.log1p, cost=12, eager_size=LARGE),
    "sin": _circular(maths.sin, cost=12, eager_size=LARGE, cache_derivatives=True),
    "cos": _circular(maths.cos, cost=12, eager_size=LARGE, cache_derivatives=True),
    "tanh": _approximation(maths.tanh, cost=12, eager_size=LARGE, cache_derivatives=True),
    "sech_squared": _approximation(maths.sech_squared, cost=12, eager_size=LARGE),
    "sigmoid": _approximation(maths.sigmoid, cost=12, eager_size=LARGE, cache_derivatives=True),
    "erf": _approximation(maths.erf, cost=24, eager_size=LARGE, cache_derivatives=True),
    "erfc": _approximation(maths.erfc, cost=24, eager_size=LARGE),
    "sinh": _approximation(maths.sinh, cost=24),
    "cosh": _approximation(maths.cosh, cost=24),
    "tan": _circular(maths.tan, cost=24),
    "asin": _approximation(inverses.asin, cost=24),
    "acos": _approximation(inverses.acos, cost=24),
    "atan": _approximation(inverses.atan, cost=24),
    "atan2": _approximation(inverses.atan2, cost=24),
    "asinh": _approximation(inverses.asinh, cost=24),
    "acosh": _approximation(inverses.acosh, cost=24),
    "atanh": _approximation(inverses.atanh, cost=24),
    "logarithm": _approximation(maths.logarithm, cost=200),
    "xlogy": _approximation(_xlogy, cost=12),
    # A graph of the ops above: see `compiler/formulas.py`.
    "formula": _approximation(_formula, cost=24, eager_size=1),
}
