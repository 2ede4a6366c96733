"""Every way to a gradient gives dL/d(real part) + i dL/d(imaginary part), as Paddle does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework.compiler.cpu.reasons import Fallback
from framework.compiler.passes.reasons import GradientReason
from tests.deferring import always_deferring

RNG = np.random.default_rng(0)
Z, SEED = RNG.normal(size=(2, 4)) + 1j * RNG.normal(size=(2, 4))
# For a holomorphic function, the gradient is the seed times the conjugate of the derivative.
EXPECTED = SEED * np.conj(3 * Z**2)


def leaf(array):
    return fw.to_tensor(array, stop_gradient=False)


def cube(z):
    return z * z * z


class Cube(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return cube(z)

    @staticmethod
    def backward(ctx, gradient):
        (z,) = ctx.saved_tensor()
        return gradient * (3 * z * z).conj()


class CubeInNumPy(Cube):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return fw.to_tensor(z.numpy() ** 3)


custom_cube = fw.func.custom_jvp(cube)
custom_cube.defjvp(lambda zs, dzs: (cube(*zs), 3 * zs[0] ** 2 * dzs[0]))


def by_backward(function, z, seed):
    z.clear_gradient(False)
    function(z).backward(seed)
    return z.grad


def by_hook(function, z, seed):
    seen = []
    inner = z * 1
    inner.register_hook(lambda gradient: seen.append(gradient) or gradient * 1j)
    (turned,) = fw.grad(function(inner), z, seed)
    return (seen[0] + turned / 1j) / 2


ROUTES = {
    "grad": lambda function, z, seed: fw.grad(function(z), z, seed)[0],
    "backward": by_backward,
    "hook": by_hook,
    "vjp": lambda function, z, seed: fw.func.vjp(function, z)[1](seed)[0],
    "loss": lambda function, z, seed: fw.func.grad(
        lambda z: (seed.conj() * function(z)).real().sum()
    )(z),
}
FUNCTIONS = {
    "ops": cube,
    "pylayer": Cube.apply,
    "callback": CubeInNumPy.apply,
    "custom_jvp": custom_cube,
    "recompute": lambda z: fw.recompute(cube, z),
    "scan": lambda z: fw.func.scan(lambda c, x: (c * x, None), z, fw.stack([z, z]))[0],
    "vmap": fw.func.vmap(cube),
}


def deferred(function):
    def run(*args):
        with always_deferring():
            return [function(*args).numpy() for _ in range(2)][-1]

    return run


@pytest.mark.parametrize(
    "mode", [lambda f: f, fw.jit.to_static, deferred], ids=["eager", "jit", "auto"]
)
@pytest.mark.parametrize(
    ("route", "function"),
    [*((route, "ops") for route in ROUTES), *(("grad", name) for name in list(FUNCTIONS)[1:])],
)
def test_the_convention(mode, route, function):
    gradient = mode(lambda z, seed: ROUTES[route](FUNCTIONS[function], z, seed))
    assert_allclose(gradient(leaf(Z), fw.to_tensor(SEED)), EXPECTED)


def test_a_gradient_passes_back_through_a_compiled_function():
    assert_allclose(ROUTES["grad"](fw.jit.to_static(cube), leaf(Z), fw.to_tensor(SEED)), EXPECTED)


@pytest.mark.parametrize("compile", [False, True])
def test_a_program_takes_complex_feeds(compile):
    program = fw.static.Program()
    with fw.static.program_guard(program):
        z, seed = (fw.static.data(name, [None], "complex128") for name in ("z", "seed"))
        z.stop_gradient = False
        gradients = fw.static.gradients(cube(z), z, seed)
    (found,) = fw.static.Executor(compile=compile).run(program, {"z": Z, "seed": SEED}, gradients)
    assert_allclose(found, EXPECTED)


def test_check_vjp_finds_a_missing_conjugate():
    class Unconjugated(Cube):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3 * ctx.saved_tensor()[0] ** 2

    fw.testing.check_vjp(Cube.apply, [Z], order=3)
    with pytest.raises(AssertionError, match="order 1"):
        fw.testing.check_vjp(Unconjugated.apply, [Z], order=1)


@pytest.mark.parametrize("jacobian", [fw.func.jacfwd, fw.func.jacrev])
def test_a_jacobian_has_both_parts_of_a_result_and_refuses_to_guess_a_direction(jacobian):
    with pytest.raises(prim.DTypeError, match="two directions"):
        jacobian(cube)(Z)
    assert_allclose(jacobian(lambda x: fw.exp(1j * x))(Z.real), np.diag(1j * np.exp(1j * Z.real)))


def test_the_branch_not_taken_adds_nothing_through_either_part():
    def guarded(x):
        z = fw.complex(fw.sqrt(x), 2 * fw.sqrt(x))
        return fw.where(x > 0, (z.conj() * (1 + 1j)).imag(), 0)

    x = np.array([-1.0, 4.0])
    for function in (guarded, fw.jit.to_static(guarded)):
        assert fw.grad(function(point := leaf(x)), point)[0].tolist() == [0, -0.25]
        assert fw.func.jvp(function, [x], [np.ones(2)])[1].tolist() == [0, -0.25]


def test_a_tangent_with_known_zeros_survives_a_transform_in_which_they_would_cancel():
    def spectrum(x):
        return fw.fft.fft(fw.concat([x, fw.zeros([2], "float64")]))

    tangent = np.array([1.0, 3.0])
    assert_allclose(fw.func.jvp(spectrum, [tangent], [tangent])[1], np.fft.fft(tangent, 4))


def test_a_schroedinger_residual_keeps_taylor_mode():
    fw.seed(0)
    net = fw.nn.Sequential(fw.nn.Linear(2, 8), fw.nn.Tanh(), fw.nn.Linear(8, 2)).astype("float64")

    def derivative(h, points, column):
        parts = (fw.grad(y, points, create_graph=True)[0][:, column] for y in (h.real(), h.imag()))
        return fw.complex(*parts)

    def step(points):
        h = fw.as_complex(net(points)) * fw.exp(1j * points[:, 0])
        h_xx = derivative(derivative(h, points, 0), points, 0)
        residual = 1j * derivative(h, points, 1) + 0.5 * h_xx + h * h.conj() * h
        return fw.grad(residual.abs().square().mean(), net.parameters())

    points = leaf(RNG.normal(size=(20, 2)))
    compiled = fw.jit.to_static(step, full_graph=True)
    fw.testing.assert_trees_all_close(compiled(points), step(points), rtol=1e-9, atol=1e-12)
    explanation = compiled.explain(points)
    assert len(explanation.of(GradientReason.FORWARD)) == 6
    assert not explanation.of(Fallback)


def test_compiled_arithmetic_stays_in_range():
    def function(x, y):
        return x / y, fw.exp(y * 0 + (89 + 0.785j))

    pair = [
        np.array([3e30 + 1e30j, 1e-30j], "complex64"),
        np.array([1e30 - 2e30j, 2e-30], "complex64"),
    ]
    for found, expected in zip(
        fw.jit.to_static(function)(*pair), function(*map(fw.to_tensor, pair)), strict=True
    ):
        assert expected.isfinite().all()
        assert_allclose(prim.as_real(found), prim.as_real(expected), 1e-5)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSProp"])
@pytest.mark.parametrize("mode", [lambda f: f, fw.jit.to_static], ids=["eager", "jit"])
def test_an_optimizer_treats_a_complex_parameter_as_a_pair_of_reals(name, mode):
    def trained(parameter, as_complex):
        clip = fw.nn.ClipGradByGlobalNorm(1.0)
        optimizer = getattr(fw.optimizer, name)(0.1, parameters=[parameter], grad_clip=clip)

        @mode
        def step():
            (cube(as_complex(parameter)) - SEED).abs().sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        for _ in range(3):
            step()
            optimizer.set_state_dict(optimizer.state_dict())
        return as_complex(parameter)

    assert_allclose(trained(leaf(Z), lambda z: z), trained(leaf(prim.as_real(Z)), fw.as_complex))


def test_clipping_counts_both_parts():
    z = leaf(Z)
    cube(z).backward(fw.to_tensor(SEED))
    norm = fw.nn.utils.clip_grad_norm_([z], 1.0)
    assert_allclose(norm, np.linalg.norm(EXPECTED), strict=True)
    assert_allclose(z.grad, EXPECTED / np.linalg.norm(EXPECTED), 1e-6)


def test_jacobian_descent_treats_a_complex_parameter_as_a_pair_of_reals():
    def direction(parameter, as_complex):
        y = cube(as_complex(parameter)).sum()
        fw.autojac.backward([y.real(), y.abs()])
        fw.autojac.jac_to_grad([parameter], fw.autojac.aggregation.UPGrad())
        return as_complex(parameter.grad)

    pairs = leaf(prim.as_real(Z))
    assert_allclose(direction(leaf(Z), lambda z: z), direction(pairs, fw.as_complex))


@pytest.mark.parametrize("networks", [(), (2,)])
def test_a_compiled_gradient_reaches_complex_points_on_a_grid(networks):
    weight = RNG.normal(size=(*networks, 2, 7))

    @fw.jit.to_static(full_graph=True)
    def slope(z):
        return fw.grad(fw.as_real(z) @ fw.to_tensor(weight), z)[0]

    expected = (weight.sum(-1) @ [1, 1j]).reshape(-1, 1)
    assert_allclose(slope(leaf(Z.reshape(2, 2))), np.broadcast_to(expected, (2, 2)))


def test_a_line_search_refuses_complex_parameters():
    z = leaf(Z)
    with pytest.raises(prim.DTypeError, match="real parameters"):
        fw.optimizer.LBFGS(parameters=[z]).step(lambda: z.abs().sum())


def test_levenberg_marquardt_fits_through_complex_values():
    x = leaf(np.array([0.8, 0.1]))
    times = fw.linspace(0, 1, 9, "float64")

    def residuals():
        error = fw.exp(fw.as_complex(x) * times) - fw.exp((1 + 0.5j) * times)
        return fw.as_real(fw.fft.fft(error))

    fw.optimizer.LevenbergMarquardt(parameters=[x]).step(residuals)
    assert_allclose(x, [1, 0.5])
