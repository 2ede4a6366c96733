import numpy as np
import pytest

import framework as fw
from framework.programs import fetch_plan
from framework.testing import check_op

X = np.array([[0.5, -1.0], [np.inf, np.nan]], "float32")


def test_check_op_passes_copies_to_both_functions():
    def reference(x, *, by):
        x += by
        return x, x > 0

    def func(x, *, by):
        x.set_value(x + by)
        return x, x > 0

    given = X.copy()
    check_op(func, reference, [given], {"by": 2.0})
    np.testing.assert_array_equal(given, X)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (
            lambda x: np.tanh(x) + np.array([0, 1e-3]),
            r"eager and the reference disagree.*element \[0, 1\]",
        ),
        (lambda x: np.nan_to_num(np.tanh(x)), "eager gives nan"),
        (lambda x: np.tanh(x)[None], "shape"),
        (lambda x: x > 0, "float32, but the reference gives bool"),
        (lambda x: (x, x), "1 results"),
    ],
)
def test_check_op_can_fail(reference, message):
    with pytest.raises(AssertionError, match=message):
        check_op(fw.tanh, reference, [X])


def test_check_op_sees_the_compiler(monkeypatch):
    monkeypatch.setattr(fetch_plan, "CompiledGraph", lambda _graph: lambda arrays, _place: arrays)
    with pytest.raises(AssertionError, match="compiled and the reference"):
        check_op(fw.tanh, np.tanh, [X])
