import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import framework as fw
from framework import metric

SCORES = np.array([[0.1, 0.2, 0.7], [0.5, 0.3, 0.2], [0.2, 0.5, 0.3], [0.3, 0.1, 0.6]], "float32")
LABELS = np.array([2, 1, 0, 0])  # Their ranks are 1, 2, 3 and 2.


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], np.eye(3)[LABELS]])
def test_accuracy_weights_batches_by_their_size(labels):
    tally = metric.Accuracy(topk=(1, 2))
    assert tally.accumulate() == [0, 0] and tally.name() == ["acc_top1", "acc_top2"]
    assert tally.update(tally.compute(SCORES[:1], labels[:1])) == [1, 1]
    assert tally.update(tally.compute(SCORES[1:], labels[1:])) == [0, 2 / 3]
    assert tally.accumulate() == [0.25, 0.75]
    tally.reset()
    assert tally.accumulate() == [0, 0]


def test_accuracy_over_sequences():
    tally = metric.Accuracy()
    tally.update(tally.compute(SCORES[:3].reshape(1, 3, 3), LABELS[:3].reshape(1, 3)))
    assert tally.accumulate() == 1 / 3 and tally.name() == ["acc"]


def test_the_accuracy_function_in_both_modes():
    correct, total = fw.zeros([], "int32"), fw.zeros([], "int32")
    assert metric.accuracy(SCORES, LABELS, 2, correct, total).item() == 0.75
    assert (correct.item(), total.item()) == (3, 4)
    program = fw.static.Program()
    with fw.static.program_guard(program):
        found = metric.accuracy(
            fw.static.data("x", [None, 3]), fw.static.data("y", [None, 1], "int64")
        )
    assert fw.static.Executor().run(program, {"x": SCORES, "y": LABELS[:, None]}, [found]) == [0.25]


@pytest.mark.parametrize(("kind", "expected"), [(metric.Precision, 2 / 3), (metric.Recall, 0.5)])
def test_precision_and_recall(kind, expected):
    tally = kind()
    assert tally.accumulate() == 0
    tally.update(fw.to_tensor([[0.9], [0.8], [0.1]]), np.array([1, 0, 1]))
    tally.update(np.array([0.7, 0.3, 0.2]), np.array([1, 1, 0]))
    assert tally.accumulate() == expected


def test_the_area_under_the_curve_is_mann_and_whitneys_statistic():
    rng = np.random.default_rng(0)
    p = rng.integers(0, 9, 50) / 8
    labels = rng.random(50) < p
    tally = metric.Auc()
    for part in (slice(20), slice(20, None)):
        tally.update(np.stack([1 - p, p], 1)[part], labels[part, None])
    pairs = labels.sum() * (~labels).sum()
    assert tally.accumulate() == pytest.approx(mannwhitneyu(p[labels], p[~labels])[0] / pairs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metric.accuracy(SCORES, LABELS[:1]), "labels have shape"),
        (lambda: metric.accuracy(SCORES, LABELS, 0), "positive"),
        (lambda: metric.Accuracy(topk=()), "positive"),
        (lambda: metric.Precision().update([2.5], [1]), "probabilities"),
        (lambda: metric.Recall().update([0.5], [1, 0]), "2 labels"),
        (lambda: metric.Recall().update([0.5], [2]), "0 or 1"),
        (lambda: metric.Auc("PR"), "ROC"),
        (lambda: metric.Auc().update([0.5], [1]), "examples, 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
