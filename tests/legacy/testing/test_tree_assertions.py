import numpy as np
import pytest

import framework as fw
from framework import testing as t

A = fw.ones([2, 3])
NAN = float("nan")


def test_what_holds_passes():
    t.assert_shape(A, (2, None))
    t.assert_shape([A, A[0]], (..., {3, 4}))
    t.assert_shape([A, 1.0], [(2, ..., 3), ()])
    t.assert_rank([A, A[0]], [2, {0, 1}])
    t.assert_type([A, 1, A > 0], [float, int, bool])
    t.assert_type(A, "float32")
    t.assert_equal_shape([A, A[:1]], dims=-1)
    t.assert_trees_all_close({"a": A, "b": [NAN, None]}, {"b": [NAN, None], "a": 1 + 1e-7})
    t.assert_trees_all_equal([A, "label"], [np.ones((2, 3)), "label"])
    t.assert_trees_all_equal_shapes((A,), (A * 2,), (np.zeros((2, 3)),))
    t.assert_tree_all_finite({"a": A, "n": 3})


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: t.assert_shape([A, A.T], (2, 3)), r"input\[1\] has shape \[3, 2\], not \[2, 3\]"),
        (lambda: t.assert_shape(A[0], (None, ..., 3)), r"not \[None, ..., 3\]"),
        (lambda: t.assert_rank({"w": A}, {0, 1}), r"input\['w'\] has rank 2"),
        (lambda: t.assert_type(A, fw.float64), "is float32, not float64"),
        (lambda: t.assert_type(A, int), "not int"),
        (lambda: t.assert_equal_shape([A, A[:1]]), r"input\[1\] has shape \[1, 3\]"),
        (
            lambda: t.assert_trees_all_close({"a": [A]}, {"a": [A * 1.001]}),
            r"\['a'\]\[0\]: element \[0, 0\] is 1.0",
        ),
        (lambda: t.assert_trees_all_close(A, A[:1]), "the shapes are"),
        (lambda: t.assert_trees_all_close(A, NAN, atol=9), "6 of 6 differ"),
        (lambda: t.assert_trees_all_close(A, 1.0, strict=True), "the shapes are"),
        (lambda: t.assert_trees_all_equal(A, np.ones((2, 3)), strict=True), "the dtypes are"),
        (lambda: t.assert_trees_all_equal(2**60, 2**60, 2**60 + 1), "trees 0 and 2"),
        (
            lambda: t.assert_trees_all_equal({"a": [A]}, {"a": (A,)}),
            r"structures differ.*\['a'\] is a tuple",
        ),
        (lambda: t.assert_trees_all_equal([1], [[1]]), "structures differ"),
        (lambda: t.assert_trees_all_equal_shapes([A], [A.T]), r"at \[0\]"),
        (lambda: t.assert_tree_all_finite({"a": A, "b": [A / 0]}), r"\['b'\]\[0\] holds inf"),
    ],
)
def test_a_failure_says_where(check, message):
    with pytest.raises(AssertionError, match=message):
        check()


def test_message_options_and_misuse():
    with pytest.raises(OSError, match=r"^mine$"):
        t.assert_rank(
            A, 1, custom_message="mine", include_default_message=False, exception_type=OSError
        )
    with pytest.raises(ValueError, match="two trees"):
        t.assert_trees_all_close([A, A])


def test_while_tracing_shapes_can_be_checked_and_values_cannot():
    with pytest.raises(AssertionError, match="has shape"):
        fw.jit.to_static(lambda x: t.assert_shape(x, (3, 2)))(A)
    with pytest.raises(RuntimeError, match="assertion on values"):
        fw.jit.to_static(t.assert_tree_all_finite)(A)
