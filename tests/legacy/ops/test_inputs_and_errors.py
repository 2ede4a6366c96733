"""Ordinary input is accepted, torch's spellings work or give advice, and errors name the line."""

import inspect

import numpy as np
import pandas as pd
import pytest

import framework as fw
from prim import DTypeError, ShapeError

GRID = np.arange(6.0).reshape(2, 3)


def matrix():
    return fw.to_tensor(GRID, "float32")


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (GRID.tolist(), "float32"),
        (tuple(GRID), "float32"),
        (range(3), "int64"),
        (np.float64(2.5), "float64"),
        (np.int32(2), "int32"),
        (np.True_, "bool"),
        (np.asfortranarray(GRID), "float64"),
        (GRID[::-1, ::-2], "float64"),
        (GRID.astype(">f4"), "float32"),
        (GRID.astype(">i2"), "int16"),
        (np.broadcast_to(GRID[0], (2, 3)), "float64"),
        (pd.Series([1.0, 2.0], index=[7, 3]), "float64"),
        (pd.Series([1, 2], dtype="Int64"), "int64"),
        (pd.DataFrame({"a": [1.0, 2.0], "b": [3, 4]}), "float64"),
    ],
)
def test_ordinary_data_is_accepted_everywhere(data, dtype):
    expected, tensor = np.asarray(data, dtype), fw.to_tensor(data)
    assert tensor.dtype == dtype
    np.testing.assert_array_equal(tensor, expected)
    np.testing.assert_array_equal(fw.flatten(data), expected.ravel())
    np.testing.assert_array_equal(fw.cumsum(data), expected.cumsum())
    for product in (tensor.astype("float64") * data, data * tensor.astype("float64")):
        np.testing.assert_array_equal(product, expected.astype("float64") ** 2)


def test_numpy_reductions_accept_a_tensor():
    x = matrix()
    assert [float(f(x)) for f in (np.sum, np.mean, np.max, np.min, np.prod, np.any)] == [
        15,
        2.5,
        5,
        0,
        0,
        1,
    ]
    assert np.sum(x, axis=1, keepdims=True).tolist() == [[3], [12]] and x.amax(dim=1).tolist() == [
        2,
        5,
    ]


def test_a_tensor_keeps_its_own_copy():
    array = GRID.copy()
    made, reshaped, assigned = (
        fw.to_tensor(array),
        fw.reshape(array, [2, 3]),
        fw.zeros([2, 3], "float64"),
    )
    assigned[:] = array
    array[:] = -1
    for tensor in (made, reshaped, assigned):
        np.testing.assert_array_equal(tensor, GRID)


def test_numpy_integers_and_tensors_serve_as_axes_and_sizes():
    x, one = matrix(), np.int64(1)
    assert x.sum(one).shape == x.sum(fw.to_tensor(1)).shape == x.max(np.array([1])).shape == [2]
    assert x.reshape(np.array([3, 2])).shape == x.reshape([fw.to_tensor(3), -one]).shape == [3, 2]
    assert x[one, one:].tolist() == x[fw.to_tensor(1), fw.to_tensor(1) :].tolist() == [4, 5]
    assert x.topk(fw.to_tensor(1), one)[0].shape == [2, 1]
    assert x.flip(np.array([0, 1])).tolist() == GRID[::-1, ::-1].tolist()
    assert x[pd.Series([False, True])].tolist() == x[pd.Series([1])].tolist() == [[3, 4, 5]]


def test_python_numbers_keep_their_digits_beside_float64():
    x = fw.zeros([2], "float64")
    x[0], x[1:] = 0.1, [0.1]
    assert x.tolist() == x.clip(0.1, 1).tolist() == fw.where(x > 1, x, 0.1).tolist() == [0.1, 0.1]
    assert fw.to_tensor([0.1, x[0]], "float64").tolist() == [0.1, 0.1]


def test_torch_spellings_that_work():
    x = fw.ones([2, 3], requires_grad=True, device="cpu")
    assert (
        x.requires_grad
        and not x.detach().requires_grad
        and x.detach().requires_grad_().requires_grad
    )
    assert fw.to_tensor([1.0], requires_grad=True).requires_grad
    y = matrix()
    np.testing.assert_array_equal(y.sum(dim=1, keepdim=True), GRID.sum(1, keepdims=True))
    np.testing.assert_array_equal(fw.cat([y, y], dim=1), np.hstack([GRID, GRID]))
    np.testing.assert_array_equal(y.permute(1, 0).contiguous().view(-1), GRID.T.ravel())
    np.testing.assert_array_equal(
        y.unsqueeze(dim=0).repeat(2, 1, 1).clamp(max=2).mul(2), [2 * GRID.clip(max=2)] * 2
    )
    assert (y.dim(), y.size, y.double().dtype, y.long().dtype) == (2, 6, fw.float64, fw.int64)
    np.testing.assert_allclose(y.softmax(dim=0).sum(0), 1, rtol=1e-6)
    assert 5 in y and 6 not in y
    assert (y.size, y.size(), y.size(-1)) == (np.prod(y.shape), y.shape, y.shape[-1])
    assert y.to("cpu") is y and y.to(y.device, fw.float16).dtype == fw.float16


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda x: x.max(dim=1), "argmax"),
        (lambda x: x.sort(dim=1), "argsort"),
        (lambda x: x.split(2, dim=0), "number of pieces"),
        (lambda x: x.gather(dim=1, index=fw.to_tensor([[0], [1]])), "take_along_axis"),
        (lambda x: fw.transpose(x, 0, 1), "swapaxes"),
        (lambda x: fw.zeros(2, 3), r"\[2, 3\]"),
        (lambda x: fw.randn(2, 3, 4, 5), r"\[2, 3, 4, 5\]"),
        (lambda x: fw.randint(5, (2,)), "shape="),
        (lambda x: x.max(x), "maximum"),
        (lambda x: x.sum(axis=0, dim=1), "only one"),
    ],
)
def test_torch_spellings_that_say_what_to_write(habit, advice):
    with pytest.raises(TypeError, match=advice):
        habit(matrix())


MISTAKES = [
    ("add", ShapeError, lambda x: x + x.T),
    ("add", ShapeError, lambda x: x + np.ones(4, "float32")),
    ("matmul", ShapeError, lambda x: x @ x),
    ("matmul", DTypeError, lambda x: x @ x.T.astype("float64")),
    ("bitwise_and", DTypeError, lambda x: x & x),
    ("remainder", DTypeError, lambda x: (x > 0) % (x > 1)),
    ("floor_divide", DTypeError, lambda x: True // (x > 1)),
    ("pow", DTypeError, lambda x: (x > 0) ** True),
    ("abs", DTypeError, lambda x: abs(x > 0)),
    ("matmul", DTypeError, lambda x: (x > 0) @ (x.T > 0)),
    ("einsum", DTypeError, lambda x: fw.einsum("ij->i", x > 0)),
    ("where", ShapeError, lambda x: fw.where(x > 0, x, x.T)),
    ("logaddexp", ShapeError, lambda x: fw.logaddexp(x, x.T)),
    ("hypot", ShapeError, lambda x: fw.hypot(x, x.T)),
    ("lerp", ShapeError, lambda x: x.lerp(x.T, 0.5)),
    ("clip", ShapeError, lambda x: x.clip(x.T, 1)),
    ("sum", ShapeError, lambda x: x.sum(2)),
    ("logsumexp", ShapeError, lambda x: x.logsumexp([0, 0])),
    ("prod", ShapeError, lambda x: x.prod(2)),
    ("cumsum", ShapeError, lambda x: x.cumsum(-3)),
    ("reshape", ShapeError, lambda x: x.reshape([4, -1])),
    ("reshape", ShapeError, lambda x: x.reshape([5])),
    ("transpose", ShapeError, lambda x: x.transpose([0, 0])),
    ("concat", ShapeError, lambda x: fw.concat([x, x.T])),
    ("stack", DTypeError, lambda x: fw.stack([x, x.astype("float64")])),
    ("split", ShapeError, lambda x: x.split(2, 1)),
    ("broadcast_to", ShapeError, lambda x: x.broadcast_to([3, 3])),
    ("topk", ShapeError, lambda x: x.topk(4)),
    ("gather", DTypeError, lambda x: x.gather(x[0])),
    ("scatter", ShapeError, lambda x: x.scatter([0], x)),
    ("getitem", IndexError, lambda x: x[2]),
    ("getitem", IndexError, lambda x: x[0, 0, 0]),
    ("getitem", IndexError, lambda x: x[x[0] > 0]),
    ("getitem", IndexError, lambda x: x[0.5]),
    ("setitem", ShapeError, lambda x: x.clone().__setitem__(0, [1, 2])),
    ("einsum", ShapeError, lambda x: fw.einsum("ij,ij->i", x, x.T)),
    ("einsum", ShapeError, lambda x: fw.einsum("ii", x)),
    ("dot", ShapeError, lambda x: x.dot(x[0])),
    ("inv", ShapeError, lambda x: fw.linalg.inv(x)),
    ("solve", ShapeError, lambda x: fw.linalg.solve(x[:, :2], x.T)),
    ("pad", ShapeError, lambda x: fw.pad(x, [1])),
]


@pytest.mark.parametrize("static", [False, True], ids=["eager", "static"])
@pytest.mark.parametrize(("name", "kind", "mistake"), MISTAKES)
def test_an_error_names_the_op_the_operands_and_the_line(name, kind, mistake, static):
    with pytest.raises(kind) as caught:
        if static:
            fw.enable_static()
            with fw.static.program_guard(fw.static.Program()):
                mistake(fw.static.data("x", [2, 3]))
        else:
            mistake(matrix())
    message = str(caught.value)
    assert message.startswith(f"{name}(") and "[2, 3]" in message.replace("[2, 2]", "[2, 3]")
    assert (
        message.endswith(f"(at {__file__}:{inspect.getsourcelines(mistake)[1]})")
        and message.count("(at ") == 1
    )


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[[0, 2]],
        lambda x: x.gather([-3]),
        lambda x: x.take([6]),
        lambda x: x.scatter([2], x[:1]),
        lambda x: x.index_add([3], 1, x[:, :1]),
        lambda x: x.put_along_axis([[3], [0]], 1.0, 1, "amax"),
    ],
)
def test_an_index_out_of_range_is_an_error(mistake):
    with pytest.raises(IndexError, match="out of bounds"):
        mistake(matrix())


def test_a_matrix_that_cannot_be_factored_is_named():
    with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[1\] is singular"):
        fw.linalg.inv(fw.stack([fw.eye(2), fw.ones([2, 2])]))
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        fw.linalg.cholesky(-fw.eye(2))


@pytest.mark.parametrize(
    "beyond",
    [
        lambda x: fw.to_tensor(np.ones([1] * 33)),
        lambda x: fw.zeros([1] * 33),
        lambda x: x.reshape([1] * 33),
        lambda x: x.expand([1] * 33),
        lambda x: x.unsqueeze(0),
        lambda x: x[None],
        lambda x: x[[[0]]],
        lambda x: fw.stack([x]),
    ],
)
def test_32_dimensions_work_and_33_are_refused(beyond):
    x = fw.full([1] * 32, 3.0, requires_grad=True)
    (x * x).T.cumsum(-1).sum().backward()
    assert x.grad.item() == 6
    with pytest.raises(ShapeError, match="limit of 32"):
        beyond(x)


@pytest.mark.parametrize(("name", "ours"), [("tensor", "to_tensor"), ("optim", "optimizer")])
def test_a_name_from_torch_says_what_to_write(name, ours):
    with pytest.raises(AttributeError, match=f"Write fw.{ours}"):
        getattr(fw, name)


@pytest.mark.parametrize(
    ("source", "asked", "expected"),
    [
        ([0, 3], [3, 0], [3, 0]),
        ([0, 2, 3], [-1, 6], [0, 6]),
        ([0, 2, 3], [0, -1], [0, 6]),
        ([5, 0], [0, -1], [0, 5]),
        ([4, 0, 3], [0, -1, 3], [0, 4, 3]),
    ],
)
def test_an_empty_tensor_is_reshaped_as_in_paddle(source, asked, expected):
    assert fw.zeros(source).reshape(asked).shape == expected


def test_a_zero_past_the_last_axis_cannot_empty_a_tensor():
    with pytest.raises(ValueError, match="6 elements do not fill"):
        fw.zeros([6]).reshape([-1, 0])
