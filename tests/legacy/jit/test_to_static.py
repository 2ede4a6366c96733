"""Arguments, results and state of compiled functions, against the same functions run eagerly."""

import collections
import copy
import functools
import pickle
import types
import warnings

import numpy as np
import pytest

import framework as fw
from framework.jit.obstacles import TraceObstacle
from framework.jit.switches import RETRACE_CAUSE
from framework.static import InputSpec

# These tests count traces by appending to a list.
pytestmark = pytest.mark.filterwarnings("error", "ignore:to_static.* adds to `(traces|causes|log)`")
close = functools.partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-12)


def tensor(data, grad=False):
    return fw.to_tensor(np.array(data, "float64"), stop_gradient=not grad)


def counted(function, **options):
    """The compiled function, and the list of reasons for its traces."""
    causes = []

    @functools.wraps(function)
    def traced(*args, **kwargs):
        causes.append(RETRACE_CAUSE.get())
        return function(*args, **kwargs)

    return fw.jit.to_static(traced, **options), causes


def network():
    fw.seed(0)
    return fw.nn.Sequential(fw.nn.Linear(2, 4), fw.nn.Tanh(), fw.nn.Linear(4, 1))


@pytest.mark.parametrize("points", ["flagged inside", "detached inside", "leaf argument"])
@pytest.mark.parametrize("clears_first", [False, True])
def test_a_training_step_matches_eager_and_is_traced_once(points, clears_first):
    def train(wrap):
        net = network()
        opt = fw.optimizer.Adam(0.01, parameters=net.parameters())

        def step(x):
            if clears_first:
                opt.clear_grad()
            x = x.detach() if points == "detached inside" else x
            x.stop_gradient = False
            (slope,) = fw.grad(net(x), x, create_graph=True)
            loss = ((slope - 1) ** 2).mean()
            loss.backward()
            opt.step()
            if not clears_first:
                opt.clear_grad()
            return loss

        step, causes = wrap(step)
        kept, losses = (
            fw.to_tensor([[0.1, 0.2], [0.3, -0.4]], stop_gradient=points != "leaf argument"),
            [],
        )
        for k in range(4):
            opt.set_lr(0.01 / (k + 1))
            x = kept.detach() if points == "flagged inside" else kept
            losses.append(float(step(x)))
        return [
            losses,
            *(p.numpy() for p in net.parameters()),
            0 if x.grad is None else x.grad.numpy(),
        ], causes

    (expected, _), (found, causes) = train(lambda f: (f, None)), train(counted)
    assert causes == [None]
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def test_containers_keywords_arrays_and_plain_values():
    Pair = collections.namedtuple("Pair", "a b")

    def mix(batch, scale=1.0, *, label):
        return {"sum": Pair(batch["x"] * scale + batch["ys"][1], None), "label": label}

    f, causes = counted(mix)
    for value in (1.0, 5.0):
        out = f({"x": np.array([value]), "ys": [3, tensor([2.0])]}, scale=2.0, label="a")
        assert (out["sum"].a.tolist(), out["sum"].b, out["label"]) == ([2 * value + 2], None, "a")
    assert f({"x": np.array([1.0]), "ys": [3, tensor([2.0])]}, scale=3.0, label="a")[
        "sum"
    ].a.tolist() == [5.0]
    assert causes == [None, "argument scale changed value from 2.0 to 3.0"]


def test_each_retrace_names_its_cause():
    f, causes = counted(lambda x, more: x * more["k"])
    for x in (tensor([1.0]), tensor([1.0, 2.0]), fw.to_tensor([1.0, 2.0])):
        f(x, {"k": 2})
    f(x, {"k": 2.0})
    assert causes[1:] == [
        "argument 0 (x) changed shape from [1] to [2]",
        "argument 0 (x) changed dtype from float64 to float32",
        "argument 1 (more)['k'] changed value from 2 to 2.0",
    ]


def test_the_two_zeros_differ_and_a_nan_equals_itself():
    f, causes = counted(lambda x, c: x / c)
    assert [float(f(tensor(1.0), c)) for c in (0.0, -0.0)] == [np.inf, -np.inf]
    f(tensor(1.0), float("nan")), f(tensor(1.0), float("nan"))
    assert len(causes) == 3


def test_static_argnums_keeps_an_array_in_python():
    f = fw.jit.to_static(lambda x, n: x * int(n.sum()), static_argnums=1, full_graph=True)
    assert [float(f(tensor(2.0), np.array(n))) for n in ([1, 2], [3, 4])] == [6.0, 14.0]


def test_a_numpy_argument_is_copied():
    array = np.ones(3)
    result = fw.jit.to_static(lambda x: x.reshape([3, 1]))(array)
    array[:] = 7
    close(result.numpy(), 1)


def test_captured_tensors_are_read_afresh_and_written_back():
    total = tensor([0.0])
    add, causes = counted(lambda x: total.set_value(total + x))
    add(tensor([1.0]))
    total.set_value(np.array([10.0]))
    add(tensor([2.0]))
    assert (total.tolist(), len(causes)) == ([12.0], 1)


def test_random_draws_match_eager_and_seed_is_repeated():
    def draw():
        return fw.rand([3]) + fw.randn([3])

    def reseeded():
        fw.seed(5)
        return draw()

    for function in (draw, reseeded):
        runs = []
        for f in (function, fw.jit.to_static(function)):
            fw.seed(1)
            runs.append([f().numpy(), f().numpy(), fw.rand([3]).numpy()])
        np.testing.assert_allclose(*runs, atol=1e-6)


def test_writes_and_gradients_reach_each_call_s_own_argument():
    def descend(w):
        (w * w).sum().backward()
        w.set_value(w - 0.25 * w.grad)
        return w

    f = fw.jit.to_static(descend)
    a, b = tensor([2.0], grad=True), tensor([4.0], grad=True)
    assert f(a) is a and f(b) is b and f(a) is a
    assert (a.tolist(), a.grad.tolist(), b.tolist(), b.grad.tolist()) == (
        [-0.5],
        [6.0],
        [2.0],
        [8.0],
    )
    assert a.is_leaf and not a.stop_gradient


def test_a_flag_set_inside_holds_from_that_point_on():
    def function(x):
        before = x * 3
        x.stop_gradient = False
        return before * x

    x = tensor([2.0])
    y = fw.jit.to_static(function)(x)
    assert not x.stop_gradient and fw.grad(y, x)[0].tolist() == [6.0]
    fw.jit.to_static(lambda x: setattr(x, "stop_gradient", True))(x)
    assert x.stop_gradient


def test_a_leaf_made_inside_comes_out_with_its_gradient():
    @fw.jit.to_static
    def f(x):
        leaf = x.detach()
        leaf.stop_gradient = False
        (leaf * leaf).sum().backward()
        return leaf, leaf**3

    for value in (2.0, 3.0):
        leaf, cube = f(tensor([value]))
        assert (leaf.grad.tolist(), fw.grad(cube, leaf)[0].tolist()) == (
            [2 * value],
            [3 * value**2],
        )


def test_one_tensor_passed_twice_or_also_captured():
    a, b = tensor(2.0, grad=True), tensor(5.0, grad=True)
    twice = fw.jit.to_static(lambda x, y: fw.grad(x * y, x)[0])
    assert [float(twice(a, a)), float(twice(a, b)), float(twice(b, b))] == [4.0, 5.0, 10.0]
    for order in ([a, b, a], [b, a, b]):
        captured = fw.jit.to_static(lambda x: fw.grad(x * a, x)[0] + a)
        assert [float(captured(x)) for x in order] == [6.0 if x is a else 4.0 for x in order]


def test_unused_parameters_get_no_gradient():
    used, unused = tensor(2.0, grad=True), tensor(3.0, grad=True)
    first, _ = fw.jit.to_static(lambda: (used * 2, unused * 2))()
    first.backward()
    assert float(used.grad) == 2.0 and unused.grad is None


def test_results_depend_on_each_other():
    def function(x):
        h = x * 2
        y = h * h + x
        return y * h, h, y

    x = tensor(1.0, grad=True)
    z, h, y = fw.jit.to_static(function)(x)
    assert [float(g) for g in fw.grad(z + h, [y, h, x])] == [2.0, 14.0, 30.0]


def test_a_value_and_its_slope_are_both_differentiable():
    @fw.jit.to_static
    def f(x):
        y = x**3
        return y, fw.grad(y, x, create_graph=True)[0], y * fw.grad(y, x)[0]

    x = tensor(2.0, grad=True)
    assert [float(fw.grad(result, x)[0]) for result in f(x)] == [12.0, 12.0, 144.0]


def test_results_that_a_trace_cannot_rebuild():
    with pytest.warns(UserWarning, match="in a SimpleNamespace"):
        assert (
            float(fw.jit.to_static(lambda x: types.SimpleNamespace(y=x * 2))(tensor(1.0)).y) == 2.0
        )
    assert fw.jit.to_static(lambda x: x.shape, input_spec=[InputSpec([None], "float64")])(
        tensor([1, 2])
    ) == [2]


def test_results_follow_the_gradient_mode():
    f, w = fw.jit.to_static(lambda x: (x * 2, x.detach() * 2)), tensor(1.0, grad=True)
    assert [y.stop_gradient for y in f(w)] == [False, True]
    with fw.no_grad():
        assert [y.stop_gradient for y in f(w)] == [True, True]


def test_a_loss_whose_backward_ran_inside_cannot_run_it_again():
    w = tensor(3.0, grad=True)

    @fw.jit.to_static
    def step(keep):
        loss = w * w
        loss.backward(retain_graph=keep)
        return loss

    step(True).backward()
    assert float(w.grad) == 12.0
    with pytest.raises(RuntimeError, match="already run"):
        step(False).backward()


def test_hooks_added_after_compiling_run():
    w = tensor(3.0, grad=True)
    f = fw.jit.to_static(lambda: fw.grad(w * w, w)[0])
    assert float(f()) == 6.0
    handle = w.register_hook(lambda g: g * 10)
    assert float(f()) == 60.0
    handle.remove()
    assert float(f()) == 6.0


def test_an_inner_hook_serves_an_outer_backward():
    def function(x):
        h = x * 2
        h.register_hook(lambda g: g * 10)
        return h * h

    x = tensor(1.0, grad=True)
    with pytest.warns(UserWarning, match="hook"):
        fw.jit.to_static(function)(x).backward()
    assert float(x.grad) == 80.0


def test_python_control_flow_falls_back_from_untouched_state():
    total = tensor(0.0)

    def function(x):
        total.set_value(total + 1)
        return x + fw.rand([], "float64") if x > 0 else -x

    fw.seed(3)
    expected = [float(function(tensor(v))) for v in (1.0, -2.0)]
    fw.seed(3)
    f = fw.jit.to_static(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [float(f(tensor(v))) for v in (1.0, -2.0)] == expected
        f(tensor([1.0]))
    assert float(total) == 5.0 and len(caught) == 1 and caught[0].filename == __file__
    assert f"{__file__}:{function.__code__.co_firstlineno + 2}" in str(caught[0].message)
    assert f.explain(tensor(1.0)).of(TraceObstacle.NOT_CONCRETE)
    with pytest.raises(TypeError, match="no elements"):
        fw.jit.to_static(function, full_graph=True)(tensor(1.0))
    assert float(total) == 5.0


def test_a_failed_call_changes_nothing():
    total, table = tensor(0.0), tensor([1.0, 2.0])

    @fw.jit.to_static
    def f(index):
        total.set_value(total + 1)
        return table[index]

    with pytest.raises(IndexError):
        f(np.array([5]))
    assert float(total) == 0.0 and f(np.array([1])).tolist() == [2.0]


def test_a_tensor_that_leaves_without_being_returned_has_its_value():
    kept = []
    f = fw.jit.to_static(lambda x: kept.extend([x, x * 2]))
    with pytest.warns(UserWarning, match="leaves a tensor .* in `kept`"):
        f(tensor(1.0)), f(tensor(5.0))
    assert [float(value + 1) for value in kept] == [2.0, 3.0, 6.0, 11.0]


def test_input_spec_checks_converts_and_shares_one_trace():
    f, causes = counted(lambda x: x.mean(0), input_spec=[InputSpec([None, 2], "float32")])
    assert f(np.ones((3, 2))).dtype == fw.float32
    assert f(x=[[1, 2]]).tolist() == [1.0, 2.0] and f(fw.ones([5, 2])).tolist() == [1.0, 1.0]
    assert len(causes) <= 2
    with pytest.raises(ValueError, match=r"Argument x .* \[None, 2\] .* \[3\]"):
        f(fw.ones([3]))
    with pytest.raises(TypeError, match="declared float32"):
        f(tensor([[1.0, 2.0]]))


def test_open_sizes_that_python_needs_are_traced_one_by_one():
    f = fw.jit.to_static(
        lambda x: x * len(x), input_spec=[InputSpec([None], "float64")], full_graph=True
    )
    assert [f(tensor([1.0] * n)).tolist() for n in (1, 2)] == [[1.0], [2.0, 2.0]]


def test_an_open_size_that_numpy_needs():
    f = fw.jit.to_static(
        lambda x: x * np.sqrt(x.shape[0]),
        input_spec=[InputSpec([None], "float64")],
        full_graph=True,
    )
    assert [float(f(tensor([1.0] * n))[0]) for n in (4, 9)] == [2.0, 3.0]


def test_static_argnums_refuses_names():
    with pytest.raises(TypeError, match="takes positions"):
        fw.jit.to_static(lambda x, k: x * k, static_argnums=["k"])


def test_results_of_open_size_are_differentiable():
    f = fw.jit.to_static(lambda x: (x * x).mean(), input_spec=[InputSpec([None], "float64")])
    for n in (1, 4):
        x = tensor([3.0] * n, grad=True)
        close(fw.grad(f(x), x)[0].numpy(), 6 / n)


class Scaled(fw.nn.Layer):
    def __init__(self, scale):
        super().__init__()
        self.weight = self.create_parameter(
            [1], default_initializer=fw.nn.initializer.Constant(scale)
        )

    @fw.jit.to_static
    def forward(self, x):
        return x * self.weight


@fw.jit.to_static
def doubled(x):
    return x * 2


def test_methods_belong_to_their_objects():
    assert [layer(fw.ones([1])).tolist() for layer in (Scaled(2.0), Scaled(3.0))] == [[2.0], [3.0]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_compiled_layer_uses_its_own_parameters(duplicate):
    net, x = fw.jit.to_static(network()), fw.ones([1, 2])
    before, twin = net(x).numpy(), duplicate(net)
    twin[2].bias.set_value(twin[2].bias + 1)
    np.testing.assert_allclose([net(x).numpy(), twin(x).numpy()], [before, before + 1], atol=1e-6)
    assert float(duplicate(doubled)(tensor(2.0))) == 4.0


def test_compiled_functions_inline_into_traces_and_programs():
    assert float(fw.jit.to_static(lambda x: doubled(doubled(x)))(tensor(1.0))) == 4.0
    with fw.static.program_guard(program := fw.static.Program()):
        y = doubled(fw.static.data("x", [None]))
    assert fw.static.Executor().run(program, {"x": [1.0, 2.0]}, [y])[0].tolist() == [2.0, 4.0]


def test_enable_to_static_runs_python():
    f = fw.jit.to_static(lambda x: float(x), full_graph=True)
    fw.jit.enable_to_static(False)
    try:
        assert f(tensor(2.0)) == 2.0
    finally:
        fw.jit.enable_to_static(True)


def test_explain_changes_nothing():
    total = tensor(0.0)
    assert fw.jit.to_static(lambda: total.set_value(total + 1)).explain().decisions
    assert float(total) == 0.0
