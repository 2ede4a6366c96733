"""Values, state and errors of branches and loops, in each mode."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.func import scan, vmap
from framework.static.nn import case, cond, switch_case, while_loop


def in_program(function, compile):
    def run(*tensors):
        with fw.static.program_guard(program := fw.static.Program()):
            inputs = [
                fw.static.data(f"x{k}", [None] * x.ndim, x.dtype) for k, x in enumerate(tensors)
            ]
            for placeholder, x in zip(inputs, tensors, strict=True):
                placeholder.stop_gradient = x.stop_gradient
            leaves, structure = fw.tree.flatten(function(*inputs))
        feed = {f"x{k}": x.numpy() for k, x in enumerate(tensors)}
        return fw.tree.unflatten(
            structure, fw.static.Executor(compile=compile).run(program, feed, leaves)
        )

    return run


MODES = {
    "eager": lambda f: f,
    "jit": lambda f: fw.jit.to_static(f, full_graph=True),
    "compiled": lambda f: in_program(f, True),
    "interpreted": lambda f: in_program(f, False),
}


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


def tensor(data, grad=False):
    return fw.to_tensor(np.array(data, "float64"), stop_gradient=not grad)


def test_cond_runs_and_differentiates_one_branch(mode):
    def function(x):
        y = cond(x.sum() > 0, lambda: {"y": fw.sqrt(x)}, lambda: {"y": x * 3})["y"]
        return y, fw.grad(y, x)[0]

    assert [r.tolist() for r in mode(function)(tensor([4.0], True))] == [[2.0], [0.25]]
    assert [r.tolist() for r in mode(function)(tensor([-4.0, 0.0], True))] == [
        [-12.0, 0.0],
        [3.0, 3.0],
    ]


def test_the_branch_not_taken_cannot_fail(mode):
    table = tensor([1.0, 2.0])
    assert (
        mode(lambda k: cond(k < 2, lambda: table[k], lambda: table[0]))(fw.to_tensor(7)).tolist()
        == 1.0
    )


def test_case_and_switch_case(mode):
    def function(k):
        first = case([(k > 5, lambda: k * 0), (k > 1, lambda: k * 2)], lambda: -k)
        return first, switch_case(k, {1: lambda: k + 10, 9: lambda: k + 20})

    assert [[r.tolist() for r in mode(function)(fw.to_tensor(k))] for k in (1, 3, 9)] == [
        [-1, 11],
        [6, 23],
        [0, 29],
    ]


@pytest.mark.parametrize("limit, expected", [(None, [111, 1]), (2, [2, 41]), (0, [0, 27])])
def test_while_loop_counts_collatz_steps(mode, limit, expected):
    def body(steps, n):
        return steps + 1, cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

    found = mode(lambda n: while_loop(lambda _, n: n != 1, body, [0, n], max_iterations=limit))(
        fw.to_tensor(27)
    )
    assert [r.tolist() for r in found] == expected


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 4])
def test_scan_is_a_running_sum(mode, reverse, length):
    rows = np.arange(length * 2.0).reshape(length, 2)

    def function(xs):
        return scan(
            lambda total, x: (total + x.sum(), [total + x.sum(), x]),
            tensor(0.0),
            xs,
            reverse=reverse,
        )

    total, (sums, same) = mode(function)(tensor(rows))
    order = slice(None, None, -1 if reverse else 1)
    assert (total.tolist(), sums.tolist()) == (
        rows.sum(),
        rows.sum(1)[order].cumsum()[order].tolist(),
    )
    assert tuple(same.shape) == rows.shape


def test_the_gradient_of_a_long_eager_scan_is_not_quadratic(monkeypatch):
    length = 601
    xs = fw.to_tensor(np.arange(float(length)), stop_gradient=False)
    _, ys = scan(lambda total, x: (total + x, total + x), fw.zeros([], "float64"), xs)
    assert ys.tolist() == np.arange(length).cumsum().tolist()
    rule = type(prim.slice_axis).vjp
    sizes = []

    def counted(op, cotangent, operands, *rest):
        if op is prim.slice_axis:
            sizes.append(operands[0].shape[0])
        return rule(op, cotangent, operands, *rest)

    monkeypatch.setattr(type(prim.slice_axis), "vjp", counted)
    assert fw.grad(ys.sum(), xs)[0].tolist() == list(range(length, 0, -1))
    assert length < sum(sizes) < length**2 / 10


def test_state_and_draws_follow_the_path_taken(mode):
    def run(wrap):
        count, weight = tensor(0.0), tensor(1.0, grad=True)

        def visit():
            count.set_value(count + fw.rand([], "float64"))
            weight.set_value(weight * 2)

        def function(xs):
            scan(lambda _, x: (cond(x > 0, visit), None), None, xs)
            return while_loop(lambda k: fw.rand([]) < 0.8, lambda k: k + 1, [0])[0], fw.rand([2])

        fw.seed(4)
        steps, after = wrap(function)(tensor([1.0, -1.0, 2.0]))
        assert weight.is_leaf and not weight.stop_gradient
        return float(count), float(weight), steps.tolist(), after.tolist()

    assert run(mode) == run(MODES["eager"]) and run(mode)[1] == 4.0


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_an_optimizer_step_can_be_conditional(dtype):
    w = fw.create_parameter([1], dtype, default_initializer=fw.nn.initializer.Constant(1.0))
    opt = fw.optimizer.SGD(0.5, parameters=[w])

    @fw.jit.to_static(full_graph=True)
    def step(x):
        (w * x).sum().backward()
        cond(fw.isfinite(w.grad).all(), opt.step)
        opt.clear_grad()

    for x in (1.0, np.nan, 2.0):
        step(fw.to_tensor([x], dtype))
    assert w.tolist() == [-0.5] and w.is_leaf


def test_a_gradient_inside_a_body(mode):
    def descend(x, _):
        x = x.detach()
        x.stop_gradient = False
        return x - 0.25 * fw.grad(x * x, x)[0], None

    assert mode(lambda x: scan(descend, x, length=3)[0])(tensor(8.0)).tolist() == 1.0


def test_an_unused_carry_cannot_spoil_a_gradient(mode):
    def function(x):
        (y, _), _ = scan(lambda c, _: ((c[0] * 2, fw.sqrt(c[1])), None), (x, x), length=2)
        return fw.grad(y, x)[0]

    assert mode(function)(tensor(0.0, True)).tolist() == 4.0


PASSAGES = {
    "cond": lambda f, v: cond(v.sum() == 7, lambda: v, lambda: f(v)),
    "scan": lambda f, v: scan(lambda c, _: (f(c), None), v, length=1)[0],
    "while_loop": lambda f, v: while_loop(
        lambda k, c: k < 1, lambda k, c: (k + 1, f(c)), [0, v], max_iterations=2
    )[1],
    "recompute": fw.recompute,
    "to_static": lambda f, v: fw.jit.to_static(f)(v),
}


@pytest.mark.parametrize("through", PASSAGES.values(), ids=PASSAGES)
def test_a_branch_not_taken_stays_out_of_the_gradient_across_an_op(mode, through):
    def function(x):
        outside = fw.where(x > 0, through(fw.sqrt, fw.sqrt(x)), x)
        inside = through(lambda root: fw.where(root > 0, root, fw.zeros_like(root)), fw.sqrt(x))
        return fw.grad(outside, x)[0], fw.grad(inside, x)[0]

    assert [r.tolist() for r in mode(function)(tensor([-1.0, 16.0], True))] == [
        [1.0, 1 / 32],
        [0.0, 0.125],
    ]


def test_a_value_that_only_the_other_branch_uses_adds_nothing(mode):
    def function(x):
        root = fw.sqrt(x)
        (slope,) = fw.grad(cond(x > 0, lambda: root, lambda: x * x), x, create_graph=True)
        return slope, fw.grad(slope, x)[0]

    assert [r.tolist() for r in mode(function)(tensor(-1.0, True))] == [-2.0, 2.0]


@pytest.mark.parametrize("wrap", [MODES["eager"], MODES["jit"]])
def test_examples_take_their_own_paths_under_vmap(wrap):
    def halve(x):
        root = cond(x > 0, lambda: fw.sqrt(x), lambda: x * 0)
        return root + while_loop(lambda v: v > 1, lambda v: v / 2, [x], max_iterations=5)[0]

    def function(xs):
        ys = vmap(halve)(xs)
        return ys, fw.grad(ys, xs)[0]

    found = wrap(function)(tensor([-1.0, 4.0, 16.0], True))
    assert [r.tolist() for r in found] == [[-1.0, 3.0, 5.0], [1.0, 0.5, 0.1875]]


def test_draws_in_a_branch_under_vmap_leave_one_stream():
    fw.seed(0)
    draws = vmap(lambda x: cond(x > 0, lambda: fw.rand([], "float64"), lambda: x))(
        tensor([1.0, -1.0, 1.0])
    )
    assert len(set(draws.tolist())) == 3 and fw.get_rng_state() == [0, 1]


@pytest.mark.parametrize(
    "function, error, message",
    [
        (lambda x: cond(x > 0, lambda: x, lambda: x), ValueError, "one element"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x[0]), ValueError, "different shapes"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x > 0), TypeError, "different dtypes"),
        (lambda x: cond(x[0] > 0, lambda: x), TypeError, "nested differently"),
        (lambda x: cond(x[0] > 0, x, x), TypeError, "functions of no arguments"),
        (
            lambda x: cond(x[0] > 0, lambda: x.sum().backward()),
            TypeError,
            "cannot be changed inside",
        ),
        (
            lambda x: while_loop(lambda v: v[0] < 9, lambda v: v[:1], [x]),
            ValueError,
            "different shapes",
        ),
        (
            lambda x: fw.grad(while_loop(lambda v: v[0] < 9, lambda v: v * 2, [x]), x),
            ValueError,
            "max_iterations",
        ),
        (lambda x: scan(lambda c, y: (c, y), 0, [x, x[:1]]), ValueError, "one size"),
        (lambda x: scan(lambda c, y: c, 0, x), TypeError, "pair"),
    ],
)
def test_mistakes_are_named(function, error, message):
    with pytest.raises(error, match=message):
        MODES["jit"](function)(tensor([1.0, 2.0], True))
