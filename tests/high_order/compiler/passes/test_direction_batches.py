"""Derivatives along a batch of directions, against closed forms and eager mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework.compiler import compiler_options
from framework.compiler.passes.reasons import TransformReason
from framework.func import grad, hessian, jacfwd, jet, jvp, vjp, vmap

RNG = np.random.default_rng(0)

square = prim.register_primitive(
    "reverse_only_square", numpy=np.square, infer=lambda x: x, vjp=lambda g, _, x: 2 * g * x
)
cube = prim.register_primitive(
    "cube_by_reverse_only_square",
    numpy=lambda x: x**3,
    infer=lambda x: x,
    vjp=lambda g, _, x: 3 * g * x * x,
    jvp=lambda tangents, _, x: 3 * tangents[0] * square(x),
)


def run(function, *arrays):
    step = fw.jit.to_static(function, full_graph=True)
    tensors = list(map(fw.to_tensor, arrays))
    with compiler_options(verify=True):
        return step(*tensors).numpy(), step.explain(*tensors)


def ridge(w):
    return lambda x: fw.sin(x @ w).sum()


def curvatures(w, x, v):
    """The second derivative of `ridge(w)` at each point along each direction."""
    return -np.sin(x @ w) @ ((v @ w) ** 2).T


def hv(f, x, v):
    return jvp(grad(f), (x,), (v,))[1]


def twice(f, x, v, u=None):
    return jvp(lambda x: jvp(f, (x,), (v,))[1], (x,), (v if u is None else u,))[1]


SUMS = {
    "elementwise": lambda f, x, vs: vmap(lambda v: (hv(f, x, v) * v).sum())(vs).sum(),
    "dot": lambda f, x, vs: vmap(lambda v: fw.dot(v, hv(f, x, v)))(vs).sum(),
    "matmul": lambda f, x, vs: vmap(lambda v: v @ hv(f, x, v))(vs).mean() * len(vs),
    "outside": lambda f, x, vs: (vmap(lambda v: hv(f, x, v))(vs) * vs).sum(),
    "transposed": lambda f, x, vs: (vs.T * vmap(lambda v: hv(f, x, v), out_axes=1)(vs)).sum(),
    "scaled": lambda f, x, vs: vmap(lambda v: -(hv(f, x, v) * v).sum() / 4)(vs).sum() * -4,
    "jvp twice": lambda f, x, vs: vmap(lambda v: twice(f, x, v))(vs).sum(),
    "jet": lambda f, x, vs: vmap(lambda v: jet(f, (x,), ([v, None],))[1][1])(vs).sum(),
}


@pytest.mark.parametrize("total", SUMS.values(), ids=list(SUMS))
@pytest.mark.parametrize("sizes", [(5, 3, 4), (4, 4, 4)])
@pytest.mark.parametrize("points", ["one", "shared directions", "own directions"])
def test_a_sum_over_directions_travels_as_one_stream(total, sizes, points):
    count, directions, width = sizes
    w, x = RNG.normal(size=(width, 6)), RNG.normal(size=(count, width))
    v = RNG.normal(size=(count, directions, width))
    if points == "one":
        found, explanation = run(lambda w, x, v: total(ridge(w), x, v), w, x[0], v[0])
        expected = curvatures(w, x[0], v[0]).sum()
    else:
        axis = 0 if points == "own directions" else None

        def mapped(w, x, v):
            return vmap(lambda x, v: total(ridge(w), x, v), (0, axis))(x, v)

        found, explanation = run(mapped, w, x, v[0] if axis is None else v)
        expected = [curvatures(w, x[k], v[0 if axis is None else k]).sum() for k in range(count)]
    assert_allclose(found, expected, rtol=1e-11)
    assert explanation.of(TransformReason.SUMMED)[0].facts["directions"] == directions


OTHER_USES = {
    "each": lambda f, x, vs: vmap(lambda v: (hv(f, x, v) * v).sum())(vs),
    "squared": lambda f, x, vs: (vmap(lambda v: (hv(f, x, v) * v).sum())(vs) ** 2).sum(),
    "weighted": lambda f, x, vs: (vmap(lambda v: twice(f, x, v))(vs) * vs[:, 0]).sum(),
    "selected": lambda f, x, vs: fw.where(
        vs[:, 0] > 0, vmap(lambda v: twice(f, x, v))(vs), 0
    ).sum(),
    "one of them": lambda f, x, vs: vmap(lambda v: twice(f, x, v))(vs)[1:].sum(),
    "terms kept": lambda f, x, vs: vmap(lambda v: hv(f, x, v) * v)(vs).sum(0),
    "another vector": lambda f, x, vs: vmap(lambda v: (hv(f, x, v) * x).sum())(vs).sum(),
    "crossed": lambda f, x, vs: (vmap(lambda v: hv(f, x, v))(vs) * vs.T).sum(),
    "trace": lambda f, x, vs: fw.trace(vmap(lambda v: hv(f, x, v))(vs)),
    "trace along other constants": lambda f, x, vs: fw.trace(
        vmap(lambda v: hv(f, x, v))(fw.tril(fw.ones([4, 4], x.dtype)))
    ),
    "outer product": lambda f, x, vs: vmap(lambda v: fw.outer(hv(f, x, v), v))(vs).sum(),
    "every pair": lambda f, x, vs: (vmap(lambda v: hv(f, x, v))(vs) @ vs.T).sum(),
    "over directions": lambda f, x, vs: (vs.T @ vmap(lambda v: hv(f, x, v))(vs)).sum(),
    "product used again": lambda f, x, vs: vmap(lambda v: (h := hv(f, x, v)) @ v + h[0])(vs).sum(),
    "two lines": lambda f, x, vs: vmap(lambda v: twice(f, x, v, v * v))(vs).sum(),
    "partial gradient": lambda f, x, vs: vmap(
        lambda v: jvp(lambda x: grad(lambda y: f(y * x))(x), (x,), (v,))[1] @ v
    )(vs).sum(),
    "moving seed": lambda f, x, vs: vmap(
        lambda v: jvp(lambda x: vjp(fw.sin, x)[1](x)[0], (x,), (v,))[1] @ v
    )(vs).sum(),
    "function of the direction": lambda f, x, vs: vmap(
        lambda v: hv(lambda x: f(x * v), x, v) @ v + twice(lambda x: f(x + v), x, v)
    )(vs).sum(),
}


@pytest.mark.parametrize("use", OTHER_USES.values(), ids=list(OTHER_USES))
def test_any_other_use_keeps_the_directions_apart(use):
    def mapped(w, x, v):
        return vmap(lambda x: use(ridge(w), x, v))(x)

    # Equal sizes, so that no mistaken axis could be an error.
    arrays = RNG.normal(size=(3, 4, 4))
    found, explanation = run(mapped, *arrays)
    assert_allclose(found, mapped(*map(fw.to_tensor, arrays)).numpy(), rtol=1e-10)
    assert not explanation.of(TransformReason.SUMMED)


def by_products(f):
    return lambda x: vmap(lambda v: hv(f, x, v))(fw.eye(len(x), dtype=x.dtype))


@pytest.mark.parametrize("matrix", [hessian, lambda f: jacfwd(grad(f)), by_products])
@pytest.mark.parametrize("width", [33, 70])
def test_the_trace_of_a_large_hessian(matrix, width):
    w, x = RNG.normal(size=(width, 6)), RNG.normal(size=(5, width))
    expected = curvatures(w, x, np.eye(width))
    found, explanation = run(lambda w, x: vmap(lambda x: fw.trace(matrix(ridge(w))(x)))(x), w, x)
    assert_allclose(found, expected.sum(1), rtol=1e-11)
    assert explanation.of(TransformReason.SUMMED)
    found, _ = run(lambda w, x: vmap(lambda x: matrix(ridge(w))(x).diagonal())(x), w, x)
    assert_allclose(found, expected, rtol=1e-11)
    found, _ = run(lambda w, x: fw.trace(matrix(ridge(w))(x), 1), w, x[0])
    assert_allclose(found, -np.sin(x[0] @ w) @ (w[1:] * w[:-1]).sum(0), rtol=1e-11)


def test_fourth_derivatives_and_their_gradient():
    def total(w, x, vs):
        def fourth(v):
            return twice(lambda x: twice(ridge(w), x, v), x, v)

        return vmap(fourth)(vs).sum()

    w, x, v = RNG.normal(size=(4, 6)), RNG.normal(size=4), RNG.normal(size=(3, 4))
    found, explanation = run(lambda w, x, v: grad(total, 1)(w, x, v), w, x, v)
    assert_allclose(found, w @ (np.cos(x @ w) * ((v @ w) ** 4).sum(0)), rtol=1e-11)
    assert explanation.of(TransformReason.SUMMED)


def test_the_gradient_for_the_directions():
    w, x, v = RNG.normal(size=(4, 6)), RNG.normal(size=4), RNG.normal(size=(3, 4))
    found, _ = run(lambda w, x, v: grad(SUMS["dot"], 2)(ridge(w), x, v), w, x, v)
    assert_allclose(found, -2 * (v @ w * np.sin(x @ w)) @ w.T, rtol=1e-11)


def test_a_forward_rule_that_cannot_be_differentiated_leaves_the_gradient_in_place():
    x, v = RNG.normal(size=4), RNG.normal(size=(3, 4))
    found, explanation = run(lambda x, v: SUMS["dot"](lambda x: cube(x).sum(), x, v), x, v)
    assert_allclose(found, (6 * x * v * v).sum(), rtol=1e-12)
    assert not explanation.of(TransformReason.SUMMED)


def test_a_saved_model_holds_a_batch_of_directions_as_ordinary_ops(tmp_path):
    w, x = RNG.normal(size=(40, 6)), RNG.normal(size=(5, 40))
    function = vmap(lambda x: fw.trace(hessian(ridge(fw.to_tensor(w)))(x)))
    path = str(tmp_path / "model")
    fw.jit.save(fw.jit.to_static(function), path, [fw.static.InputSpec([None, 40], "float64")])
    found = fw.jit.load(path)(fw.to_tensor(x)).numpy()
    assert_allclose(found, curvatures(w, x, np.eye(40)).sum(1), rtol=1e-11)
