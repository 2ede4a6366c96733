import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw

X = np.array([0.5, -1.0, 2.0])


def leaf():
    return fw.to_tensor(X, stop_gradient=False)


def test_gradients_accumulate_until_cleared(run):
    def steps(x):
        assert x.grad is None
        (x * x).backward()
        first = x.grad
        (3 * x).backward(fw.full([3], 2.0, "float64"))
        second = x.grad
        x.clear_grad()
        cleared = x.grad
        x.clear_gradient(False)
        assert x.grad is None
        return first, second, cleared

    assert_allclose(run(steps, X), [2 * X, 2 * X + 6, 0 * X])


def test_in_place_changes_to_a_cleared_gradient_are_kept(run):
    def steps(x):
        (x * x).backward()
        x.clear_grad()
        gradient = x.grad
        gradient.add_(x.detach())
        gradient[0] = 7.0
        return [x.grad]

    assert_allclose(run(steps, X)[0], [7, -1, 2])


def test_only_leaves_and_retained_tensors_keep_a_gradient(run):
    def gradients(x):
        kept, dropped = x * 2, x * 3
        kept.retain_grads()
        (kept * dropped).sum().backward()
        assert dropped.grad is None
        return kept.grad, x.grad

    assert_allclose(run(gradients, X), [3 * X, 12 * X])


def test_a_second_backward_needs_retain_graph():
    x = leaf()
    y = fw.exp(x)
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()
    assert_allclose(x.grad.numpy(), 2 * np.exp(X))


def test_the_tape_keeps_the_value_that_an_op_saw():
    x = leaf()
    y = x * x
    x.set_value(np.zeros(3))
    y.backward()
    assert_allclose(x.grad.numpy(), 2 * X)


def test_hooks_see_the_whole_gradient_once_and_chain(run):
    def gradients(x):
        h, seen = x * x, []
        h.register_hook(seen.append)
        h.register_hook(lambda g: g + 1)
        h.register_hook(lambda g: g * 10)
        x.register_hook(lambda g: -g)
        (h * 2 + h * 3).backward()
        (arrived,) = seen
        return arrived, x.grad

    assert_allclose(run(gradients, X), [[5, 5, 5], -120 * X])


def test_hooks_apply_in_grad_until_removed(run):
    def gradients(x):
        h = x * x
        handle, y = h.register_hook(lambda g: g * 10), h * 1
        hooked = fw.grad(y, x)
        assert handle.remove() and not handle.remove()
        return hooked + fw.grad(y, x)

    assert_allclose(run(gradients, X), [20 * X, 2 * X])


def test_a_hook_that_fails_changes_no_gradient():
    x, y = leaf(), leaf()
    h = x * 2
    h.register_hook(lambda g: g[:2])
    with pytest.raises(ValueError, match="A hook must return None or"):
        (h + y).backward()
    assert x.grad is None and y.grad is None


def test_constants_refuse_hooks_and_ignore_backward():
    constant = fw.to_tensor(X)
    with pytest.raises(RuntimeError, match="stop_gradient=True"):
        constant.register_hook(print)
    (constant * 2).backward()
    assert constant.grad is None


def test_no_grad_makes_constants_and_enable_grad_undoes_it(run):
    def gradient(x):
        with fw.no_grad():
            constant = fw.sin(x * x)
            with fw.enable_grad():
                live = x * 3
        assert constant.stop_gradient and not live.stop_gradient
        return fw.grad(constant * live, x)

    assert_allclose(run(gradient, X)[0], 3 * np.sin(X**2))


def test_grad_modes_are_restored_after_an_exception():
    @fw.no_grad()
    def fail():
        assert not fw.is_grad_enabled()
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert fw.is_grad_enabled()
    with fw.set_grad_enabled(False):
        assert (leaf() * 2).stop_gradient
    assert fw.is_grad_enabled()


def test_no_grad_holds_for_one_thread():
    with ThreadPoolExecutor(1) as pool:
        x = pool.submit(leaf).result()
        with fw.no_grad():
            assert not pool.submit(lambda: x * 2).result().stop_gradient


def test_a_new_thread_inherits_no_grad_only_where_python_passes_contexts_on():
    results = []
    with fw.no_grad():
        thread = threading.Thread(target=lambda: results.append(leaf() * 2))
        thread.start()
        thread.join()
    assert results[0].stop_gradient == getattr(sys.flags, "thread_inherit_context", False)
