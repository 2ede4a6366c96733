import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import framework as fw
from framework.optimizer import LBFGS
from framework.optimizer.line_search import Trial, strong_wolfe


def problem(loss_of, start, **options):
    p = fw.to_tensor(np.array(start, "float64"), stop_gradient=False)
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
