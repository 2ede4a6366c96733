"""Checks of ops and derivatives, assertions, and test doubles for compiled and parallel code."""

from framework.parallel import set_n_cpu_devices
from framework.testing.assertions import (
    assert_equal_shape,
    assert_rank,
    assert_shape,
    assert_tree_all_finite,
    assert_trees_all_close,
    assert_trees_all_equal,
    assert_trees_all_equal_shapes,
    assert_type,
)
from framework.testing.fakes import (
    OnCallOfTransformedFunction,
    fake_jit,
    fake_pmap,
    fake_pmap_and_jit,
)
from framework.testing.jvp_check import check_jvp
from framework.testing.op_check import check_op
from framework.testing.trace_limits import assert_max_traces, clear_trace_counter
from framework.testing.variant_tests import all_variants, variants
from framework.testing.vjp_check import check_vjp

__all__ = [
    "OnCallOfTransformedFunction",
    "all_variants",
    "assert_equal_shape",
    "assert_max_traces",
    "assert_rank",
    "assert_shape",
    "assert_tree_all_finite",
    "assert_trees_all_close",
    "assert_trees_all_equal",
    "assert_trees_all_equal_shapes",
    "assert_type",
    "check_jvp",
    "check_op",
    "check_vjp",
    "clear_trace_counter",
    "fake_jit",
    "fake_pmap",
    "fake_pmap_and_jit",
    "set_n_cpu_devices",
    "variants",
]
