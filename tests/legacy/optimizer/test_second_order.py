"""SSBroyden and LevenbergMarquardt, through what they share and then each on its own."""

import copy
import io
import pickle
import tracemalloc
from itertools import count, pairwise

import numpy as np
import pytest
from scipy.optimize import least_squares

import framework as fw
from framework.core.lru_cache import LRUCache
from framework.optimizer import LevenbergMarquardt, SSBroyden
from framework.optimizer.inverse_hessian import InverseHessian
from framework.optimizer.least_squares import normal_equations
from framework.optimizer.least_squares import residuals as residuals_module
from framework.optimizer.line_search import Trial, estimate_minimum
from tests.interrupts import interrupt_at
from tests.stepping import leaf

both = pytest.mark.parametrize("kind", [SSBroyden, LevenbergMarquardt])


def squares(residuals):
    return sum((x * x).sum() for x in fw.tree.leaves(residuals()))


def stepper(optimizer, residuals, compiled=False):
    if isinstance(optimizer, LevenbergMarquardt):
        return lambda: optimizer.step(residuals)

    def closure():
        (loss := squares(residuals)).backward()
        return loss.detach()

    function = fw.jit.to_static(closure) if compiled else closure
    return lambda: optimizer.step(function)


def rosenbrock(x):
    return lambda: [10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]]


class Poisson:
    """u'' = -pi^2 sin(pi x) on [-1, 1], with u = 0 at the ends."""

    def __init__(self, dtype="float64", width=8, points=40):
        fw.seed(0)
        layers = [fw.nn.Linear(1, width), fw.nn.Tanh(), fw.nn.Linear(width, width), fw.nn.Tanh()]
        self.net = fw.nn.Sequential(*layers, fw.nn.Linear(width, 1)).to(dtype=dtype)
        self.net[0].bias.set_value(fw.linspace(-1, 1, width, dtype))
        self.x = fw.linspace(-1, 1, points, dtype).unsqueeze(1)

    def residuals(self):
        x = fw.to_tensor(self.x, stop_gradient=False)
        u = self.net(x)
        (u_x,) = fw.grad(u, x, create_graph=True)
        (u_xx,) = fw.grad(u_x, x, create_graph=True)
        return u_xx / np.pi**2 + fw.sin(np.pi * x), u[0], u[-1]

    def error(self):
        x = fw.linspace(-1, 1, 301, self.x.dtype).unsqueeze(1)
        return float((self.net(x) - fw.sin(np.pi * x)).abs().max())

    def values(self):
        return [p.tolist() for p in self.net.parameters()]


@both
def test_a_boundary_value_problem_to_six_digits(kind):
    problem, losses = Poisson(), []

    def note(_, loss):
        losses.append(loss)
        return loss < 1e-14

    optimizer = kind(problem.net.parameters(), max_iter=4000, callback=note)
    first = float(squares(problem.residuals))
    assert float(stepper(optimizer, problem.residuals, True)()) == pytest.approx(first)
    assert optimizer.stop_reason == "callback"
    assert all(b <= a for a, b in pairwise([first, *losses]))
    assert problem.error() < 1e-6


@both
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
def test_no_tolerance_is_absolute(kind, scale):
    x = leaf([-1.2, 1.0])
    optimizer = kind([x], max_iter=500)
    stepper(optimizer, lambda: [scale * r for r in rosenbrock(x)()])()
    assert optimizer.stop_reason in ("zero_gradient", "no_progress")
    np.testing.assert_allclose(x.numpy(), 1, rtol=1e-12)


@both
def test_a_fit_with_noise_ends_at_scipy_s_minimum(kind):
    t = np.linspace(0, 3, 30)
    y = 2 * np.exp(-1.3 * t) + np.random.default_rng(0).normal(0, 0.1, 30)
    a, k = leaf(1.0), leaf([0.1])
    optimizer = kind([a, k], max_iter=200)
    stepper(optimizer, lambda: a * fw.exp(-k * fw.to_tensor(t)) - fw.to_tensor(y))()
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    expected = least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [1, 0.1], "3-point", **tight)
    assert optimizer.stop_reason in ("zero_gradient", "no_progress")
    np.testing.assert_allclose([a.item(), k.item()], expected.x, rtol=1e-7)


@both
def test_float32_stops_at_its_limit_with_advice(kind):
    problem = Poisson("float32")
    optimizer = kind(problem.net.parameters(), max_iter=5000)
    with pytest.warns(UserWarning, match="in float32.*float64"):
        stepper(optimizer, problem.residuals, True)()
    assert optimizer.stop_reason == "no_progress"
    assert problem.error() < 1e-3
    assert problem.net[0].weight.dtype == fw.float32


@both
def test_a_nan_trial_is_a_rejected_step(kind):
    x = leaf([0.5])
    optimizer = kind([x], max_iter=200)
    stepper(optimizer, lambda: fw.log(x) + 7)()
    np.testing.assert_allclose(x.numpy(), np.exp(-7), rtol=1e-12)


@both
@pytest.mark.parametrize(
    ("reason", "residuals", "options"),
    [
        ("non_finite", lambda x: fw.log(x - 5), {}),
        ("non_finite", lambda x: fw.sqrt(x - 2) + 1, {}),
        ("zero_gradient", lambda x: x - 2, {}),
        ("zero_gradient", lambda x: (x - 2) ** 2 + 1, {}),
        ("max_iter", lambda x: fw.exp(x), {"max_iter": 2}),
        ("callback", lambda x: fw.exp(x), {"callback": lambda n, loss: n == 2}),
    ],
)
def test_it_says_why_it_stopped(kind, reason, residuals, options):
    x = leaf([2.0])
    optimizer = kind([x], **options)
    stepper(optimizer, lambda: residuals(x))()
    assert optimizer.stop_reason == reason
    assert optimizer.state_dict()["state"]["n_iter"] == (2 if options else 0)
    assert (x.item() < 2) if options else (x.item() == 2)


@both
def test_frozen_parameters_stand_still_until_they_thaw(kind):
    x, y, unused = leaf([0.0]), leaf([1.0]), leaf([5.0])
    optimizer = kind([x, y, unused], max_iter=50)
    step = stepper(optimizer, lambda: [x + y - 3, y - 2])
    for frozen, expected in (([x, y, unused], [0, 1]), ([y], [2, 1]), ([], [1, 2])):
        for param in (x, y, unused):
            param.stop_gradient = any(param is other for other in frozen)
        if len(frozen) == 3 and kind is SSBroyden:
            optimizer.step(lambda: (x + y).sum())
        else:
            step()
        np.testing.assert_allclose([x.item(), y.item(), unused.item()], [*expected, 5], atol=1e-7)


def through_a_file(snapshot):
    fw.save(snapshot, file := io.BytesIO())
    file.seek(0)
    return fw.load(file)


@pytest.mark.parametrize(("kind", "iterations"), [(SSBroyden, 37), (LevenbergMarquardt, 3)])
def test_a_run_resumes_bit_for_bit_however_it_is_cut_into_steps(kind, iterations):
    # Large enough for random subspaces.
    whole, first, second = (Poisson(width=18, points=350) for _ in range(3))
    stepper(kind(whole.net.parameters(), max_iter=2 * iterations), whole.residuals)()
    optimizer = kind(first.net.parameters(), max_iter=iterations)
    stepper(optimizer, first.residuals)()
    second.net.set_state_dict(first.net.state_dict())
    snapshot = optimizer.state_dict()
    copied, its_optimizer = pickle.loads(pickle.dumps((first, optimizer)))
    stepper(optimizer, first.residuals)()
    resumed = kind(second.net.parameters())
    resumed.set_state_dict(through_a_file(snapshot))
    stepper(resumed, second.residuals)()
    stepper(its_optimizer, copied.residuals)()
    assert whole.values() == first.values() == second.values() == copied.values()


@both
def test_a_snapshot_that_does_not_fit_changes_nothing(kind):
    x = leaf([-1.2, 1.0])
    optimizer = kind([x], max_iter=2)
    stepper(optimizer, rosenbrock(x))()
    good = optimizer.state_dict()
    other = {SSBroyden: LevenbergMarquardt, LevenbergMarquardt: SSBroyden}[kind]
    bad = [other([x]).state_dict(), copy.deepcopy(good), copy.deepcopy(good)]
    bad[1]["state"].update(active=[1], n_iter=9)
    del bad[2]["state"]["active"]
    for snapshot in bad:
        with pytest.raises(ValueError, match="set_state_dict"):
            optimizer.set_state_dict(snapshot)
    assert optimizer.state_dict()["state"]["n_iter"] == 2
    if kind is SSBroyden:
        with pytest.raises(ValueError, match="triangle"):
            kind([leaf([1.0, 2.0, 3.0])]).set_state_dict(good)


@pytest.mark.parametrize(("kind", "iterations"), [(SSBroyden, 34), (LevenbergMarquardt, 3)])
def test_ctrl_c_leaves_an_accepted_point_from_which_it_goes_on(kind, iterations):
    def run(callback=None):
        x = leaf([-1.2, 1.0])
        optimizer = kind([x], max_iter=iterations, callback=lambda *_: callback and callback(x))
        return x, optimizer, stepper(optimizer, rosenbrock(x))

    accepted = [[-1.2, 1.0]]
    run(lambda x: accepted.append(x.tolist()))[2]()
    reached = []
    for line in count(1, 797 if kind is SSBroyden else 131):
        x, optimizer, step = run()
        if not interrupt_at(line, ["framework/optimizer"], step):
            break
        reached.append(accepted.index(x.tolist()))
        optimizer.param_groups[0]["max_iter"] = 100
        step()
        np.testing.assert_allclose(x.numpy(), 1, rtol=1e-10)
    assert reached == sorted(reached)
    assert len(set(reached)) >= 3


@both
def test_too_large_a_matrix_is_refused_with_its_size(kind):
    x = leaf(np.ones(50_000))
    with pytest.raises(ValueError, match=r"50000 x 50000 matrix of 20\.0 GB.*SOAP"):
        stepper(kind([x]), lambda: x)()


@both
def test_misuse_is_refused_by_name(kind):
    x = leaf([1.0])
    for make, message in [
        (lambda: kind([x], max_iter=0), "max_iter"),
        (lambda: kind(0.1), "`parameters` must be an ordered collection"),
        (lambda: kind([x], callback=3), "callback"),
        (lambda: kind([{"params": [x]}, {"params": [leaf([2.0])]}]), "one parameter group"),
        (lambda: kind([{"params": [x], "weight_decay": 0.1}]), "no weight_decay"),
        (lambda: kind([x]).set_lr(0.1), "no learning rate"),
        (lambda: kind([x]).step(), "needs a"),
        (lambda: SSBroyden([x], variant="dfp"), "variant"),
        (lambda: LevenbergMarquardt([x], damping=0), "damping"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()


def textbook_update(matrix, s, y, variant):
    u = matrix @ y
    tau = 1 if variant == "bfgs" else min(1, s @ y / (s @ np.linalg.solve(matrix, s)))
    phi = 5 / len(s) if variant == "broyden" else 1
    v = s / (s @ y) - u / (y @ u)
    kept = matrix - np.outer(u, u) / (y @ u) + phi * (y @ u) * np.outer(v, v)
    return kept / tau + np.outer(s, s) / (s @ y)


@pytest.mark.parametrize("variant", ["broyden", "ssbfgs", "bfgs"])
def test_the_delayed_updates_are_the_textbook_s(variant):
    rng = np.random.default_rng(0)
    curvatures = np.logspace(-1, 1, 60)
    estimate, matrix = InverseHessian(60, 1.0), np.eye(60)
    for _ in range(40):
        gradient, step = rng.normal(size=60), rng.uniform(0.3, 1)
        s = -step * matrix @ gradient
        following = gradient + curvatures * s
        estimate.update(s, step, gradient, following, variant)
        matrix = textbook_update(matrix, s, curvatures * s, variant)
        expected = matrix @ following
        np.testing.assert_allclose(
            estimate.times(following), expected, atol=1e-9 * abs(expected).max()
        )


@pytest.mark.parametrize(("step", "expected"), [(0.7, 1.0), (1.6, 1.0), (0.2, 0.4)])
def test_a_parabola_s_minimum_is_known_without_an_evaluation(step, expected):
    def at(t):
        x, direction = np.array([1.0, 2.0]), np.array([-1.0, -2.0])
        x = x + t * direction
        gradient = np.array([[3.0, 1.0], [1.0, 2.0]]) @ x
        return Trial(t, 5 + x @ gradient / 2, gradient @ direction, gradient)

    found = estimate_minimum(at(0), at(step))
    np.testing.assert_allclose(np.hstack(found), np.hstack(at(expected)), atol=1e-14)


def test_a_line_that_is_no_parabola_keeps_its_evaluation():
    start, trial = (Trial(t, (t - 1) ** 4, 4 * (t - 1) ** 3, np.ones(1)) for t in (0, 0.8))
    assert estimate_minimum(start, trial) is trial


def test_a_changed_closure_never_raises_the_loss():
    # The first step leaves an estimate of its line's minimum, which is wrong for the second.
    x, losses = leaf([-1.2, 1.0, 0.5]), []
    optimizer = SSBroyden([x], max_iter=3, callback=lambda _, loss: losses.append(loss))
    for target in np.random.default_rng(0).normal(size=(20, 3)):
        losses.clear()
        first = stepper(optimizer, lambda t=target: (x - fw.to_tensor(t)) * fw.arange(1.0, 4))()
        assert losses
        assert all(b <= a for a, b in pairwise([float(first), *losses]))


def test_a_snapshot_with_no_shift_starts_from_the_accepted_point():
    x = leaf([-1.2, 1.0])
    optimizer = SSBroyden([x], max_iter=5)
    stepper(optimizer, rosenbrock(x))()
    snapshot = optimizer.state_dict()
    del snapshot["state"]["shift"]
    optimizer.set_state_dict(snapshot)
    optimizer.param_groups[0]["max_iter"] = 100
    stepper(optimizer, rosenbrock(x))()
    np.testing.assert_allclose(x.numpy(), 1, rtol=1e-10)


def test_subspaces_grow_to_a_full_rank_and_a_tiny_column_is_not_hidden():
    rng = np.random.default_rng(0)
    matrix, y = rng.normal(size=(700, 400)), rng.normal(size=700)
    units = np.r_[1e-9, np.ones(399)]
    x = leaf(np.zeros(400))
    LevenbergMarquardt([x], 40).step(lambda: fw.to_tensor(matrix * units) @ x - fw.to_tensor(y))
    np.testing.assert_allclose(x.numpy() * units, np.linalg.lstsq(matrix, y)[0], atol=1e-7)


def test_few_residuals_allow_many_parameters():
    rows = fw.to_tensor(np.random.default_rng(0).normal(size=(3, 30_000)))
    x = leaf(np.zeros(30_000))
    LevenbergMarquardt([x]).step(lambda: rows @ x - 1)
    np.testing.assert_allclose(x.numpy(), np.linalg.pinv(rows.numpy()).sum(1), atol=1e-14)


def test_the_whole_jacobian_never_exists(monkeypatch):
    monkeypatch.setattr(normal_equations, "_KEPT_BYTES", 2**22)
    problem = Poisson(width=13, points=60_000)
    optimizer = LevenbergMarquardt(problem.net.parameters(), max_iter=1)
    first = optimizer.step(problem.residuals)
    tracemalloc.start()
    try:
        assert optimizer.step(problem.residuals) < first
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 60_000 * 222 / 5


def test_each_step_sees_new_data_and_soon_needs_no_new_code(monkeypatch):
    monkeypatch.setattr(residuals_module, "_CODE", cache := LRUCache(8))
    x, data = leaf([0.0, 0.0]), {}
    optimizer = LevenbergMarquardt([x], max_iter=20)
    for k in range(1, 5):
        data.update(number=1.5 * k, array=np.full(20, k / 2), tensor=fw.full([1], k, "float64"))

        def residuals(k=k):
            return x[0] - data["number"], x[1] * data["tensor"] - fw.to_tensor(data["array"]) * k

        optimizer.step(residuals)
        np.testing.assert_allclose(x.numpy(), [1.5 * k, k / 2], rtol=1e-12)
    assert len(cache) == 2


@pytest.mark.filterwarnings("ignore:.*Python reads")
@pytest.mark.parametrize("reads", [False, True])
def test_points_are_drawn_once_a_step(reads):
    x = leaf([0.0] * 3)

    def residuals():
        difference = x - fw.rand([3], "float64")
        assert not reads or np.isfinite(difference.numpy()).all()
        return difference

    fw.seed(3)
    draws = [fw.rand([3], "float64").numpy() for _ in range(3)]
    fw.seed(3)
    optimizer = LevenbergMarquardt([x], max_iter=20)
    for draw in draws[:2]:
        optimizer.step(residuals)
        np.testing.assert_allclose(x.numpy(), draw, rtol=1e-12)
    assert fw.rand([3], "float64").tolist() == draws[2].tolist()


@pytest.mark.filterwarnings("error")
def test_python_may_read_data_freely_and_the_parameters_with_a_warning():
    x, t = leaf([4.0]), fw.to_tensor([1.0, 9.0], "float64")
    LevenbergMarquardt([x], 20).step(lambda: x - np.sqrt((t * 1).numpy()).max() - float(t[0] * 2))
    np.testing.assert_allclose(x.numpy(), 5, rtol=1e-12)
    with pytest.warns(UserWarning, match="test_second_order.py.*Python reads"):
        LevenbergMarquardt([x], 20).step(lambda: x * x if float(x) > 3 else x - 1)
    np.testing.assert_allclose(x.numpy(), 1, rtol=1e-12)


def test_residuals_may_be_compiled_or_deferred():
    problems = [Poisson() for _ in range(3)]
    optimizers = [LevenbergMarquardt(problem.net.parameters(), 3) for problem in problems]
    optimizers[0].step(problems[0].residuals)
    optimizers[1].step(fw.jit.to_static(problems[1].residuals))
    with fw.jit.auto_compile(), fw.no_grad():
        problems[2].x = problems[2].x * 1
        optimizers[2].step(problems[2].residuals)
    assert problems[0].values() == problems[1].values() == problems[2].values()
    assert problems[0].values() != Poisson().values()


def test_what_is_no_residual_or_would_be_skipped_is_refused():
    x = leaf([1.0])
    optimizer = LevenbergMarquardt([x])
    for returned in (None, [], [x, 1.0], fw.ones([2], "int64")):
        with pytest.raises(TypeError, match="floating tensors"):
            optimizer.step(lambda returned=returned: returned)
    outside = x * 2
    for residuals in (lambda: outside, lambda: (x * 2).detach()):
        with pytest.raises(RuntimeError, match="no residual has a gradient"):
            optimizer.step(residuals)
    pair = leaf([1.0, 2.0])
    with pytest.raises(ValueError, match="were 2 residuals"), pytest.warns(match="Python reads"):
        LevenbergMarquardt([pair]).step(lambda: pair[pair > 0] + 1)
    assert pair.tolist() == [1, 2]
    x.register_hook(lambda gradient: gradient * 0)
    with pytest.raises(ValueError, match="hooks"):
        optimizer.step(lambda: x)
    assert x.item() == 1


def test_singular_values_that_a_gram_matrix_would_lose_are_resolved():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 12))).Q for rows in (30, 12))
    matrix = fw.to_tensor(left * np.logspace(0, -11, 12) @ right.T)
    truth, x = fw.to_tensor(right.sum(1)), leaf(np.zeros(12))
    y = matrix @ truth
    LevenbergMarquardt([x], 100).step(lambda: matrix @ x - y)
    np.testing.assert_allclose(x.numpy(), truth.numpy(), atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_parameters_do_not_wander_where_the_loss_is_flat(seed):
    rng = np.random.default_rng(seed)
    matrix, y = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 6)), rng.normal(size=40)
    x = leaf(np.zeros(6))
    optimizer = LevenbergMarquardt([x])
    for _ in range(5):
        optimizer.step(lambda: fw.to_tensor(matrix) @ x - fw.to_tensor(y))
    assert optimizer.stop_reason == "no_progress"
    np.testing.assert_allclose(x.numpy(), np.linalg.lstsq(matrix, y)[0], atol=1e-6)
