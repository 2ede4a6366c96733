import io
import threading

import networkx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework import static
from framework.programs.mode import training_flag
from framework.programs.parameters import make_parameter


@pytest.fixture(params=[True, False], ids=["compiled", "interpreted"])
def exe(request):
    return static.Executor(fw.CPUPlace(), compile=request.param)


def variable(name, shape, dtype="float64"):
    x = static.data(name, shape, dtype)
    x.stop_gradient = False
    return x


class Regression:
    """Gradient descent on sum((w * x)**2), with an output that doubles in training."""

    def __init__(self):
        self.main, self.startup = static.Program(), static.Program()
        with static.program_guard(self.main, self.startup):
            self.x = static.data("x", [None, 2])
            self.w = make_parameter([2], "float32", lambda: fw.ones([2]), "w")
            self.y = self.x * self.w
            self.doubled = fw.where(training_flag(), self.y * 2, self.y)
            self.loss = (self.y * self.y).sum()
            ((_, self.slope),) = static.append_backward(self.loss)
            self.w.overwrite((self.w - 0.25 * self.slope).value)
            self.later = self.w * 10


ROW = {"x": np.ones((1, 2), "float32")}


def test_modes_switch_and_guards_restore_after_an_error():
    default = static.default_main_program()
    fw.enable_static()
    try:
        assert not fw.in_dynamic_mode()
        with pytest.raises(ZeroDivisionError), static.program_guard(inner := static.Program()):
            assert static.default_main_program() is inner
            raise ZeroDivisionError
        assert static.default_main_program() is default
    finally:
        fw.disable_static()
    assert fw.in_dynamic_mode()
    with pytest.raises(RuntimeError, match="enable_static"):
        static.data("x", [1])


def test_nested_gradients_for_any_batch(exe):
    with static.program_guard(main := static.Program()):
        x, unused = variable("x", [None, 1]), variable("unused", [1])
        orders = [fw.sin(2 * x)]
        for _ in range(4):
            orders += static.gradients(orders[-1], x)
        assert static.gradients(orders[0], unused) == [None]
    for rows in (0, 1, 5):
        at = np.linspace(0, 1, rows)[:, None]
        for n, got in enumerate(exe.run(main, {"x": at}, orders)):
            assert_allclose(got, 2**n * np.sin(2 * at + n * np.pi / 2), atol=1e-12)


@pytest.mark.parametrize(("m", "n"), [(1, 3), (3, 1), (3, 3)])
def test_an_open_size_that_is_fed_one_broadcasts(exe, m, n):
    with static.program_guard(main := static.Program()):
        a, b = variable("a", [None]), variable("b", [None])
        slopes = static.gradients((a * b).mean(), [a, b])
    da, db = exe.run(main, {"a": np.full(m, 2.0), "b": np.full(n, 5.0)}, slopes)
    assert_allclose(da, np.full(m, 5 / m))
    assert_allclose(db, np.full(n, 2 / n))


def test_an_input_is_needed_for_its_size_alone(exe):
    with static.program_guard(main := static.Program()):
        ones = fw.ones_like(static.data("x", [None]))
    assert_array_equal(exe.run(main, {"x": [4, 5, 6]}, ones)[0], [1, 1, 1])


def test_feed_errors_name_the_input(exe):
    with static.program_guard(main := static.Program()):
        x = static.data("x", [None, 2], "int32")
        y = x + static.data("tied", [x.shape[0], 1], "int32")
    tied = np.ones((1, 1), int)
    with pytest.raises(
        KeyError, match=r"'x' \(declared int32 \[None, 2\] at .*test_static_engine.*\['X'\]"
    ):
        exe.run(main, {"X": 0}, [y])
    with pytest.raises(ValueError, match=r"'x' \(declared int32 \[None, 2\].* shape \[1, 3\]"):
        exe.run(main, {"x": [[1, 2, 3]], "tied": tied}, [y])
    with pytest.raises(TypeError, match="'x' is declared int32 but was given float64"):
        exe.run(main, {"x": [[1.5, 2]], "tied": tied}, [y])
    with pytest.raises(ValueError, match="must agree"):
        exe.run(main, {"x": [[1, 2], [3, 4]], "tied": tied}, [y])
    with pytest.raises(TypeError, match="gives None"):
        exe.run(main, {}, [None])


def test_ordinary_feeds(exe):
    import pandas

    with static.program_guard(main := static.Program()):
        y = static.data("x", [None]) + 1
    values = np.arange(3.0)
    feeds = [
        [0, 1, 2],
        values,
        values.astype(">f4"),
        values[::-1].copy()[::-1],
        pandas.Series(values),
    ]
    for feed in [*feeds, fw.to_tensor(values)]:
        (got,) = exe.run(main, {"x": feed}, y)
        assert got.dtype == np.float32
        assert_array_equal(got, [1, 2, 3])


def test_values_of_another_program_are_refused(exe):
    with static.program_guard(static.Program()):
        x = static.data("x", [1])
    with (
        static.program_guard(other := static.Program()),
        pytest.raises(ValueError, match="another Program"),
    ):
        x + 1
    with pytest.raises(ValueError, match="another Program"):
        exe.run(other, {}, [x])
    with pytest.raises(ValueError, match="another Program"):
        x + 1


def test_startup_comes_first_and_every_run_updates(exe):
    model = Regression()
    with pytest.raises(RuntimeError, match=r"'w' has no value.*startup"):
        exe.run(model.main, ROW)
    with pytest.raises(RuntimeError, match=r"'w' has no value"):
        fw.save(model.w, io.BytesIO())
    exe.run(model.startup)
    assert exe.run(model.main, ROW) == []
    loss, w = exe.run(model.main, ROW, [model.loss, "w"])
    assert (loss, w.tolist()) == (0.5, [0.25, 0.25])
    w[:] = 7
    with pytest.raises(ValueError, match="shape"):
        exe.run(model.main, {"x": [1, 2, 3]})
    with static.program_guard(model.main):
        assert model.w.numpy().tolist() == [0.25, 0.25]
    assert [p.name for p in model.main.all_parameters()] == ["w"]


def test_state_does_not_alias_a_feed(exe):
    kept, feed = fw.zeros([2]), np.ones(2, "float32")
    with static.program_guard(main := static.Program()):
        kept.overwrite(static.data("x", [2]).value)
    exe.run(main, {"x": feed})
    feed[:] = 5
    assert kept.tolist() == [1, 1]


def test_startup_draws_what_eager_code_draws(exe):
    def parameters():
        fw.seed(3)
        return [make_parameter([3], "float32", lambda: fw.randn([3])) for _ in range(2)]

    eager = parameters()
    with static.program_guard(static.Program(), startup := static.Program()):
        deferred = parameters()
    exe.run(startup)
    assert_array_equal([p.numpy() for p in deferred], [p.numpy() for p in eager])


def test_freezing_in_static_mode_lasts_and_is_no_update():
    w = make_parameter([1], "float32", lambda: fw.ones([1]))
    with static.program_guard(main := static.Program()):
        w.trainable = False
        assert static.append_backward((w * w).sum()) == []
    assert not w.trainable
    assert "update" not in str(main)


@pytest.mark.parametrize(
    "prepare", [lambda program: program, static.Program.clone, static.decompose]
)
def test_a_clone_for_test_neither_trains_nor_acts_as_in_training(exe, prepare):
    model = Regression()
    exe.run(model.startup)
    main = prepare(model.main)
    test = main.clone(for_test=True)
    assert "gradient" not in [op.type for op in test.ops]
    assert np.concatenate(exe.run(test, ROW, [model.doubled, model.later]), None).tolist() == [
        1,
        1,
        10,
        10,
    ]
    assert model.w.tolist() == [1, 1]
    assert np.concatenate(exe.run(main, ROW, [model.doubled, model.later]), None).tolist() == [
        2,
        2,
        5,
        5,
    ]
    assert exe.run(test, ROW, model.y)[0].tolist() == [[0.5, 0.5]]


def test_a_clone_grows_apart_from_its_original(exe):
    with static.program_guard(main := static.Program()):
        x = variable("x", [1])
        y = x * x
    count = len(main.ops)
    with static.program_guard(copy := main.clone()):
        (slope,) = static.gradients(y * x, x)
    assert len(main.ops) == count
    assert exe.run(copy, {"x": [2.0]}, slope)[0] == 12


def test_decompose_and_prim_guard_leave_primitives_only(exe):
    def build():
        with static.program_guard(main := static.Program()):
            x = variable("x", [None, 3])
            y = prim.softmax(x, axis=-1).mean(axis=0)
            return main, y, static.gradients((y * y).sum(), x)[0]

    main, *fetches = build()
    plain, feed = static.decompose(main), {"x": np.arange(6.0).reshape(2, 3) ** 0.5}
    assert "softmax" in [op.type for op in main.ops]
    assert all(prim.is_primitive(op.type) for op in plain.ops)
    for got, expected in zip(
        exe.run(plain, feed, fetches), exe.run(main, feed, fetches), strict=True
    ):
        assert_allclose(got, expected, atol=1e-15)
    with prim.prim_guard():
        assert all(prim.is_primitive(op.type) for op in build()[0].ops)


def test_listing_graph_and_explanation():
    model = Regression()
    assert "= input('x')" in str(model.main)
    assert "= multiply(%0, %1)" in str(model.main)
    assert "update %1 <- " in str(model.main)
    graph = model.main.to_networkx()
    assert networkx.is_directed_acyclic_graph(graph)
    assert graph.number_of_edges() == sum(len(op.inputs) for op in model.main.ops)
    static.Executor().run(model.startup)
    assert model.main.explain(ROW, [model.loss]).decisions
    assert model.w.tolist() == [1, 1]


def test_threads_build_their_own_programs():
    results = {}

    def work(k):
        with static.program_guard(main := static.Program()):
            y = static.data("x", []) * k
            results[k] = static.Executor().run(main, {"x": 2}, y)[0]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == {k: 2 * k for k in range(8)}


def test_a_copy_keeps_sizes_that_the_data_decide(exe):
    with static.program_guard(main := static.Program()):
        x = static.data("x", [None])
        mean, ones = x[x > 0].mean(), fw.ones(x[x < 0].shape)
    for copy in (main.clone(), static.decompose(main)):
        assert exe.run(copy, {"x": [1, -5, 2]}, mean)[0] == 1.5
        assert exe.run(copy, {"x": [1, -5, -2]}, ones)[0].tolist() == [1, 1]


def test_layers_train_in_one_program_and_evaluate_in_its_clone(exe):
    rows = np.arange(8, dtype="float32").reshape(4, 2)
    with static.program_guard(main := static.Program(), startup := static.Program()):
        net = fw.nn.Sequential(fw.nn.Linear(2, 3), fw.nn.BatchNorm1D(3), fw.nn.Dropout(0.5))
        y = net(static.data("x", [None, 2]))
        optimizer = fw.optimizer.Adam(0.1)
        loss = (y * y).mean()
        before = main.clone(for_test=True)
        optimizer.minimize(loss)
        test = main.clone(for_test=True)
        assert [op.type for op in test.ops] == [op.type for op in before.ops]
        # Neither of these may stop the Program from running.
        optimizer.get_lr()
    optimizer.set_lr(0.05)
    net.eval()
    exe.run(startup)
    exe.run(main, {"x": rows})
    state = {key: value.numpy() for key, value in net.state_dict().items()}
    assert state["1._mean"].any()
    assert_allclose(
        exe.run(test, {"x": rows}, y)[0], net(fw.to_tensor(rows)).numpy(), rtol=1e-5, atol=1e-6
    )
    for key, value in net.state_dict().items():
        assert_array_equal(value.numpy(), state[key])


def test_set_value_acts_between_runs(exe):
    model = Regression()
    with static.program_guard(model.main):
        model.w.set_value(np.array([4.0, 8.0]))
        exe.run(feed=ROW)
        exe.run(feed=ROW)
    assert model.w.tolist() == [1, 2]


def test_a_run_refuses_an_optimizer_whose_rule_has_changed(exe):
    w = make_parameter([1], "float32", lambda: fw.ones([1]))
    with static.program_guard(main := static.Program()):
        optimizer = fw.optimizer.Momentum(0.1, parameters=[w])
        optimizer.minimize((w * w).sum())
    optimizer.param_groups[0]["use_nesterov"] = True
    with pytest.raises(RuntimeError, match="Build it again"):
        exe.run(main)
