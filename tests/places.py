"""Helpers for tests that compare a GPU with the CPU."""

from contextlib import contextmanager

import numpy as np

import framework as fw


@contextmanager
def in_place(place):
    """Make `place` that of new tensors, for a block."""
    before = fw.get_device()
    fw.set_device(place)
    try:
        yield
    finally:
        fw.set_device(before)


def assert_on_gpu_and_close(found, expected, tolerance):
    """Compare trees of tensors, relative to the largest finite element of each."""
    pairs = zip(fw.tree.leaves(found), fw.tree.leaves(expected), strict=True)
    for tensor, reference in pairs:
        assert tensor.place == fw.CUDAPlace(0)
        got, want = tensor.numpy(), np.asarray(reference)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want)
            continue
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def agree_on_both(function, tolerance=1e-11):
    """Run `function` from one seed with each place as the default, and compare what it returns."""
    fw.seed(5)
    expected = function()
    fw.seed(5)
    with in_place("gpu"):
        assert_on_gpu_and_close(function(), expected, tolerance)
