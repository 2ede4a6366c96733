"""Forward derivatives never multiply a selected zero by an infinite or NaN partial."""

import numpy as np
import pytest

import framework as fw

F = fw.nn.functional


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fw.sqrt(F.relu(x)),
        lambda x: fw.acosh(F.hardswish(x * 4)),
        lambda x: fw.atanh(fw.cosh(F.hardshrink(x, 2.0))),
    ],
)
def test_a_flat_piece_has_zero_derivatives_whatever_follows_it(function):
    @fw.jit.to_static(full_graph=True)
    def derivatives(x):
        x.stop_gradient = False
        (first,) = fw.grad(function(x), x, create_graph=True)
        return first, fw.grad(first, x)[0]

    assert [result.tolist() for result in derivatives(np.array([[-1.0], [-1.5]]))] == [
        [[0.0], [0.0]]
    ] * 2


FORWARD_TRANSFORMS = {
    "jvp": lambda f, x: [fw.func.jvp(f, (x,), (fw.ones_like(x),))[1]],
    "jacfwd": lambda f, x: [fw.func.jacfwd(f)(x).sum(1)],
    "jet": lambda f, x: fw.func.jet(f, (x,), ([fw.ones_like(x), None, None],))[1],
    "laplacian": lambda f, x: [None, fw.func.laplacian(f)(x)],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("transform", FORWARD_TRANSFORMS)
@pytest.mark.parametrize("flat", [F.relu, lambda x: fw.maximum(x, 0), lambda x: fw.clip(x, 0, 9)])
def test_forward_transforms_keep_a_flat_piece_flat(flat, transform, compiled):
    def derivatives(x):
        return FORWARD_TRANSFORMS[transform](lambda x: flat(x) ** 1.5, x)

    run = fw.jit.to_static(derivatives, full_graph=True) if compiled else derivatives
    found = run(fw.to_tensor([-1.0, 4.0]))
    for term, at_four in zip(found, [3, 0.375, -0.046875], strict=False):
        assert term is None or term.tolist() == pytest.approx([0, at_four])


def zeros(x):
    return fw.zeros(x.shape, x.dtype)


def flat_in_a_branch(x):
    return fw.static.nn.cond(x.sum() > 0, lambda: F.relu(x), lambda: x)


def constant_in_a_branch(x):
    y = fw.static.nn.cond(x.sum() > 0, lambda: zeros(x), lambda: x)
    return y @ fw.ones([2, 2]) + y.sum() + y.flip(0) + F.relu(x)


def flat_before_a_branch(x):
    flat = F.relu(x)
    return fw.static.nn.cond(x.sum() > 0, lambda: flat**1.5, lambda: x) ** (2 / 3)


def constant_at_the_first_step(x):
    def step(carry, _):
        return x * x, (carry @ fw.eye(2)) ** 1.5

    return fw.func.scan(step, zeros(x), fw.ones([2]))[1][0] + F.relu(x)


def flat_in_a_stack(x):
    return fw.func.scan(lambda carry, row: (carry, row**1.5), 0.0, F.relu(x))[1] ** (2 / 3)


def flat_in_a_loop(x):
    def step(count, y):
        return count + 1, F.relu(x) + y

    return fw.static.nn.while_loop(lambda count, _: count < 1, step, [fw.zeros([]), zeros(x)])[1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("transform", ["jvp", "jacfwd", "jet", "laplacian"])
@pytest.mark.parametrize(
    "relu",
    [
        flat_in_a_branch,
        constant_in_a_branch,
        flat_before_a_branch,
        constant_at_the_first_step,
        flat_in_a_stack,
        flat_in_a_loop,
        lambda x: fw.recompute(F.relu, x),
        fw.jit.to_static(F.relu, full_graph=True),
    ],
)
def test_a_piece_stays_flat_across_control_flow(relu, transform, compiled):
    """Each function equals `relu` at these points, and the root's slope at 0 is infinite."""

    def derivatives(x):
        return FORWARD_TRANSFORMS[transform](lambda x: fw.sqrt(relu(x)), x)

    run = fw.jit.to_static(derivatives, full_graph=True) if compiled else derivatives
    found = run(fw.to_tensor([-1.0, 4.0]))
    for term, at_four in zip(found, [1 / 4, -1 / 32, 3 / 256], strict=False):
        assert term is None or term.tolist() == pytest.approx([0, at_four], rel=1e-5)


@pytest.mark.parametrize(
    "relu", [flat_in_a_branch, constant_in_a_branch, constant_at_the_first_step, flat_in_a_loop]
)
def test_a_laplacian_sums_the_masks_of_its_directions_too(relu):
    """Under `vmap` control flow is one op, whose masks have the batch of directions."""
    laplacian = fw.func.laplacian(lambda x: fw.exp(fw.sqrt(relu(x))))
    found = fw.func.vmap(laplacian)(fw.to_tensor([[-1.0, 4.0]]))
    assert found.tolist() == [pytest.approx([0, np.exp(2) / 32], rel=1e-5)]


def test_a_laplacian_through_a_compiled_flat_piece():
    relu = fw.jit.to_static(F.relu, full_graph=True)
    laplacian = fw.func.laplacian(
        lambda x: fw.exp(fw.sqrt(flat_in_a_branch(relu(x) + x * 0))).sum()
    )
    x = fw.to_tensor([4.0] * 200)
    assert float(fw.jit.to_static(laplacian)(x)) == pytest.approx(200 * np.exp(2) / 32, rel=1e-4)
