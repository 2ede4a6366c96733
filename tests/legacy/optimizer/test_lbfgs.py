import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import framework as fw
from framework.optimizer import LBFGS
from framework.optimizer.line_search import Trial, strong_wolfe


def problem(loss_of, start, dtype="float64", **options):
    p = fw.to_tensor(np.array(start, dtype), stop_gradient=False)
    optimizer = LBFGS(parameters=[p], **{"line_search_fn": "strong_wolfe"} | options)

    def closure():
        optimizer.clear_grad()
        (loss := loss_of(p).sum()).backward()
        return loss

    return p, optimizer, closure


def rosenbrock(p):
    return 100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2


@pytest.mark.parametrize("compiled", [False, True])
def test_solves_rosenbrock_and_never_goes_uphill(compiled):
    start, seen = [-1.2, 1.0, 0.5], []
    p, optimizer, closure = problem(rosenbrock, start, max_iter=200, tolerance_change=0.0)
    optimizer.callback = lambda n, loss: seen.append((n, loss, rosen(p.numpy())))
    first = optimizer.step(fw.jit.to_static(closure, full_graph=True) if compiled else closure)
    assert first.item() == pytest.approx(rosen(start))
    np.testing.assert_allclose(p.numpy(), 1, atol=1e-6)
    counts, losses, actual = map(np.array, zip(*seen, strict=True))
    state = optimizer.state_dict()["state"]
    assert (optimizer.stop_reason, counts.tolist()) == (
        "tolerance_grad",
        list(range(1, state["n_iter"] + 1)),
    )
    assert (np.diff(losses) < 0).all() and state["func_evals"] < 80
    np.testing.assert_allclose(losses, actual, atol=1e-12)


def test_fixed_steps_follow_the_explicit_bfgs_matrix():
    x, pairs = np.array([0.5, 0.3, 0.2]), []
    p, optimizer, closure = problem(
        rosenbrock, x, learning_rate=0.1, max_iter=3, history_size=2, line_search_fn=None
    )
    for _ in range(6):
        g = rosen_der(x)
        inverse = np.eye(3) * (
            pairs[-1][0] @ pairs[-1][1] / (pairs[-1][1] @ pairs[-1][1])
            if pairs
            else 1 / abs(g).sum()
        )
        for s, y in pairs[-2:]:
            v = np.eye(3) - np.outer(y, s) / (s @ y)
            inverse = v.T @ inverse @ v + np.outer(s, s) / (s @ y)
        s = -0.1 * inverse @ g
        x = x + s
        pairs.append((s, rosen_der(x) - g))
    optimizer.step(closure)
    optimizer.step(closure)
    np.testing.assert_allclose(p.numpy(), x, rtol=1e-10)
    assert optimizer.state_dict()["state"]["n_iter"] == 6


@pytest.mark.parametrize("first", [1e-3, 1e-1, 10.0, 1e3])
@pytest.mark.parametrize(
    "line",
    [
        lambda t: (-t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2),
        lambda t: ((t + 0.4) ** 5 - 2 * (t + 0.4) ** 4, 5 * (t + 0.4) ** 4 - 8 * (t + 0.4) ** 3),
        lambda t: ((t - 1) ** 2, 2 * (t - 1)) if t < 3 else (float("nan"),) * 2,
    ],
)
def test_the_line_search_meets_both_conditions(line, first):
    start = Trial(0.0, *line(0.0), None)
    found = strong_wolfe(lambda t: Trial(t, *line(t), None), start, first, 1e-12, 25)
    assert found.loss <= start.loss + 1e-4 * found.step * start.derivative
    assert abs(found.derivative) <= 0.9 * abs(start.derivative)


@pytest.mark.parametrize(
    ("reason", "loss_of", "options"),
    [
        ("max_iter", rosenbrock, {"max_iter": 2, "max_eval": 100}),
        ("max_eval", rosenbrock, {"max_eval": 3}),
        ("tolerance_change", rosenbrock, {"tolerance_change": 0.5}),
        ("callback", rosenbrock, {"callback": lambda n, loss: n == 2}),
        ("non_finite", fw.log, {}),
        ("line_search", lambda p: 2 * (p * p).detach() - p * p, {}),
    ],
)
def test_reports_why_it_stopped(reason, loss_of, options):
    p, optimizer, closure = problem(loss_of, [-1.2, 1.0], **options)
    optimizer.step(closure)
    assert optimizer.stop_reason == reason
    assert (p.tolist() == [-1.2, 1.0]) == (reason in ("non_finite", "line_search"))


def test_an_exception_leaves_the_last_accepted_point():
    p, optimizer, closure = problem(rosenbrock, [-1.2, 1.0])
    accepted = []
    optimizer.callback = lambda *_: accepted.append(p.tolist())

    def interrupted():
        if len(accepted) == 2:
            raise KeyboardInterrupt
        return closure()

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(interrupted)
    assert p.tolist() == accepted[-1]


def test_weight_decay_moves_the_minimum():
    p, optimizer, closure = problem(lambda p: (p - 3) ** 2 / 2, [0.0], weight_decay=0.5)
    optimizer.step(closure)
    assert p.item() == pytest.approx(2.0)


def test_a_closure_without_backward_is_an_error():
    p, optimizer, _ = problem(rosenbrock, [-1.2, 1.0])
    with pytest.raises(RuntimeError, match="backward"):
        optimizer.step(lambda: p.sum())


def steps_until_idle(optimizer, closure, limit=8):
    """Step as DeepXDE does, until a step adds one iteration. Return the count of evaluations."""
    before = 0
    for _ in range(limit):
        optimizer.step(closure)
        state = optimizer.state_dict()["state"]
        if state["n_iter"] == before + 1:
            return state["func_evals"]
        before = state["n_iter"]
    pytest.fail("it would never end")


def least_squares(seed, dtype, line_search_fn, scale=1.0, offset=0.0, tolerance_grad=1e-8):
    rng = np.random.default_rng(seed)
    matrix = (rng.normal(size=(18, 6)) * np.logspace(0, -1, 6)).astype(dtype)
    target = rng.normal(size=18).astype(dtype)
    p, optimizer, closure = problem(
        lambda p: ((fw.to_tensor(matrix) @ p - target) ** 2).sum() * scale + offset,
        rng.normal(size=6),
        dtype,
        max_iter=1000,
        tolerance_grad=tolerance_grad,
        tolerance_change=0,
        line_search_fn=line_search_fn,
    )
    return p, optimizer, closure, np.linalg.lstsq(matrix.astype("float64"), target)[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_it_stops_when_float32_can_do_no_better(compiled):
    fw.seed(0)
    net = fw.nn.Sequential(fw.nn.Linear(1, 8), fw.nn.Tanh(), fw.nn.Linear(8, 1))
    x = fw.linspace(0, 1, 12)[:, None]
    losses = []
    lbfgs = LBFGS(1.0, 1000, 1250, 1e-8, 0, 100, "strong_wolfe", net.parameters())
    lbfgs.callback = lambda _, loss: losses.append(loss)

    def closure():
        lbfgs.clear_grad()
        loss = ((net(x) - fw.exp(-x)) ** 2).mean()
        loss.backward()
        return loss.detach()

    evaluations = steps_until_idle(lbfgs, fw.jit.to_static(closure) if compiled else closure)
    assert losses.count(losses[-1]) <= 5
    assert losses[-1] < 1e-5
    assert evaluations < 400


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
@pytest.mark.parametrize("tolerance_grad", [0, 1e-8])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_ends_at_the_limit_of_precision(dtype, tolerance_grad, line_search_fn, seed):
    p, optimizer, closure, solution = least_squares(
        seed, dtype, line_search_fn, tolerance_grad=tolerance_grad
    )
    assert steps_until_idle(optimizer, closure) < 300
    # A minimum is flat, so its loss tells only half of the digits of its position.
    np.testing.assert_allclose(p.numpy(), solution, atol=30 * np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
def test_the_gradient_leads_on_where_the_loss_is_level(line_search_fn):
    p, optimizer, closure, solution = least_squares(
        0, "float64", line_search_fn, offset=1e8, tolerance_grad=0
    )
    assert steps_until_idle(optimizer, closure) < 300
    np.testing.assert_allclose(p.numpy(), solution, atol=1e-10)


def test_a_first_trial_that_is_lost_to_rounding_is_lengthened():
    p, optimizer, closure = problem(lambda p: (p - 3e8) ** 2, [1e8], "float32")
    optimizer.step(closure)
    assert p.item() == pytest.approx(3e8)


@pytest.mark.parametrize(
    ("reason", "loss_of", "line_search_fn"),
    [
        ("tolerance_grad", lambda p: (p - 1) ** 2, None),
        ("tolerance_grad", lambda p: (p - 1) ** 2, "strong_wolfe"),
        ("non_finite", lambda p: fw.log(-p), "strong_wolfe"),
        ("non_finite", lambda p: p + (p - 1) ** 1.5, None),
        ("line_search", lambda p: p + (p - 1) ** 1.5, "strong_wolfe"),
        ("line_search", lambda p: 2 * (p * p).detach() - p * p, "strong_wolfe"),
    ],
)
def test_a_step_that_cannot_move_is_one_iteration(reason, loss_of, line_search_fn):
    p, optimizer, closure = problem(loss_of, [1.0], line_search_fn=line_search_fn)
    for steps in (1, 2, 3):
        optimizer.step(closure)
        assert optimizer.state_dict()["state"]["n_iter"] == steps
        assert (optimizer.stop_reason, p.item()) == (reason, 1)


@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
@pytest.mark.parametrize("tolerance_change", [0, 1e-9])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_follows_a_closure_that_changes(dtype, tolerance_change, line_search_fn):
    rng = np.random.default_rng(0)
    p, optimizer, closure = problem(
        lambda p: fw.cosh(p - centre) * fw.to_tensor([1, 2, 5], dtype),
        [0, 0, 0],
        dtype,
        max_iter=100,
        tolerance_change=tolerance_change,
        line_search_fn=line_search_fn,
    )
    for _ in range(10):
        centre = rng.uniform(-1, 1, 3).astype(dtype)
        optimizer.step(closure)
        np.testing.assert_allclose(p.numpy(), centre, atol=5e-3)


def test_curvature_is_never_measured_between_two_closures():
    p, optimizer, closure = problem(lambda p: 2 * (p - centre) ** 2, [0.0], max_iter=1)
    centre = 3.0
    for _ in range(3):
        centre -= 5
        optimizer.step(closure)
    assert p.item() == pytest.approx(centre)
    curvatures = [(y / s).item() for s, y in optimizer.state_dict()["state"]["history"]]
    assert curvatures == pytest.approx([4, 4, 4])


def ill_conditioned(start, state=None):
    """Return a float32 parameter, its optimizer, and a function that takes 45 iterations."""
    weights = fw.linspace(0.001, 1, 500)
    options = {"max_iter": 45, "max_eval": 999}
    x, optimizer, closure = problem(lambda x: weights * x * x, start, "float32", **options)
    if state is not None:
        optimizer.set_state_dict(state)
    return x, optimizer, lambda: optimizer.step(closure)


def test_a_long_float32_history_resumes_bit_for_bit():
    x, optimizer, iterate = ill_conditioned(np.full(500, 100))
    iterate()
    state = optimizer.state_dict()
    assert len(state["state"]["history"]) == 45
    resumed, _, carry_on = ill_conditioned(x.numpy(), state)
    iterate()
    carry_on()
    np.testing.assert_array_equal(resumed.numpy(), x.numpy())


def test_a_stored_history_keeps_the_digits_that_its_parameters_lack():
    x, optimizer, iterate = ill_conditioned(np.full(500, 100))
    iterate()
    state = optimizer.state_dict()
    history = [[v * (1 + 2.0**-40) for v in pair] for pair in state["state"]["history"]]
    state["state"]["history"] = history
    resumed, optimizer, carry_on = ill_conditioned(x.numpy(), state)
    np.testing.assert_array_equal(optimizer.state_dict()["state"]["history"], history)
    carry_on()
    assert abs(resumed).max() < 0.1 * abs(x).max()
