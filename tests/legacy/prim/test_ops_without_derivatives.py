"""Ops that have no derivative, or a zero one, in every engine against `references.py`.

Finite differences say nothing of such an op, so the registry sweep only compares it with itself.
"""

import numpy as np
import pytest
from scipy import stats

import framework as fw
import prim
from framework.testing import check_op
from prim.dtypes import float16, float32, float64, int32, is_inexact
from prim.samples import Draw, Interval, Sample
from tests.legacy.prim.references import REFERENCES, philox
from tests.registry import library_ops

NAN = np.nan
INF = np.inf
TIES = np.array([[2, -1, 2, 0, -1], [0, 0, 0, 0, 0], [-3, 5, 1, 5, 5]])
SPECIAL = np.array([[1, NAN, INF, NAN, 1], [-0.0, 0, -INF, -INF, -0.0], [NAN, -2.5, 0.5, -0.5, 3]])
BYTES = np.array([0, 1, 128, 170, 255], np.uint8)
EXTREMES = np.array([-(2**63), -1, 0, 2**53 + 1, 2**63 - 1])
KEYS = np.array([[0, 0], [2**63 - 1, 5], [-3, 2**40]])
REPEATED = np.array([1, 3, 1, 1, 0])

ALONG_AN_AXIS = [
    Sample(x, axis=axis) for x in (TIES, SPECIAL, SPECIAL[:, :1]) for axis in (0, 1)
] + [Sample((2, 3, 4), axis=1), Sample((0, 3), axis=1)]
BIT_PAIRS = [Sample(BYTES[:, None], BYTES), Sample(EXTREMES[:, None], EXTREMES)]
# Float64 cannot tell 2**53 + 1 from 2**53.
COMPARED = [
    *BIT_PAIRS,
    Sample(SPECIAL.reshape(-1, 1), SPECIAL.ravel()),
    Sample(np.array([2**53, 2**53 + 1])[:, None], EXTREMES),
]
ROUNDED = [Sample(SPECIAL), Sample(np.array([-1.5, 1.5, 2.5, 0.49999997, 2.0**23 + 1, 1e30]))]
RANDOM = [
    Sample(key, shape=shape, dtype=dtype)
    for key, shape in [(KEYS, (3, 5)), (KEYS[1], ()), (KEYS[2], (0, 2))]
    for dtype in (float16, float32, float64)
]


def adagrad_samples(moment_shape):
    moment = Draw(moment_shape, Interval(0.5, 2.0))
    return [Sample((4, 2, 3), moment, REPEATED, (5, 2, 3), (), epsilon=0.1, weight_decay=0.0)]


# What the declared samples leave out: ties, special values, other dtypes, repeats and empty arrays.
HARD_SAMPLES = {
    "argmax": ALONG_AN_AXIS,
    "argsort": [
        Sample(*sample.operands, **sample.attrs, descending=descending)
        for sample in ALONG_AN_AXIS
        for descending in (False, True)
    ],
    "bitwise_and": BIT_PAIRS,
    "bitwise_not": [Sample(BYTES), Sample(EXTREMES)],
    "bitwise_or": BIT_PAIRS,
    "bitwise_xor": BIT_PAIRS,
    "equal": COMPARED,
    "floor": ROUNDED,
    "floor_divide": [
        Sample(TIES[..., None], np.array([-2, 3])),
        # The quotient 1 / 0.1 rounds up to 10, but only nine of that divisor fit.
        Sample(np.array([[1.0], [-1.0], [0.0], [7.5]]), np.array([0.1, -0.1, 2.5])),
    ],
    "iota": [Sample(size=0, dtype=int32), Sample(size=70, dtype=float32)],
    "label_index": [Sample(BYTES, count=256)],
    "last_write": [Sample(TIES, size=6), Sample(np.zeros(0, np.int64), size=2)],
    "less_equal": COMPARED,
    "less_than": COMPARED,
    "nonzero": [Sample(SPECIAL), Sample(TIES), Sample(np.zeros((2, 3, 1)))],
    "not_equal": COMPARED,
    "put_rows": [Sample((5, 2), np.array([[-1, 0], [2, 1]]), (2, 2, 2))],
    "random_normal": RANDOM,
    "random_uniform": RANDOM,
    "round": ROUNDED,
    "row_totals": [Sample(TIES, (3, 5, 2), height=6)],
    "row_wise_sparse_adagrad": adagrad_samples((4,)),
    "running_argmax": ALONG_AN_AXIS,
    "searchsorted": [
        Sample(edges, values, right=right)
        for edges, values in [(np.sort(TIES), TIES), (np.sort(SPECIAL), SPECIAL[:1])]
        for right in (False, True)
    ],
    "sign": [Sample(SPECIAL), Sample(TIES)],
    "sparse_adagrad": adagrad_samples((4, 2, 3)),
    "stop_gradient": [Sample(SPECIAL)],
}


def has_derivative(op, sample):
    """Say whether a change in the sample's floating operands changes any floating result."""
    rng = np.random.default_rng(0)
    operands = [fw.to_tensor(array) for array in sample.draw(rng)]
    if not any(is_inexact(x.dtype) for x in operands):
        return False

    def moved(t):
        shifted = [x + t * rng.normal(size=x.shape) if is_inexact(x.dtype) else x for x in operands]
        return [y for y in fw.tree.leaves(op(*shifted, **sample.attrs)) if is_inexact(y.dtype)]

    _, tangents = fw.func.jvp(moved, [np.float64(0)], [np.float64(1)])
    return any(tangent.numpy().any() for tangent in tangents)


def test_exactly_the_ops_without_a_derivative_have_a_reference():
    ops = [prim.ops()[name] for name in library_ops()]
    without = {op.name for op in ops if not any(has_derivative(op, s) for s in op.samples)}
    assert without == set(REFERENCES), "Give each a reference in references.py."
    assert set(HARD_SAMPLES) <= without


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_values(name, dtype):
    op = prim.ops()[name]
    rng = np.random.default_rng(0)
    for sample in [*op.samples, *HARD_SAMPLES.get(name, [])]:
        check_op(op, REFERENCES[name], sample.draw(rng, dtype), sample.attrs)


def test_the_reference_philox_gives_the_published_answer():
    # The first test vector of Random123, the authors' library.
    expected = [0x16554D9ECA36314C, 0xDB20FE9D672D0FDC, 0xD7E772CEE186176B, 0x7E68B68AEC7BA23B]
    assert philox([0, 0, 0, 0], [0, 0]) == expected


@pytest.mark.parametrize("dtype", [float16, float32, float64], ids=str)
def test_uniform_draws_are_exactly_the_reference(dtype):
    found = prim.random_uniform(KEYS, shape=(50,), dtype=dtype)
    expected = REFERENCES["random_uniform"](KEYS, shape=(50,), dtype=dtype)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize(
    ("name", "distribution"), [("random_uniform", "uniform"), ("random_normal", "norm")]
)
def test_draws_follow_their_distribution_and_neighbours_are_uncorrelated(name, distribution, dtype):
    count = 50_000
    keys = np.array([[7, 0], [7, 1], [8, 0]])
    draws = prim.ops()[name](keys, shape=(count,), dtype=dtype)
    assert stats.kstest(draws.ravel(), distribution).pvalue > 1e-3
    # Of neighbouring keys, and of neighbouring elements. The standard error is 1 / sqrt(count).
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1)])
    assert np.abs(correlations - np.eye(4)).max() < 4 / np.sqrt(count)
