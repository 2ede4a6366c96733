"""`detect_anomaly` names the op that made a NaN, and its line."""

import cProfile
import pstats
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
import prim
from framework.autograd import AnomalyError, detect_anomaly


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    return (lambda f: f) if request.param == "eager" else fw.jit.to_static(full_graph=True)


def tensor(data, grad=True):
    return fw.to_tensor(np.array(data, "float64"), stop_gradient=not grad)


def test_an_anomaly_names_the_op_and_the_line(mode):
    def function(x):
        return fw.log(x - 2) * 3

    with pytest.raises(FloatingPointError) as caught, detect_anomaly():
        mode(function)(tensor([1.0]))
    assert (
        str(caught.value)
        == f"log made a NaN, at {__file__}:{function.__code__.co_firstlineno + 1}."
    )
    assert sys.getprofile() is None and np.isnan(float(function(tensor(1.0))))


def test_an_anomaly_in_a_gradient_names_the_forward_line():
    def function(x):
        root = fw.sqrt(x)
        return root * root

    line = function.__code__.co_firstlineno + 1
    with (
        pytest.raises(FloatingPointError, match=rf"gradient of sqrt .*:{line}\."),
        detect_anomaly(),
    ):
        function(tensor([0.0])).backward()


def test_masked_and_given_nans_are_no_anomalies():
    x = tensor([0.0, 4.0])
    with detect_anomaly():
        fw.where(x > 0, fw.sqrt(x), x).sum().backward()
        assert np.isnan(float(tensor(np.nan) + 1))
    assert x.grad.tolist() == [1.0, 0.25]


def test_anomaly_in_a_forward_derivative():
    with (
        pytest.raises(fw.autograd.AnomalyError, match="forward derivative of sqrt made a NaN"),
        detect_anomaly(),
    ):
        fw.func.jvp(lambda x: fw.sqrt(x * 0) + 1, (1.0,), (1.0,))
    with detect_anomaly():
        assert (
            fw.func.jvp(lambda x: fw.where(x > 0, x, fw.sqrt(x * 0)), (1.0,), (1.0,))[1].item() == 1
        )


def line_of(function, offset=1):
    return re.escape(f"{__file__}:{function.__code__.co_firstlineno + offset}.")


@pytest.mark.parametrize("profile_first", [False, True])
def test_it_works_under_cprofile_and_leaves_the_profile_whole(profile_first):
    def function(x):
        return fw.log(x)

    def raises_in_a_block():
        with pytest.raises(AnomalyError, match="log made a NaN"), detect_anomaly():
            function(tensor(1.0))
            function(tensor(-1.0))

    profile = cProfile.Profile()
    if profile_first:
        profile.runcall(raises_in_a_block)
    else:
        with pytest.raises(AnomalyError, match="log made a NaN"), detect_anomaly(), profile:
            function(tensor(1.0))
            function(tensor(-1.0))
    counts = {
        name: row[0]
        for (path, _, name), row in pstats.Stats(profile).stats.items()
        if path == __file__
    }
    assert counts["function"] == 2


def test_other_threads_are_not_watched():
    with ThreadPoolExecutor(1) as pool, detect_anomaly():
        assert np.isnan(float(pool.submit(fw.log, tensor(-1.0)).result()))
        with pytest.raises(AnomalyError):
            fw.log(tensor(-1.0))


def test_it_shares_the_slot_with_the_profiler():
    with fw.profiler.Profiler() as profiler, pytest.raises(AnomalyError), detect_anomaly():
        fw.log(tensor(-1.0))
    assert "log" in [event.name for event in profiler.events]


def test_a_composite_is_named_as_the_user_wrote_it():
    with pytest.raises(AnomalyError, match=r"^softmax made a NaN"), detect_anomaly():
        fw.nn.functional.softmax(tensor([np.inf, 1.0]))


def test_an_op_on_bare_arrays_is_watched():
    with pytest.raises(AnomalyError, match=r"^log made a NaN"), detect_anomaly():
        prim.log(np.array([-1.0]))


def test_a_nan_that_a_composite_masks_is_no_anomaly():
    x = tensor([0.0, 2.0], grad=False)
    with detect_anomaly():
        assert fw.xlogy(x, x).tolist() == pytest.approx([0, 2 * np.log(2)])


def test_a_nan_from_adding_gradients_is_raised_before_any_is_stored():
    x = tensor([0.0])
    other = tensor([1.0])
    with pytest.raises(AnomalyError, match=r"^add made a NaN"), detect_anomaly():
        (other + fw.sqrt(x) - fw.sqrt(x)).backward()
    assert x.grad is None and other.grad is None


def test_a_gradient_of_an_op_from_before_the_block_says_so():
    root = fw.sqrt(tensor([0.0]))
    with (
        pytest.raises(AnomalyError, match=r"sqrt .* before detect_anomaly began"),
        detect_anomaly(),
    ):
        (root * root).backward()


@pytest.mark.parametrize("transform", [fw.func.grad, fw.func.hessian, fw.func.jacrev])
def test_a_gradient_inside_a_transform_names_the_forward_line(transform):
    def function(x):
        root = fw.sqrt(x)
        return (root * root).sum()

    with pytest.raises(AnomalyError, match=f"sqrt .*{line_of(function)}"), detect_anomaly():
        transform(function)(tensor([0.0], grad=False))


def test_a_nan_inside_a_pylayer_names_its_own_line():
    class Logarithm(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return fw.log(x)

    expected = f"^log made a NaN, at {line_of(Logarithm.forward, 2)}"
    with pytest.raises(AnomalyError, match=expected), detect_anomaly():
        Logarithm.apply(tensor([-1.0]))


def test_an_interpreted_program_names_the_recorded_line_and_changes_nothing():
    def function(x):
        return fw.log(x)

    calls = fw.zeros([])
    with fw.static.program_guard(program := fw.static.Program()):
        y = function(fw.static.data("x", [1], "float64")) + 1
        calls.add_(1)
    executor = fw.static.Executor(compile=False)
    with detect_anomaly():
        assert executor.run(program, {"x": [1.0]}, [y])[0].tolist() == [1.0]
        with pytest.raises(AnomalyError, match=f"^log made a NaN, at {line_of(function)}"):
            executor.run(program, {"x": [-1.0]}, [y])
    assert float(calls) == 1


def test_nans_that_library_functions_mask_are_no_anomalies():
    x = tensor([np.inf, 1.0], grad=False)
    with detect_anomaly():
        assert fw.isclose(x, x).tolist() == [True, True]


def test_an_in_place_op_is_watched():
    with pytest.raises(AnomalyError, match=r"^sqrt made a NaN"), detect_anomaly():
        tensor([-1.0], grad=False).sqrt_()


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: fw.func.jet(f, (x,), ([x, x],)),
        lambda f, x: fw.func.laplacian(f)(x),
    ],
    ids=["jet", "laplacian"],
)
def test_taylor_mode_blames_the_op_whose_derivative_made_the_nan(derivative):
    x = fw.to_tensor([0.0, -1.0])
    with fw.autograd.detect_anomaly():
        derivative(lambda x: fw.nn.functional.relu(x) ** 1.5, x)
        with pytest.raises(fw.autograd.AnomalyError, match="forward derivative of sqrt made"):
            derivative(lambda x: fw.sqrt(x * x), x)
