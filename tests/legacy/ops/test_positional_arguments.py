"""A positional argument means what it does in Paddle, and never lands in `name`."""

import contextlib
import inspect

import numpy as np
import pytest

import framework as fw

# How many arguments Paddle 3.3.1 takes by position before `name`.
BEFORE_NAME = {
    1: """
        abs abs_ acos acos_ acosh acosh_ add_n asin asin_ asinh asinh_ atan atan_ atanh atanh_
        bitwise_invert_ bitwise_not_ block_diag broadcast_tensors cartesian_prod ceil ceil_ clone
        column_stack cos cos_ cosh cosh_ deg2rad digamma digamma_ dstack erf erf_ erfinv erfinv_ exp
        exp_ expm1 expm1_ floor floor_ frac frac_ frexp gammaln gammaln_ hstack i0 i0_ i0e i1 i1e
        inverse is_empty isfinite isinf isnan isneginf isposinf lgamma lgamma_ log log10 log10_
        log1p log1p_ log2 log2_ log_ logical_not logical_not_ matrix_transpose neg neg_ negative
        numel poisson positive rad2deg reciprocal reciprocal_ row_stack rsqrt rsqrt_ sigmoid
        sigmoid_ sign signbit sin sin_ sinc sinc_ sinh sinh_ slogdet sqrt sqrt_ square square_
        standard_gamma t t_ tan tan_ tanh tanh_ trunc trunc_ vstack
    """,
    2: """
        add add_ atan2 bernoulli bernoulli_ binomial bitwise_and_ bitwise_invert bitwise_not
        bitwise_or_ bitwise_xor_ bmm broadcast_to cat cholesky concat concatenate cond copysign
        copysign_ corrcoef create_parameter cumprod diagflat div div_ divide divide_ dot dsplit
        eigvalsh empty empty_like eq equal equal_ equal_all expand expand_as exponential_ flip
        floor_divide floor_divide_ floor_mod floor_mod_ fmax fmin gammainc gammainc_ gammaincc
        gammaincc_ gather_nd gcd gcd_ ge geometric_ ger greater greater_equal greater_equal_
        greater_than greater_than_ gt heaviside hsplit hypot hypot_ increment inner kron lcm lcm_
        ldexp ldexp_ le less less_ less_equal less_equal_ less_than less_than_ logaddexp logical_and
        logical_and_ logical_or logical_or_ logical_xor logical_xor_ logit logit_ lt masked_select
        matrix_power maximum minimum mm mod mod_ mul mul_ multigammaln multigammaln_ multiplex
        multiply multiply_ mv ne nextafter not_equal not_equal_ ones ones_like outer pdist polygamma
        polygamma_ pow pow_ qr rand randn randn_like randperm reduce_as remainder remainder_ reshape
        reshape_ reverse round round_ squeeze squeeze_ stack standard_normal sub sub_ subtract
        subtract_ tile transpose transpose_ tril tril_ triu triu_ true_divide unsqueeze unsqueeze_
        view view_as vsplit zeros zeros_like
    """,
    3: """
        all amax amin any bincount bitwise_and bitwise_or bitwise_xor cauchy_ cholesky_solve chunk
        clamp clamp_ clip clip_ combinations count_nonzero crop cross cummax cummin cumprod_ cumsum
        cumsum_ diag dist eye flatten flatten_ full full_like gather index_select lerp lerp_
        log_normal log_normal_ logcumsumexp logsumexp masked_fill masked_fill_ masked_scatter
        masked_scatter_ max mean min mode moveaxis multinomial nanmean normal normal_ pinv
        repeat_interleave roll rot90 scatter_nd scatter_nd_add solve split stanh take tensor_split
        tensordot unflatten vander where where_
    """,
    4: """
        arange argmax argmin argsort as_strided bitwise_left_shift bitwise_left_shift_
        bitwise_right_shift bitwise_right_shift_ bucketize cdist cumulative_trapezoid diagonal
        fill_diagonal_ histogram_bin_edges index_fill index_fill_ index_put index_put_ isin kthvalue
        linspace lstsq matmul median nan_to_num nan_to_num_ nanmedian nansum randint randint_like
        scatter searchsorted select_scatter sort std sum trace trapezoid unfold uniform_ var
    """,
    5: """
        addmm addmm_ allclose baddbmm baddbmm_ cov diagonal_scatter diff fill_diagonal_tensor
        fill_diagonal_tensor_ histogramdd index_add index_add_ isclose logspace nanquantile prod
        quantile scale scale_ strided_slice topk uniform unique_consecutive
    """,
    6: """
        histogram norm slice_scatter
    """,
    7: """
        unique
    """,
}


def name_position(function):
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return positional.index("name") if "name" in positional else None


def test_name_comes_no_earlier_than_in_paddle():
    too_early = [
        name
        for count, names in BEFORE_NAME.items()
        for name in names.split()
        if (name_position(getattr(fw, name, None) or getattr(fw.Tensor, name)) or count) < count
    ]
    assert not too_early


def test_no_function_takes_a_tensor_for_its_name():
    accepted = []
    for name in fw.ops.__all__:
        function = getattr(fw, name)
        if inspect.isfunction(function) and (position := name_position(function)):
            parameters = list(inspect.signature(function).parameters.values())[:position]
            arguments = [fw.eye(3) if p.default is p.empty else p.default for p in parameters]
            # Matrices do not suit every function, so any error will do.
            with contextlib.suppress(TypeError, ValueError, IndexError):
                function(*arguments, fw.eye(3))
                accepted.append(name)
    assert not accepted
    with pytest.raises(TypeError, match="one positional argument too many"):
        fw.maximum(1.0, 2.0, 3.0)


def test_a_name_may_still_stand_where_paddle_has_another_parameter():
    x = fw.to_tensor([3, 5])
    assert fw.bitwise_and(x, 6, "masked").tolist() == [2, 4]
    assert fw.bitwise_not(x, "inverted").tolist() == [-4, -6]
    assert fw.prod(x, None, False, None, "product").item() == 15
    assert fw.scale(x, -2, 0, True, "scaled").tolist() == [-6, -10]
    assert fw.index_add(x, [0], 0, [1], "sum").tolist() == [4, 5]
    assert fw.index_add(x, [0], 0, [1], None).tolist() == [4, 5]


def test_out_takes_the_result():
    x = fw.to_tensor([3, 5])
    out = fw.zeros_like(x)
    assert fw.bitwise_xor(x, 6, out) is out and out.tolist() == [5, 3]
    assert fw.prod(x, 0, True, None, out).tolist() == out.tolist() == [15]


def test_an_int_before_a_tensor_is_the_axis():
    x = fw.to_tensor([[1.0, 2.0], [3.0, 4.0]])
    index = fw.to_tensor([[1], [0]])
    assert x.gather(1, index).tolist() == [[2], [3]]
    assert x.scatter(1, index, -x).tolist() == [[1, -1], [-3, 4]]
    assert x.index_select(1, index[1]).tolist() == [[1], [3]]
    assert x.index_add(1, index[1], x[:, 1:]).tolist() == [[3, 2], [7, 4]]


def test_paddles_spellings_of_defaults():
    assert fw.var([1.0, 2.0], None, None).item() == 0.5
    assert fw.cross([1, 0, 0], [0, 1, 0], 9).tolist() == [0, 0, 1]
    assert fw.swapaxes(np.zeros((1, 2, 3)), [2, 0, 1]).shape == [3, 1, 2]
