"""The in-place variants. Each is a method of `Tensor`, and a function such as `fw.abs_`."""

from framework.ops import (
    arithmetic,
    diagonals,
    distances,
    floats,
    gathering,
    integers,
    logic,
    maths,
    parts,
    products,
    random_fills,
    rounding,
    running,
    shaping,
    special,
)
from framework.ops.in_place import in_place, maybe_flattened, new_dtype, new_shape


class InPlaceVariants:
    """The table, as a class so that editors and type checkers see the methods."""

    __slots__ = ()

    abs_ = in_place(arithmetic.abs)
    acos_ = in_place(maths.acos)
    acosh_ = in_place(maths.acosh)
    add_ = in_place(arithmetic.add)
    addmm_ = in_place(products.addmm)
    asin_ = in_place(maths.asin)
    asinh_ = in_place(maths.asinh)
    atan_ = in_place(maths.atan)
    atanh_ = in_place(maths.atanh)
    baddbmm_ = in_place(products.baddbmm)
    bitwise_and_ = in_place(logic.bitwise_and)
    bitwise_left_shift_ = in_place(integers.bitwise_left_shift)
    bitwise_not_ = bitwise_invert_ = in_place(logic.bitwise_not)
    bitwise_or_ = in_place(logic.bitwise_or)
    bitwise_right_shift_ = in_place(integers.bitwise_right_shift)
    bitwise_xor_ = in_place(logic.bitwise_xor)
    ceil_ = in_place(rounding.ceil)
    clip_ = clamp_ = in_place(arithmetic.clip)
    copysign_ = in_place(arithmetic.copysign)
    cos_ = in_place(maths.cos)
    cosh_ = in_place(maths.cosh)
    digamma_ = in_place(maths.digamma)
    divide_ = div_ = in_place(arithmetic.divide)
    erf_ = in_place(maths.erf)
    erfinv_ = in_place(maths.erfinv)
    exp_ = in_place(maths.exp)
    expm1_ = in_place(maths.expm1)
    fill_diagonal_tensor_ = in_place(parts.fill_diagonal_tensor)
    floor_ = in_place(rounding.floor)
    floor_divide_ = in_place(arithmetic.floor_divide)
    frac_ = in_place(rounding.frac)
    gammainc_ = in_place(special.gammainc)
    gammaincc_ = in_place(special.gammaincc)
    gcd_ = in_place(integers.gcd)
    hypot_ = in_place(maths.hypot)
    i0_ = in_place(maths.i0)
    index_add_ = in_place(gathering.index_add)
    index_fill_ = in_place(gathering.index_fill)
    index_put_ = in_place(gathering.index_put)
    lcm_ = in_place(integers.lcm)
    ldexp_ = in_place(floats.ldexp)
    lerp_ = in_place(maths.lerp)
    lgamma_ = gammaln_ = in_place(maths.lgamma)
    log10_ = in_place(maths.log10)
    log1p_ = in_place(maths.log1p)
    log2_ = in_place(maths.log2)
    log_ = in_place(maths.log)
    logit_ = in_place(maths.logit)
    masked_fill_ = in_place(logic.masked_fill)
    masked_scatter_ = in_place(gathering.masked_scatter)
    multigammaln_ = in_place(special.multigammaln)
    multiply_ = mul_ = in_place(arithmetic.multiply)
    nan_to_num_ = in_place(logic.nan_to_num)
    neg_ = in_place(arithmetic.neg)
    polygamma_ = in_place(maths.polygamma)
    pow_ = in_place(arithmetic.pow)
    put_along_axis_ = in_place(gathering.put_along_axis)
    reciprocal_ = in_place(maths.reciprocal)
    remainder_ = mod_ = floor_mod_ = in_place(arithmetic.remainder)
    renorm_ = in_place(distances.renorm)
    round_ = in_place(rounding.round)
    rsqrt_ = in_place(maths.rsqrt)
    scale_ = in_place(arithmetic.scale)
    scatter_ = in_place(gathering.scatter)
    scatter_add_ = in_place(gathering.scatter_add)
    sigmoid_ = in_place(maths.sigmoid)
    sin_ = in_place(maths.sin)
    sinc_ = in_place(maths.sinc)
    sinh_ = in_place(maths.sinh)
    sqrt_ = in_place(maths.sqrt)
    square_ = in_place(arithmetic.square)
    subtract_ = sub_ = in_place(arithmetic.subtract)
    tan_ = in_place(maths.tan)
    tanh_ = in_place(maths.tanh)
    tril_ = in_place(diagonals.tril)
    triu_ = in_place(diagonals.triu)
    trunc_ = in_place(rounding.trunc)
    where_ = in_place(logic.where, target=1)

    cast_ = in_place(shaping.cast, new_dtype)
    equal_ = in_place(logic.equal, new_dtype)
    greater_equal_ = in_place(logic.greater_equal, new_dtype)
    greater_than_ = in_place(logic.greater_than, new_dtype)
    less_equal_ = in_place(logic.less_equal, new_dtype)
    less_than_ = less_ = in_place(logic.less_than, new_dtype)
    logical_and_ = in_place(logic.logical_and, new_dtype)
    logical_not_ = in_place(logic.logical_not, new_dtype)
    logical_or_ = in_place(logic.logical_or, new_dtype)
    logical_xor_ = in_place(logic.logical_xor, new_dtype)
    not_equal_ = in_place(logic.not_equal, new_dtype)

    flatten_ = in_place(shaping.flatten, new_shape)
    reshape_ = in_place(shaping.reshape, new_shape)
    squeeze_ = in_place(shaping.squeeze, new_shape)
    t_ = in_place(shaping.t, new_shape)
    transpose_ = in_place(shaping.transpose, new_shape)
    unsqueeze_ = in_place(shaping.unsqueeze, new_shape)
    cumprod_ = in_place(running.cumprod, maybe_flattened)
    cumsum_ = in_place(running.cumsum, maybe_flattened)

    bernoulli_ = random_fills.bernoulli_
    cauchy_ = random_fills.cauchy_
    exponential_ = random_fills.exponential_
    geometric_ = random_fills.geometric_
    log_normal_ = random_fills.log_normal_
    normal_ = random_fills.normal_
    random_ = random_fills.random_
    uniform_ = random_fills.uniform_


VARIANTS = {name: item for name, item in vars(InPlaceVariants).items() if not name.startswith("_")}
