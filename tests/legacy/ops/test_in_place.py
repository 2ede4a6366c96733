"""In-place methods give a tensor a new value, and whatever saved the old one keeps it."""

import numpy as np
import pytest

import framework as fw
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
