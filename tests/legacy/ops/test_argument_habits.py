"""Arguments as users of Paddle and torch give them: each means what they mean, or is refused."""

import inspect
from typing import Any, get_args

import numpy as np
import pytest

import framework as fw

F = fw.nn.functional
M = np.arange(6.0).reshape(2, 3)


def test_a_list_keeps_its_digits_beside_float64():
    x = fw.to_tensor(M[0])
    assert (x - [0.1, 0.2, 0.3]).tolist() == (M[0] - [0.1, 0.2, 0.3]).tolist()
    assert (x == [0, 1 + 1e-10, 2]).tolist() == [True, False, True]
    assert fw.where(x > 0, x, [0.1] * 3)[0].item() == 0.1
    assert (x.astype("float32") * [0.1] * 3).dtype == fw.float32


def test_several_axes_or_counts_one_by_one():
    m = fw.to_tensor(M)
    np.testing.assert_array_equal(m.flip(0, 1), M[::-1, ::-1])
    np.testing.assert_array_equal(m.tile(2, 3), np.tile(M, (2, 3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: fw.flip(m, 0, 1), "one list"),
        (lambda m: m[None, None].squeeze(0, 1), "one list"),
        (lambda m: F.dropout(m, 0.5, False), "training=False"),
        (lambda m: m.std(False), "is the axis"),
        (lambda m: m.astype("int64").set_value(m), "cannot hold"),
        (lambda m: m.clip(1, -1), "above max"),
    ],
)
def test_what_would_silently_mean_something_else_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fw.to_tensor(M))


def test_keywords_and_orders_from_torch():
    m = fw.to_tensor(M)
    np.testing.assert_array_equal(m.sum(1, True), M.sum(1, keepdims=True))
    np.testing.assert_array_equal(m.clone().add_(m, alpha=-3), -2 * M)
    np.testing.assert_array_equal(fw.subtract(m, 0.1, alpha=2), M - 0.2)
    assert m[None].flatten(start_dim=1).shape == [1, 6]
    assert m.mean(dtype="float32").dtype == fw.float32
    assert F.mse_loss(m, target=m + 2).item() == 4
    np.testing.assert_allclose(F.normalize(m, dim=1, eps=100.0), M / 100)
    assert F.one_hot(fw.to_tensor([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_sizes_from_numpy():
    assert [part.shape for part in fw.split(M, np.array([1, 2]), 1)] == [[2, 1], [2, 2]]
    assert [part.shape for part in fw.tensor_split(M, np.array([2]), 1)] == [[2, 2], [2, 1]]
    np.testing.assert_array_equal(fw.tensordot(M, M.T, np.int64(1)), M @ M.T)


def test_uniform_defaults_to_the_unit_interval():
    draws = fw.uniform([500])
    assert 0 <= draws.min() < 0.1 < 0.9 < draws.max() < 1


@pytest.mark.parametrize("batch", [2, 3])
def test_solve_takes_a_vector_for_each_matrix(batch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(batch, 3, 3)), rng.normal(size=(batch, 3))
    np.testing.assert_allclose(np.einsum("bij,bj->bi", a, fw.linalg.solve(a, b).numpy()), b)
    np.testing.assert_allclose(
        np.einsum("bi,bij->bj", fw.linalg.solve(a, b, left=False).numpy(), a), b
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mse_loss", [M.T]),
        ("softmax", [3]),
        ("cross_entropy", [[0, 1, 2]]),
        ("layer_norm", [3, M[:, 0]]),
    ],
)
def test_network_functions_name_themselves_their_operands_and_the_line(name, arguments):
    with pytest.raises(
        ValueError, match=rf"^{name}\(float64\[2, 3\].*test_argument_habits.py:\d+\)$"
    ):
        getattr(F, name)(fw.to_tensor(M), *arguments)


@pytest.mark.parametrize("wrapper", [lambda f: f, fw.jit.to_static])
@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (lambda x: fw.sum([x[0], 2 * x[1], 7.0]), [1, 2, 0]),
        (lambda x: fw.sum(x * [x[1], 0.0, 0.0]), [1, 0, 0]),
        (lambda x: fw.trace([[x[0], x[1]], [0, 3 * x[2]]]), [1, 0, 3]),
        (lambda x: assigned(x * 1, [x[2], x[2]]).sum(), [0, 0, 3]),
        (lambda x: F.pad(x, [2, 1], value=x[0]).sum(), [4, 1, 1]),
    ],
)
def test_tensors_in_lists_and_fills_keep_their_gradients(function, slopes, wrapper):
    x = fw.to_tensor(M[0], stop_gradient=False)
    assert fw.grad(wrapper(function)(x), x)[0].tolist() == slopes


def assigned(y, items):
    y[:2] = items
    return y


def number_options():
    """Each option typed as a float, of each function whose other arguments can all be matrices."""
    functions = {
        f for module in (fw, F, fw.linalg) for f in vars(module).values() if inspect.isfunction(f)
    }
    for function in sorted(functions, key=lambda f: f.__name__):
        parameters = inspect.signature(function).parameters.values()
        required = [p for p in parameters if p.default is p.empty]
        if function.__name__ not in NEED_SPECIAL_OPERANDS and all(
            p.annotation is Any for p in required
        ):
            options = [
                p.name for p in parameters if float in (p.annotation, *get_args(p.annotation))
            ]
            yield from (
                pytest.param(function, len(required), o, id=f"{function.__name__}-{o}")
                for o in options
            )


VOLUME = np.ones((1, 1, 2, 2, 2))
OPERANDS = {
    "avg_pool3d": [VOLUME, 2],
    "cosine_embedding_loss": [M, M, [1, -1]],
    "dice_loss": [M, [[0], [1]]],
    "dropout3d": [VOLUME],
    "embedding": [[0, 1], M],
    "multi_margin_loss": [M, [0, 1]],
}
NEED_SPECIAL_OPERANDS = {
    "avg_pool2d",
    "batch_norm",
    "cond",
    "dropout2d",
    "layer_norm",
    "lstsq",
    "matrix_norm",
}
NEED_SPECIAL_OPERANDS |= {
    "baddbmm",
    "baddbmm_",
    "bernoulli",
    "diag",
    "histogram",
    "histogram_bin_edges",
    "rms_norm",
    "scaled_dot_product_attention",
    "uniform",
}


@pytest.mark.parametrize(("function", "count", "option"), list(number_options()))
def test_a_trainable_option_gets_a_gradient_or_is_refused(function, count, option):
    arrays = np.random.default_rng(0).uniform(0.1, 0.9, (count, 3, 3))
    matrices = map(fw.to_tensor, OPERANDS.get(function.__name__, arrays))
    try:
        result = function(*matrices, **{option: fw.to_tensor(0.4, "float64", stop_gradient=False)})
    except TypeError as error:
        assert "needs a gradient" in str(error)
    else:
        assert result.dtype.kind != "f" or not result.stop_gradient


def test_a_place_is_a_class():
    assert not isinstance(fw.CPUPlace(), fw.CUDAPlace)
    assert not fw.CPUPlace().is_cuda_pinned_place()
    assert isinstance(fw.zeros([1], device="cpu").place, fw.CPUPlace)


def test_limits_are_python_numbers():
    limits = fw.finfo("float16")
    assert limits.max * 2 == 131008 and 1 + limits.eps / 4 > 1
    assert (limits.bits, limits.nmant, limits.dtype) == (16, 10, "float16")


def test_small_conveniences():
    x = fw.to_tensor([[1.0, 2.0]], "float64", stop_gradient=False)
    assert x.gradient() is None and (x.itemsize, x.to("cpu").get_device()) == (8, -1)
    (x * x).backward()
    np.testing.assert_array_equal(x.gradient(), [[2, 4]])
    np.testing.assert_array_equal(x.new_full([2], 0.1).numpy(), [0.1, 0.1])
    assert [y.dtype for y in (x.byte(), x.short(), x.float32())] == ["uint8", "int16", "float32"]
    assert [part.tolist() for part in x.split_with_sizes([1, 1], 1)] == [[[1]], [[2]]]
    assert fw.permute(x, 1, 0).shape == fw.permute(x, dims=[1, 0]).shape == [2, 1]
    assert fw.broadcast_shapes([1, 2], [3, 1], [1]) == [3, 2]
    assert fw.is_empty(x[:0]) and not fw.is_empty(x)
    assert fw.increment(counter := fw.to_tensor([1])) is counter and fw.tolist(counter) == [2]
    assert fw.as_tensor(x).stop_gradient and not fw.asarray(1.0, requires_grad=True).stop_gradient
    with pytest.raises(TypeError, match="bfloat16"):
        x.to("cpu", "bfloat16")


def test_print_options_hold_for_tensors_alone(monkeypatch):
    monkeypatch.setattr("framework.core.printing._options", {})
    before = np.get_printoptions()
    fw.set_printoptions(2, 4, 1)
    assert "[0.33, ..., 1.67]" in repr(fw.arange(1, 6) / 3)
    fw.set_printoptions(sci_mode=True)
    assert "[1.25e+02]" in repr(fw.to_tensor([125.0]))
    assert np.get_printoptions() == before
