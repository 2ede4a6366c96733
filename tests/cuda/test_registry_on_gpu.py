"""Every op of the library on a GPU: its values against the CPU's, and its derivatives."""

import warnings

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler.cuda.reasons import OnHost
from framework.testing.registry_check import check_registered
from tests.places import assert_on_gpu_and_close, in_place
from tests.registry import library_ops

# As the manual lists them.
VISIT_THE_HOST = {"bessel_i", "cofactors", "erfinv", "lgamma", "polygamma", "solve_weights"}
VISIT_THE_HOST |= {"binomial_quantile", "gamma_quantile", "incomplete_gamma", "poisson_quantile"}
VISIT_THE_HOST |= {"dynamic_iota", "eig", "exchanged_order", "fft", "irfft", "lu", "rfft"}
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-2}

pytestmark = pytest.mark.filterwarnings("ignore:.* has no GPU kernel")


def operands(sample, dtype):
    arrays = sample.draw(np.random.default_rng(1))
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]


@pytest.mark.parametrize("name", [x for x in library_ops() if prim.ops()[x].samples[0].operands])
def test_values_are_the_cpu_s_and_only_the_listed_ops_leave_the_gpu(name):
    op = prim.ops()[name]
    visits = listed = False
    for sample in op.samples:
        for dtype, tolerance in TOLERANCES.items():
            arrays = operands(sample, dtype)
            expected = op(*map(fw.to_tensor, arrays), **sample.attrs)
            tensors = [fw.to_tensor(x, place="gpu") for x in arrays]
            compiled = fw.jit.to_static(lambda *xs, sample=sample: op(*xs, **sample.attrs))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert_on_gpu_and_close(op(*tensors, **sample.attrs), expected, tolerance)
            visits |= any("copied to the host" in str(warning.message) for warning in caught)
        assert_on_gpu_and_close(compiled(*tensors), expected, tolerance)
        listed |= bool(compiled.explain(*tensors).of(OnHost))
    assert visits == (name in VISIT_THE_HOST)
    assert listed == visits or name == "cofactors"  # Those of small matrices are written out.


@pytest.mark.parametrize("name", library_ops())
def test_op_to_order_4(name):
    with in_place("gpu"):
        check_registered(name, order=4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["multiply", "sin", "cos", "tanh"])
def test_check_vjp_runs_where_its_arguments_are(name, dtype, calls):
    shapes = [(2, 3, 2, 1), (2, 3, 2, 4)] if name == "multiply" else [(2, 3, 43)]
    args = [fw.randn(shape, dtype).cuda() for shape in shapes]
    fw.testing.check_vjp(getattr(fw, name), args, order=2 if name == "multiply" else 4)
    assert calls["launch"] > 20
