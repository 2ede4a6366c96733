import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import nnls

import framework as fw
from framework.autojac import aggregation as agg

REFERENCE = json.loads((Path(__file__).parent / "aggregators.json").read_text())
SETTINGS = {
    "CAGrad": {"c": 0.5},
    "Constant": {"weights": [1, 2, 3, 4, 5]},
    "FairGrad": {"alpha": 2.0},
    "Krum": {"n_byzantine": 1, "n_selected": 2},
    "NashMTL": {"n_tasks": 5, "max_norm": 0.0},
    "TrimmedMean": {"trim_number": 1},
}
NAMES = [
    name for name in agg.__all__ if not name.endswith(("Weighting", "Aggregator", "Projector"))
]


def make(name, **settings):
    return getattr(agg, name)(**{**SETTINGS.get(name, {}), **settings})


def jacobian(kind, seed=0, rows=5, columns=8):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(rows, columns))
    return {
        "full": matrix,
        "deficient": rng.normal(size=(rows, 3)) @ matrix[:3],
        "zero_row": matrix * (np.arange(rows) != 2)[:, None],
        "zero": 0 * matrix,
        "opposed": np.vstack([-matrix[1], matrix[1:]]),
        "scaled": matrix * np.logspace(-4, 4, rows)[:, None],
    }[kind]


@pytest.mark.parametrize(
    "case", REFERENCE["cases"], ids=lambda c: f"{c['aggregator']}-{c['jacobian']}-{c['kwargs']}"
)
def test_torchjd_values(case):
    matrix = np.array(REFERENCE["jacobians"][case["jacobian"]], "float64")
    aggregator = getattr(agg, case["aggregator"])(**case["kwargs"])
    if "error" in case:
        with pytest.raises(ValueError, match="needs at least"):
            aggregator(matrix)
    else:
        assert_allclose(aggregator(matrix).numpy(), case["output"], atol=case["atol"], rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hard_jacobians_give_finite_updates_and_zero_gives_zero(name, dtype):
    for kind in ("deficient", "zero_row", "opposed", "scaled"):
        update = make(name)(jacobian(kind).astype(dtype)).numpy()
        assert update.dtype == dtype and update.shape == (8,) and np.isfinite(update).all(), kind
    assert_array_equal(make(name)(jacobian("zero").astype(dtype)).numpy(), 0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_row_is_named_and_leaves_no_trace(name, poison):
    matrix = jacobian("full")
    aggregator = make(name)
    bad = matrix.copy()
    bad[3, 1] = poison
    with pytest.raises(ValueError, match=r"rows \[3\] hold NaN or infinity"):
        aggregator(bad)
    updates = []
    for one in (aggregator, make(name)):
        fw.seed(0)
        updates.append(one(matrix).numpy())
    assert_array_equal(*updates)


NON_CONFLICTING = {
    "UPGrad": {"projector": agg.QuadprogProjector(0, 1e-12)},
    "DualProj": {"projector": agg.QuadprogProjector(0, 1e-12)},
    "CAGrad": {"c": 1.0},
    "FairGrad": {},
}


@pytest.mark.parametrize("name", NON_CONFLICTING)
@pytest.mark.parametrize("kind", ["full", "deficient", "zero_row", "opposed", "scaled"])
def test_the_update_conflicts_with_no_row(name, kind):
    for seed in range(5):
        matrix = jacobian(kind, seed)
        products = matrix @ make(name, **NON_CONFLICTING[name])(matrix).numpy()
        assert products.min() >= -1e-6 * np.linalg.norm(matrix) ** 2


@pytest.mark.parametrize("name", ["ConFIG", "IMTLG"])
@pytest.mark.parametrize("kind", ["full", "scaled"])
def test_the_update_is_at_one_angle_to_every_row(name, kind):
    matrix = jacobian(kind)
    cosines = matrix @ make(name)(matrix).numpy() / np.linalg.norm(matrix, axis=1)
    assert cosines[0] > 0
    assert_allclose(cosines, cosines[0], rtol=1e-9)


@pytest.mark.parametrize("kind", ["full", "scaled"])
@pytest.mark.parametrize("alpha", [0.1, 1.0, 5.0])
def test_fairgrad_solves_its_equation(kind, alpha):
    gramian = jacobian(kind) @ jacobian(kind).T
    weights = agg.FairGradWeighting(alpha)(gramian).numpy()
    # A row's product may be all cancellation, so it is known only to the rounding of its terms.
    assert (
        np.abs(gramian @ weights - weights ** (-1 / alpha)) < 1e-9 * np.abs(gramian) @ weights
    ).all()


ORDER_FREE = sorted(set(NAMES) - {"Constant", "GradDrop", "GradVac", "PCD", "PCGrad", "Random"})


@pytest.mark.parametrize("name", ORDER_FREE)
@pytest.mark.parametrize("kind", ["full", "zero_row", "scaled"])
def test_the_order_of_the_rows_does_not_matter(name, kind):
    matrix = jacobian(kind)
    updates = [make(name)(rows).numpy() for rows in (matrix, matrix[[3, 0, 4, 2, 1]])]
    assert_allclose(*updates, atol=1e-7 * np.abs(matrix).max())


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"ExcessMTL", "FairGrad", "NashMTL"}))
def test_the_update_scales_with_the_jacobian(name):
    updates = []
    for scale in (1, 1e6):
        fw.seed(0)
        updates.append(make(name)(scale * jacobian("full")).numpy() / scale)
    assert_allclose(*updates, atol=1e-6)


def test_upgrad_is_linear_in_the_length_of_each_row_and_nash_ignores_it():
    matrix = jacobian("full")
    a, b = np.random.default_rng(1).uniform(0.1, 10, (2, 5, 1))
    upgrad = make("UPGrad", **NON_CONFLICTING["UPGrad"])
    assert_allclose(
        upgrad((a + b) * matrix).numpy(),
        (upgrad(a * matrix) + upgrad(b * matrix)).numpy(),
        atol=1e-7,
    )
    assert_allclose(
        make("NashMTL")(jacobian("scaled")).numpy(), make("NashMTL")(matrix).numpy(), atol=1e-9
    )


@pytest.mark.parametrize("kind", ["full", "deficient", "zero_row", "scaled"])
@pytest.mark.parametrize("columns", [30, 300])
def test_many_projections_at_once_match_one_at_a_time(kind, columns):
    matrix = jacobian(kind, rows=40, columns=columns)
    gramian = matrix @ matrix.T
    root = np.linalg.cholesky(gramian / gramian.trace() + 1e-4 * np.eye(40)).T
    expected = sum(u + nnls(root, -root @ u)[0] for u in np.eye(40) / 40)
    assert_allclose(agg.UPGradWeighting()(gramian).numpy(), expected, atol=1e-9)


def test_graddrop_keeps_one_sign_with_the_chance_of_its_share():
    fw.seed(0)
    matrix = np.tile([[3.0], [-1.0]], 4000)
    update = agg.GradDrop(leak=[0, 0.5])(matrix).numpy()
    assert set(update) == {2.5, -1.0}
    assert np.mean(update > 0) == pytest.approx(0.75, abs=0.03)


def test_random_weights_are_a_fresh_distribution():
    first, second = (agg.RandomWeighting()(np.eye(4)).numpy() for _ in range(2))
    assert first.min() > 0 and first.sum() == pytest.approx(1) and not np.allclose(first, second)


@pytest.mark.parametrize("name", ["GradVac", "PCD", "ExcessMTL", "NashMTL"])
def test_state_carries_over_until_reset(name):
    aggregator = make(name, **({"update_weights_every": 2} if name == "NashMTL" else {}))

    def update(seed):
        fw.seed(0)
        return aggregator(jacobian("full", seed)).numpy()

    fresh = update(0)
    aggregator.reset()
    aggregator(jacobian("full", 1) * np.arange(1, 6)[:, None])
    assert not np.allclose(update(0), fresh)
    aggregator.reset()
    assert_array_equal(update(0), fresh)


@pytest.mark.parametrize("name", NAMES)
def test_compiled_calls_match_eager_ones(name):
    eager = make(name)
    compiled = make(name)
    step = fw.jit.to_static(lambda matrix: compiled(matrix), full_graph=True)
    for seed in range(3):
        matrix = fw.to_tensor(jacobian("full", seed))
        updates = []
        for call in (eager, step):
            fw.seed(seed)
            updates.append(call(matrix).numpy())
        assert_allclose(*updates, atol=1e-9)
    with pytest.raises(ValueError, match="NaN"):
        step(matrix * np.nan)


def test_a_compiled_call_follows_a_changed_setting():
    aggregator = agg.CAGrad(0.5)
    matrix = fw.to_tensor(jacobian("full"))
    step = fw.jit.to_static(lambda matrix: aggregator(matrix), full_graph=True)
    step(matrix)
    aggregator.weighting.c = 0.0
    assert_allclose(step(matrix).numpy(), matrix.numpy().mean(axis=0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: agg.UPGrad()(np.ones(3)), "needs a matrix"),
        (lambda: agg.UPGradWeighting()(np.ones((2, 3))), "is square"),
        (lambda: agg.UPGrad([1, 2])(np.ones((3, 3))), "2 entries for 3 objectives"),
        (lambda: agg.ConFIG([[1, 2]]), "one dimension"),
        (lambda: agg.CAGrad(-1), "must not be negative"),
        (lambda: agg.AlignedMTL(scale_mode="max"), "scale_mode"),
        (lambda: agg.NashMTL(2)(np.eye(3)), "n_tasks is 2"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_pcd_ignores_a_zero_row():
    for seed in range(10):
        matrix = np.random.default_rng(seed).normal(size=(4, 9))
        assert_allclose(
            agg.PCD(0.3)(np.insert(matrix, 1, 0, axis=0)), agg.PCD(0.3)(matrix), atol=1e-10
        )


def pcd_by_trying_every_active_set(matrix, tau):
    first, *others = matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
    for count in range(matrix.shape[1] + 1):
        for active in itertools.combinations(others, count):
            bounds = np.reshape(active, (count, len(first)))
            multipliers = np.linalg.solve(bounds @ bounds.T, tau - bounds @ first)
            update = first + multipliers @ bounds
            if (multipliers >= 0).all() and (others @ update >= tau - 1e-12).all():
                return update * np.linalg.norm(matrix[0]) / np.linalg.norm(update)
    return matrix[0]


def test_pcd_with_more_objectives_than_parameters():
    # SciPy 1.15's nnls, given these as they are, is wrong for about one in a hundred.
    for matrix in np.random.default_rng(0).normal(size=(400, 5, 2)):
        expected = pcd_by_trying_every_active_set(matrix, 0.02)
        assert_allclose(agg.PCD(0.02, eps=1e-30)(matrix).numpy(), expected, atol=1e-7)


@pytest.mark.parametrize("name", ["PCD", "CAGrad", "UPGrad", "DualProj"])
def test_nnls_is_given_more_rows_than_columns(name, monkeypatch):
    """SciPy 1.15 needs that, and this test notices its absence under any release."""
    shapes = []

    def recorded(matrix, target, **options):
        shapes.append(matrix.shape)
        return nnls(matrix, target, **options)

    monkeypatch.setattr("scipy.optimize.nnls", recorded)
    make(name)(jacobian("full", columns=2))
    assert shapes and all(rows > columns for rows, columns in shapes)


def test_preferences_must_be_finite():
    with pytest.raises(ValueError, match="pref_vector must be finite"):
        agg.ConFIG([1, np.nan])
