"""The instructions for each elementwise primitive. An entry in `RULES` makes an op fuse.

Results are NumPy's, NaN and division by zero included, but for rounding.
"""

from collections.abc import Callable, Sequence

import numpy as np

from framework.compiler.cpu.llvm import inverses, maths
from framework.compiler.cpu.llvm.builder import Builder, Register
from framework.core.graph import Graph
from prim.dtypes import DType, bool_, float16, int32, int64
from prim.op import Op
from prim.operand import Attrs


def can_lower(op: Op, dtypes: Sequence[DType], attrs: Attrs) -> bool:
    """Whether `lower` handles the op on operands of these dtypes."""
    if op.name not in RULES or any(
        dtype == float16 for dtype in (*dtypes, attrs.get("dtype", bool_))
    ):
        return False
    if op.name == "power":
        exponent = attrs["exponent"]
        # NumPy refuses negative powers of integers, and only its kernel can raise.
        return (
            type(exponent) in (int, float)
            if dtypes[0].kind == "f"
            else type(exponent) is int and exponent >= 0
        )
    return op.name != "pow" or dtypes[0].kind == "f"


def lower(builder: Builder, op: Op, operands: Sequence[Register], attrs: Attrs) -> Register:
    """Emit the op. Operands have any one number of lanes, or are scalars, which are repeated."""
    rule = _formula if op.name == "formula" else RULES[op.name]
    return rule(*builder.alike(*operands), **attrs)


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
    return b.select(traps, x * y, b.select(rounded_up, quotient - 1, quotient)), b.select(
        rounded_up, rest + y, rest
    )


def _float_divmod(x: Register, y: Register) -> tuple[Register, Register]:
    b, rest, ratio = x.builder, x % y, x / y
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
    """A float as an integer. Out of range, NumPy gives what the processor does, and so do we."""
    b = x.builder
    if not b.target.is_x86:
        suffix = b.constant(0, dtype, x.lanes).suffix
        return b.pure_call(f"llvm.fptosi.sat.{suffix}.{x.suffix}", [x], dtype, x.lanes)
    lowest = int(np.iinfo(dtype).min)
    return b.select(maths.fabs(x) < -float(lowest), b.convert("fptosi", x, dtype), lowest)


def cast(x: Register, *, dtype: DType) -> Register:
    b, source = x.builder, x.dtype
    if dtype == source:
        return x
    if dtype == bool_:
        return b.compare("!=", x, 0)
    if source.kind == "f":
        if dtype.kind == "f":
            return b.convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", x, dtype)
        return cast(_truncate(x, int64 if dtype == int64 else int32), dtype=dtype)
    if dtype.kind == "f":
        return b.convert("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if source == bool_ or dtype.itemsize > source.itemsize:
        return b.convert("sext" if source.kind == "i" else "zext", x, dtype)
    return b.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", x, dtype)


def _power(x: Register, *, exponent: float) -> Register:
    return maths.power(x, exponent) if x.dtype.kind == "f" else maths.whole_power(x, int(exponent))


def _formula(x: Register, *, graph: Graph) -> Register:
    b, values = x.builder, {graph.inputs[0]: x}
    for node in graph.nodes:
        (out,) = node.outputs
        if node.type == "constant":
            values[out] = b.constant(node.attrs["value"].item(), out.dtype, x.lanes)
        else:
            values[out] = RULES[node.type](
                *(values[symbol] for symbol in node.inputs), **node.attrs
            )
    return values[graph.outputs[0]]


RULES: dict[str, Callable[..., Register]] = {
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "cast": cast,
    "where": lambda condition, x, y: x.builder.select(condition, x, y),
    "select": lambda condition, x, y: x.builder.select(condition, x, y),
    "add": lambda x, y: x | y if x.dtype == bool_ else x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x & y if x.dtype == bool_ else x * y,
    "divide": lambda x, y: x / y,
    "negative": lambda x: -x,
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "abs": _abs,
    "sign": _sign,
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "floor": lambda x: x.builder.intrinsic("floor", x),
    "round": lambda x: x.builder.intrinsic("rint", x),
    "sqrt": lambda x: x.builder.intrinsic("sqrt", x),
    "power": _power,
    "pow": lambda x, y: maths.from_libm("pow", x, y),
    "equal": _comparison("=="),
    "not_equal": _comparison("!="),
    "less_than": _comparison("<"),
    "less_equal": _comparison("<="),
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "bitwise_xor": lambda x, y: x ^ y,
    "bitwise_not": lambda x: ~x,
    "exp": maths.exp,
    "expm1": maths.expm1,
    "log": maths.log,
    "log1p": maths.log1p,
    "sin": maths.sin,
    "cos": maths.cos,
    "tanh": maths.tanh,
    "sech_squared": maths.sech_squared,
    "sigmoid": maths.sigmoid,
    "erf": maths.erf,
    "erfc": maths.erfc,
    "sinh": maths.sinh,
    "cosh": maths.cosh,
    "tan": maths.tan,
    "asin": inverses.asin,
    "acos": inverses.acos,
    "atan": inverses.atan,
    "atan2": inverses.atan2,
    "asinh": inverses.asinh,
    "acosh": inverses.acosh,
    "atanh": inverses.atanh,
    "logarithm": lambda x, *, base: maths.from_libm({2: "log2", 10: "log10"}[base], x),
    "xlogy": lambda x, y: x.builder.select(
        x.builder.compare("==", x, 0) & ~_is_nan(y), 0, x * maths.log(y)
    ),
}
