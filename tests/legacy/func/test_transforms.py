import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework.func import functional_call, grad, jacfwd, jacrev, jvp, value_and_grad, vjp, vmap

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 2))
OUTER = fw.to_tensor(1.0, stop_gradient=False)


def variable(array):
    return fw.to_tensor(array, stop_gradient=False)


def test_grad_over_trees_with_aux_and_unused_arguments():
    def loss(params, x, unused, *, scale):
        return scale * (params["w"] * x).sum() + params["b"][0] ** 2, {"x": x * 2, "note": "kept"}

    params = {"w": X[0], "b": [np.float64(3)]}
    (value, aux), (dparams, dunused) = value_and_grad(loss, (0, 2), has_aux=True)(
        params, fw.to_tensor(X[1]), W, scale=2.0
    )
    assert_allclose(value, 2 * X[0] @ X[1] + 9)
    assert_allclose(dparams["w"], 2 * X[1])
    assert float(dparams["b"][0]) == 6
    assert_array_equal(dunused, np.zeros_like(W))
    assert aux["note"] == "kept"
    assert value.stop_gradient and aux["x"].stop_gradient and dparams["w"].stop_gradient


def test_the_same_tensor_passed_twice_is_two_variables():
    x = fw.to_tensor(3.0)
    assert [float(g) for g in grad(lambda a, b: a * b * b, (0, 1))(x, x)] == [9, 18]


def test_python_control_flow_sees_values():
    assert [float(grad(lambda x: x * x if x > 0 else -x)(x)) for x in (2.0, -2.0)] == [4, -1]
    assert float(jvp(lambda x: x * x if x > 0 else -x, (2.0,), (1.0,))[1]) == 4


def test_vjp_can_be_pulled_back_repeatedly():
    y, pull_back = vjp(lambda x, w: {"y": x @ w}, X, W)
    assert_allclose(y["y"], X @ W)
    for cotangent in RNG.normal(size=(2, 5, 2)):
        dx, dw = pull_back({"y": cotangent})
        assert_allclose(dx, cotangent @ W.T)
        assert_allclose(dw, X.T @ cotangent)


def test_jvp_matches_tangents_by_key_and_gives_zeros_for_constants():
    def f(p):
        return (p["a"] * 2 + p["b"] * 3, fw.ones([2])), p["a"]

    _, (tangent, constant), aux = jvp(
        f, ({"a": 1.0, "b": 1.0},), ({"b": 10.0, "a": 1.0},), has_aux=True
    )
    assert (float(tangent), constant.tolist(), float(aux + 1)) == (32, [0, 0], 2)


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_jacobian_blocks(jacobian):
    blocks, aux = jacobian(lambda x, w: ({"y": x @ w, "s": w.sum()}, x), (0, 1), has_aux=True)(X, W)
    assert_allclose(blocks["y"][0], np.einsum("ik,lj->ijkl", np.eye(5), W))
    assert_allclose(blocks["y"][1], np.einsum("ik,jl->ijkl", X, np.eye(2)))
    assert_array_equal(blocks["s"][0], np.zeros((5, 3)))
    assert_array_equal(blocks["s"][1], np.ones((3, 2)))
    assert_array_equal(aux, X)


def test_vmap_axes():
    def f(p, name, *, shift):
        assert name == "shared"
        return {"y": p["x"] @ p["w"] + shift, "w": p["w"], "one": 1.0}

    mapped = vmap(f, in_axes=({"w": None, "x": -1}, None), out_axes={"y": 1, "w": None, "one": 0})
    result = mapped({"x": X.T, "w": fw.to_tensor(W)}, "shared", shift=np.arange(5.0))
    assert_allclose(result["y"], (X @ W).T + np.arange(5))
    assert_array_equal(result["w"], W)
    assert result["one"].tolist() == [1] * 5


def test_vmap_calls_the_function_once_and_nests():
    calls = []
    table = vmap(
        vmap(lambda a, b, log: log.append(a.shape) or (a * b).sum(), (None, 0, None)),
        (0, None, None),
    )
    assert_allclose(table(X, W.T, calls), X @ W)
    assert calls == [[3]]


def test_vmap_of_an_empty_batch():
    assert vmap(grad(lambda x: fw.sin(x).sum()))(np.zeros((0, 3))).shape == [0, 3]


def test_vmap_draws_for_each_example():
    draws = vmap(vmap(lambda _: fw.rand([])))(np.zeros((4, 4))).numpy()
    assert len(np.unique(draws)) == 16
    assert len(np.unique(vmap(lambda: fw.rand([]), axis_size=4, randomness="same")().numpy())) == 1


def test_the_tape_reaches_through_transforms():
    x, w = variable(X), variable(W)
    vmap(lambda row: jvp(lambda r: r @ w, (row,), (row,))[1])(x).sum().backward()
    assert_allclose(w.grad, X.T @ np.ones((5, 2)))
    assert_allclose(x.grad, np.ones((5, 2)) @ W.T)


def test_the_tape_works_inside_transforms():
    def slope(x):
        x.stop_gradient = False
        return fw.grad(fw.sin(x), x, create_graph=True)[0]

    for x in (fw.to_tensor(X), variable(X)):
        assert_allclose(vmap(slope)(x), np.cos(X))
        assert_allclose(jvp(slope, (x,), (np.ones_like(X),))[1], -np.sin(X))
        assert_allclose(grad(lambda x: slope(x).sum())(x), -np.sin(X))


def test_vmap_over_the_seeds_of_an_outside_graph_stays_differentiable():
    x = variable(X[0])
    y = x**3
    rows = vmap(lambda seed: fw.grad(y, x, seed, create_graph=True)[0])(np.eye(3))
    assert_allclose(rows, np.diag(3 * X[0] ** 2))
    assert_allclose(fw.grad(rows.sum(), x)[0], 6 * X[0])


def test_no_grad():
    w = variable(2.0)
    with fw.no_grad():
        slope = grad(lambda x: w * x * x)(3.0)
        assert vmap(lambda _: fw.is_grad_enabled())(X).tolist() == [False] * 5
    assert float(slope) == 12 and slope.stop_gradient
    assert float(grad(lambda x: x * fw.no_grad(lambda: x * x)())(3.0)) == 9


def test_functional_call_gives_per_example_gradients_and_leaves_the_layer_alone():
    layer = fw.nn.Linear(3, 2)
    before, x = layer.weight.numpy(), X.astype("float32")
    state = {"weight": W.astype("float32")}
    found = vmap(
        grad(lambda state, row: (functional_call(layer, state, row) ** 2).sum()), (None, 0)
    )(state, x)
    assert_allclose(found["weight"], np.einsum("bi,bj->bij", X, 2 * X @ W), rtol=1e-4, atol=1e-6)
    with pytest.raises(ValueError):
        functional_call(layer, state, fw.ones([7]))
    with pytest.raises(KeyError, match="no parameter or buffer 'wieght'"):
        functional_call(layer, {"wieght": W}, x)
    assert_array_equal(layer.weight, before)
    assert layer.weight.is_leaf and not layer.weight.stop_gradient


@pytest.mark.parametrize(
    "read", [float, bool, np.asarray, lambda x: x.numpy(), lambda x: x.tolist()]
)
def test_a_batched_tensor_cannot_be_read(read):
    with pytest.raises(TypeError, match="stands for all the examples"):
        vmap(read)(np.ones(1))


@pytest.mark.parametrize(
    "run",
    [lambda f: vmap(f)(X), lambda f: jvp(f, (X,), (X,)), lambda f: fw.func.jet(f, (X,), ([X, X],))],
)
def test_an_escaped_tensor_is_refused(run):
    kept = []
    run(lambda x: kept.append(x) or x)
    with pytest.raises(RuntimeError, match="escaped"):
        kept[0] + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(lambda x: x)(X), r"floating scalar, not float64\[5, 3\]"),
        (lambda: grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: grad(lambda x: x, has_aux=True)(1.0), "must return a pair"),
        (lambda: grad(lambda p: p["n"])({"n": 1}), r"argument 0\['n'\] is int64"),
        (lambda: grad(lambda x: x, 1)(1.0), "argnums is 1"),
        (lambda: jvp(fw.sin, X, X), "must be a tuple"),
        (lambda: jvp(fw.sin, (X,), (W,)), r"tangents\[0\] has shape \[3, 2\]"),
        (lambda: vjp(fw.sin, X)[1](W), "the cotangent has shape"),
        (lambda: vmap(fw.add)(X, W), r"args\[0\] has 5, args\[1\] has 3"),
        (lambda: vmap(fw.sin)(1.0), "no axis 0"),
        (lambda: vmap(fw.sin, None)(X), "no argument is mapped"),
        (lambda: vmap(fw.sin, (0, 0))(X), "does not fit"),
        (lambda: vmap(fw.sin, axis_size=2)(X), "axis_size is 2"),
        (lambda: vmap(fw.sin, out_axes=None)(X), "differs between examples"),
        (lambda: vmap(fw.sin, out_axes=2)(X), "out of range"),
        (lambda: vmap(lambda x: x.sum().backward())(variable(X)), "inside a function transform"),
        (
            lambda: vmap(lambda x: fw.grad(x * OUTER, [x, OUTER], allow_unused=True))(variable(X)),
            "outside",
        ),
    ],
)
def test_bad_calls_are_explained(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()
    assert fw.is_grad_enabled()
    x = variable(1.0)
    (x * 2).backward()
    assert float(x.grad) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_shared_state_survives_a_write_of_a_batch(compiled):
    layer, x = fw.nn.BatchNorm1D(3), fw.randn([2, 4, 3])
    before = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    with pytest.raises(RuntimeError, match="all examples share"):
        (fw.jit.to_static(vmap(layer)) if compiled else vmap(layer))(x)
    fw.testing.assert_trees_all_equal(before, dict(layer.state_dict()))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_from_a_closure_can_be_made_a_variable_inside(compiled):
    x = fw.to_tensor(X[0])

    def slope(w):
        x.stop_gradient = False
        return fw.grad((w * x * x).sum(), x, create_graph=True)[0].sum()

    gradient = fw.jit.to_static(grad(slope), full_graph=True) if compiled else grad(slope)
    for _ in range(2):
        assert_allclose(gradient(np.array(2.0)), 2 * X[0].sum())
    (x * x).sum().backward()
    assert_allclose(x.grad, 2 * X[0])


def test_draws_in_a_batched_branch_leave_the_random_stream_usable():
    draws = vmap(lambda x: fw.static.nn.cond(x > 0, lambda: fw.rand([]), lambda: -fw.rand([])))(
        np.array([1, -1, 1])
    )
    assert np.sign(draws.numpy()).tolist() == [1, -1, 1]
    assert len({*draws.abs().tolist(), float(fw.rand([]))}) == 4


def test_functional_call_of_a_layer_that_returns_its_parameter():
    class Coefficient(fw.nn.Layer):
        def __init__(self):
            super().__init__()
            self.value = self.create_parameter([3], dtype="float64")

        def forward(self):
            return {"value": self.value}

    layer = Coefficient()
    assert_allclose(
        grad(lambda x: (functional_call(layer, {"value": x})["value"] ** 2).sum())(X[0]), 2 * X[0]
    )


def test_axes_and_argnums_may_be_numpy_integers():
    assert_allclose(vmap(grad(fw.dot, np.int64(1)), np.int64(1), np.int32(1))(X, X), X)
    with pytest.raises(TypeError, match="argnums must be an int or a sequence of ints"):
        grad(fw.sum, "x")(X)
