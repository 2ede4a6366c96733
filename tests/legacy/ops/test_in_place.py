"""In-place methods give a tensor a new value, and whatever saved the old one keeps it."""

import inspect
import sys

import numpy as np
import pytest
from scipy import stats

import framework as fw
from framework.core.stand_in import PaddleStandIn
from framework.ops.in_place_table import VARIANTS
from prim import DTypeError, ShapeError


def leaf():
    return fw.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)


def test_a_method_changes_its_tensor_and_no_other():
    x = fw.ones([2, 2])
    alias, row = x, x[0]
    assert x.add_(2).scale_(2, bias=1).clip_(max=6).reshape_([4]) is x
    assert alias.tolist() == [6] * 4 and row.tolist() == [1, 1]


def test_changes_are_differentiable_and_spare_saved_values():
    x = leaf()
    y = x.exp()
    squares = y * y
    y.multiply_(x)
    y[0] = 5 * x[2]
    y[1:] += x[0]
    (y + squares).sum().backward()
    e = np.exp([1, 2, 3])
    np.testing.assert_allclose(x.grad, 2 * e * e + [2, 3 * e[1], 4 * e[2] + 5], rtol=1e-6)


def test_a_constant_that_takes_a_value_takes_its_history():
    x, buffer = leaf(), fw.zeros([2, 3])
    buffer[1] = x * x
    buffer.sum().backward()
    assert x.grad.tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    "change", [lambda x: x.add_(1), lambda x: x.__setitem__(slice(None), x + 1)]
)
def test_a_leaf_changes_only_under_no_grad_and_stays_a_leaf(change):
    x = leaf()
    with pytest.raises(ValueError, match="no_grad"):
        change(x)
    assert x.tolist() == [1, 2, 3]
    with fw.no_grad():
        change(x)
    (x * x).sum().backward()
    assert x.is_leaf and x.grad.tolist() == [4, 6, 8]


def test_changes_through_data_and_grad_reach_the_tensor():
    x = leaf()
    (x * x).sum().backward()
    x.grad.scale_(0.5)
    x.data.add_(x.grad)
    x.data -= 1
    x.data[0] = 0
    assert x.tolist() == [0, 3, 5] and not x.stop_gradient
    x.grad.zero_()
    x.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def assign_twice_indexed(y, x):
    y[0][1] = 5 * x[0]
    y[:, 0][1] += 1
    y[1:][0][2:].add_(x[2])
    y[fw.to_tensor(0)][2].zero_()
    y[[1]][0] = 100  # An array index copies, as in NumPy.
    return y


@pytest.mark.parametrize(
    "run", [lambda f: f, fw.jit.to_static(full_graph=True)], ids=["eager", "compiled"]
)
def test_a_change_to_a_part_reaches_the_whole(run):
    x = leaf()
    y = run(lambda x: assign_twice_indexed(fw.stack([x, 2 * x]), x))(x)
    y.sum().backward()
    assert y.tolist() == [[1, 5, 0], [3, 4, 9]] and x.grad.tolist() == [8, 2, 3]


def test_parts_do_not_undo_other_changes():
    y = fw.zeros([2, 2])
    row, column = y[0], y[:, 0]
    y[1, 1] = 4
    row.add_(1)
    column.add_(2)
    row[1].set_value(7)
    assert y.tolist() == [[3, 7], [2, 4]] and row.tolist() == [3, 7]
    for each in y:
        each.scale_(2)
    y[0].unsqueeze_(0)
    assert y.tolist() == [[6, 14], [4, 8]]


def test_a_part_of_a_leaf_changes_as_the_leaf_does():
    x = leaf()
    part = x[1:]
    with pytest.raises(ValueError, match="no_grad"):
        part[0] = 5
    assert x.tolist() == [1, 2, 3] and part.tolist() == [2, 3]
    with fw.no_grad():
        x[1:][0] = 5
    x.data[2:].add_(1)
    (x * x).sum().backward()
    x.grad[:1].zero_()
    assert x.is_leaf and x.grad.tolist() == [0, 10, 8]


def test_a_part_that_is_made_a_leaf_stands_alone():
    data = fw.ones([2])
    part = data[:1]
    part.stop_gradient = False
    with fw.no_grad():
        part.add_(1)
    assert (
        part.is_leaf and not part.stop_gradient and part.tolist() == [2] and data.tolist() == [1, 1]
    )


def test_a_change_to_a_cleared_or_sparse_gradient_is_kept():
    table = fw.nn.Embedding(3, 1, sparse=True)
    table(fw.to_tensor([1])).sum().backward()
    table.weight.grad.add_(1)
    assert table.weight.grad.tolist() == [[1], [2], [1]]
    table.weight.clear_grad()
    table.weight.grad[2][0] = 3
    assert table.weight.grad.tolist() == [[0], [0], [3]]


@pytest.mark.parametrize(("dtype", "low"), [("float16", 1), ("float32", 2**22), ("float64", 2**51)])
def test_uniform_draws_stay_below_the_upper_bound(dtype, low):
    draws = fw.zeros([20000], dtype).uniform_(low, low + 1).numpy()
    assert low <= draws.min() < draws.max() < low + 1


def test_filling():
    x = leaf()
    assert (
        x.fill_(2).tolist() == [2, 2, 2]
        and x.copy_([1, 2, 4]).tolist() == [1, 2, 4]
        and not x.stop_gradient
    )
    assert fw.assign(fw.zeros([3]), x).tolist() == [0, 0, 0] and x.is_leaf
    draws = fw.zeros([2000], "float64")
    assert 3 <= draws.uniform_(3, 4).min() < draws.max() < 4
    assert abs(draws.normal_(5, 0.1).mean() - 5) < 0.02 and draws.dtype == fw.float64


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda x: x.add_(0.5), DTypeError),
        (lambda x: x.add_([[1], [2]]), ShapeError),
        (lambda x: x.__setitem__([0, 5], 7), IndexError),
        (lambda x: x.set_value([1, 2, 3]), ShapeError),
    ],
)
def test_a_refused_change_leaves_the_tensor_alone(change, kind):
    x = fw.to_tensor([1, 2])
    with pytest.raises(kind):
        change(x)
    assert x.tolist() == [1, 2]


def test_a_compiled_function_changes_outside_tensors_on_every_call():
    total = fw.zeros([3])

    @fw.jit.to_static(full_graph=True)
    def step(x):
        total.add_(x)
        total[0] = -1

    for _ in range(3):
        step(fw.ones([3]))
    assert total.tolist() == [-1, 3, 3]


UNIT = np.array([[0.2, 0.7, 0.4], [0.9, 0.1, 0.6]])
WHOLE = np.array([[12, -7, 0], [5, 18, 3]])
MASK = UNIT > 0.5
ROWS = np.array([1])
# The operands of the variants for which neither (UNIT,) nor (UNIT, 0.5) will do.
OPERANDS = {
    "acosh_": (UNIT + 1,),
    "addmm_": (UNIT, UNIT, np.eye(3)),
    "baddbmm_": (UNIT[None], UNIT[None], np.eye(3)[None]),
    "cast_": (UNIT * 9, "int32"),
    "clip_": (UNIT, 0.3, 0.6),
    "index_add_": (UNIT, ROWS, 0, UNIT[:1]),
    "index_fill_": (UNIT, ROWS, 1, 5.0),
    "index_put_": (UNIT, (ROWS,), 5.0),
    "lerp_": (UNIT, 2.0, 0.25),
    "masked_fill_": (UNIT, MASK, 5.0),
    "masked_scatter_": (UNIT, MASK, UNIT),
    "multigammaln_": (UNIT + 1, 2),
    "renorm_": (UNIT, 2, 0, 0.9),
    "scatter_add_": (UNIT, 1, ROWS[None], UNIT),
    "polygamma_": (UNIT, 1),
    "put_along_axis_": (UNIT, ROWS[None], 5.0, 1),
    "reshape_": (UNIT, [3, 2]),
    "scatter_": (UNIT, ROWS, UNIT[:1]),
    "transpose_": (UNIT, [1, 0]),
    "unsqueeze_": (UNIT, 0),
}
DRAWS = {
    "cauchy_": ((1, 2), stats.cauchy(1, 2)),
    "exponential_": ((4,), stats.expon(scale=0.25)),
    "geometric_": ((0.3,), stats.expon(scale=-1 / np.log(0.7))),
    "log_normal_": ((), stats.lognorm(2, scale=np.e)),
    "normal_": ((1, 2), stats.norm(1, 2)),
    "uniform_": ((), stats.uniform(0, 1)),
}


@pytest.mark.parametrize("name", sorted({*VARIANTS} - {*DRAWS, "bernoulli_", "random_", "where_"}))
def test_a_variant_leaves_the_result_of_its_function_in_the_tensor(name):
    variant = getattr(fw, name)
    function = getattr(fw, name[:-1])
    assert getattr(fw.Tensor, name) is variant
    is_binary = "y" in inspect.signature(function).parameters
    is_whole = name.startswith(("bitwise", "gcd", "lcm"))
    usual = (WHOLE, 2) if is_whole else (UNIT, 0.5)
    first, *rest = OPERANDS.get(variant.__name__, usual[: 1 + is_binary])
    x = fw.to_tensor(first)
    assert variant(x, *rest) is x
    np.testing.assert_array_equal(x.numpy(), function(first, *rest).numpy(), strict=True)


@pytest.mark.parametrize("name", DRAWS)
def test_a_random_fill_follows_its_distribution(name):
    arguments, distribution = DRAWS[name]
    fw.seed(0)
    x = fw.zeros([4000])
    assert getattr(x, name)(*arguments) is x and x.dtype == "float32"
    assert stats.kstest(x.numpy(), distribution.cdf).pvalue > 0.001


def test_random_fills_of_whole_numbers():
    fw.seed(0)
    means = fw.zeros([4000, 3]).bernoulli_(fw.to_tensor([0.0, 0.3, 1.0])).mean(0)
    np.testing.assert_allclose(means, [0, 0.3, 1], atol=0.025)
    assert set(fw.zeros([99]).random_(3).tolist()) == {0, 1, 2}
    assert set(fw.zeros([99], "int8").random_(-1, 1).tolist()) == {-1, 0}
    assert set(fw.zeros([3000], "int8").random_().tolist()) == set(range(128))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda x: x.exponential_(0), ValueError),
        (lambda x: x.bernoulli_(1.5), ValueError),
        (lambda x: x.cauchy_(), DTypeError),
        (lambda x: x.equal_(fw.ones([2, 2], "int64")), ShapeError),
        (lambda x: x.apply_(fw.sum), ShapeError),
        (lambda x: fw.where_(x > 0, 1, x), TypeError),
    ],
)
def test_a_refused_variant_changes_nothing(change, error):
    x = fw.to_tensor([1, 2])
    with pytest.raises(error):
        change(x)
    assert x.tolist() == [1, 2] and x.dtype == "int64"


def test_where_changes_its_second_operand():
    x = fw.to_tensor([1.0, 2.0])
    assert (x > 1).where_(x, 9.0) is x and x.tolist() == [9, 2]


def test_a_part_that_changes_its_dtype_leaves_the_whole_alone():
    x = fw.to_tensor([[1.5, 2.5]])
    row = x[0].cast_("int32")
    row.add_(1)
    assert row.tolist() == [2, 3] and x.tolist() == [[1.5, 2.5]]


def test_a_running_sum_over_all_axes_flattens_a_part_and_reaches_the_whole():
    x = fw.ones([2, 2, 2])
    assert x[1].cumsum_().shape == [4]
    assert x.tolist() == [[[1, 1], [1, 1]], [[1, 2], [3, 4]]]


def test_a_part_that_is_transposed_in_place_still_writes_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", PaddleStandIn("paddle"))
    x = fw.zeros([2, 2, 3])
    x[1].t_()[2, 0] = 5
    assert x[1].tolist() == [[0, 0, 5], [0, 0, 0]]


def test_a_leaf_that_is_cast_or_transposed_still_trains():
    x = fw.to_tensor([[1.0, 2.0]], stop_gradient=False)
    with pytest.raises(ValueError, match="no_grad"):
        x.cast_("float64")
    with fw.no_grad():
        x.cast_("float64").t_()
    (x * x).sum().backward()
    assert x.grad.dtype == "float64" and x.grad.tolist() == [[2], [4]]


def test_variants_differentiate_in_every_mode():
    def chain(x):
        y = x.clone().erfinv_().t_().cumprod_(0)
        return fw.where_(y > 0.1, y, y * y).hypot_(y.sin())

    fw.testing.check_vjp(chain, [UNIT], order=2)


def test_apply():
    x = fw.to_tensor([1.0])
    assert x.apply(lambda t: t * 2).tolist() == [2]
    assert x.apply(func=lambda t: t + 2).tolist() == [3] and x.tolist() == [1]
    assert x.apply_(lambda t: t * 4) is x and x.tolist() == [4]


@pytest.mark.parametrize("shape", [(7, 3), (3, 5), (2, 2, 2)])
@pytest.mark.parametrize("wrap", [False, True])
def test_fill_diagonal(shape, wrap):
    expected = np.zeros(shape)
    np.fill_diagonal(expected, 2, wrap)
    np.testing.assert_array_equal(fw.zeros(shape).fill_diagonal_(2, 0, wrap), expected)
