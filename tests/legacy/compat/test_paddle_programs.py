"""Static mode as Paddle's own scripts and tests use it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework import static

X = np.array([0.5, -1.5])


@pytest.fixture
def x(paddle):
    with static.program_guard(static.Program(), static.Program()):
        yield static.data("x", [2], "float64")


def run(fetch, program=None, **feed):
    return static.Executor().run(program, {"x": X, **feed}, fetch)


def derivative(y, x):
    (gradient,) = static.gradients(y, x)
    return None if gradient is None else run(gradient)[0]


def weight(trainable=True):
    attr = fw.ParamAttr(initializer=fw.nn.initializer.Constant(3.0), trainable=trainable)
    parameter = fw.create_parameter([2], "float64", attr=attr)
    static.Executor().run(static.default_startup_program())
    return parameter


class TestLateFlags:
    def test_a_flag_cleared_after_the_ops_counts(self, x):
        y = fw.tanh(x)
        assert derivative(y, x) is None
        x.stop_gradient = y.stop_gradient = False
        assert not x.stop_gradient and not y.stop_gradient
        assert_allclose(derivative(y, x), 1 / np.cosh(X) ** 2)

    def test_without_the_stand_in_it_does_not(self):
        with static.program_guard(static.Program()):
            x = static.data("x", [2], "float64")
            y = fw.tanh(x)
            x.stop_gradient = y.stop_gradient = False
            assert derivative(y, x) is None

    @pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
    def test_in_any_order_and_through_other_values(self, x, order):
        middle = fw.sin(2 * x)
        y = 3 * middle * x
        for k in order:
            (x, middle, y)[k].stop_gradient = False
        assert_allclose(derivative(y, middle), 3 * X)
        assert_allclose(derivative(y, x), 6 * np.cos(2 * X) * X + 3 * np.sin(2 * X))

    def test_beside_a_parameter_and_through_an_earlier_gradient(self, x):
        w = weight()
        y = fw.sin(x) * w * w
        (slope,) = static.gradients(y, w)
        x.stop_gradient = False
        assert_allclose(derivative(y + x * x, x), 9 * np.cos(X) + 2 * X)
        assert_allclose(derivative(slope, x), 6 * np.cos(X))
        assert_allclose(run(fw.grad(y, x))[0], 9 * np.cos(X))

    def test_a_parameter_thawed_late_is_trained(self, x):
        w = weight(trainable=False)
        loss = (w * x).sum()
        w.stop_gradient = False
        fw.optimizer.SGD(1.0).minimize(loss)
        run(loss)
        assert_allclose(w.numpy(), 3 - X)

    def test_through_a_branch(self, x):
        y = static.nn.cond(x.sum() < 0, lambda: x * x, lambda: x + 1)
        x.stop_gradient = False
        assert_allclose(derivative(y, x), 2 * X)

    def test_cuts_still_hold(self, x):
        with fw.no_grad():
            constant = 10 * x
        y = constant + 100 * x.detach() + x
        x.stop_gradient = False
        assert_allclose(derivative(y, x), [1, 1])
        assert derivative(constant, x) is None

    @pytest.mark.parametrize("cleared_first", [True, False])
    def test_a_flag_set_after_the_ops_counts(self, x, cleared_first):
        x.stop_gradient = not cleared_first
        middle = 2 * x
        y = middle + x
        middle.stop_gradient = True
        x.stop_gradient = False
        before = static.gradients(y, x)
        middle.stop_gradient = False
        assert_allclose(run([before, static.gradients(y, x)]), [[1, 1], [3, 3]])

    def test_a_copy_has_the_flags_and_takes_new_ones(self, x):
        other = static.data("other", [2], "float64")
        y = fw.sin(x) * fw.exp(other) * weight()
        x.stop_gradient = False
        with static.program_guard(static.default_main_program().clone()):
            other.stop_gradient = False
            found = run(static.gradients(y, [x, other]), other=np.zeros(2))
        assert_allclose(found, [3 * np.cos(X), 3 * np.sin(X)])

    def test_a_stored_function_keeps_its_eager_meaning(self, paddle, tmp_path):
        def function(x):
            x = x.detach()
            constant = fw.sin(x)
            x.stop_gradient = False
            return fw.grad(constant * x, x)[0]

        fw.jit.save(function, tmp_path / "model", [X])
        assert_allclose(fw.jit.load(tmp_path / "model")(X), np.sin(X))


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("cleared_first", [False, True])
def test_a_cloned_program_is_differentiated_to_fourth_order(paddle, x, decomposed, cleared_first):
    from paddle.autograd.backward_utils import ValueDict

    x.stop_gradient = not cleared_first
    with fw.prim_guard(decomposed):
        y = fw.sin(x) + fw.nn.functional.softplus(x) - fw.nn.functional.softplus(-x)
    original = static.default_main_program()
    size = len(original.ops)
    copy, (keys, values) = paddle.base.libpaddle.pir.clone_program(original)
    copies = ValueDict(zip(keys, values, strict=True))
    variable, result = copies[x], copies[y]
    assert variable.stop_gradient == x.stop_gradient
    found = []
    with static.program_guard(copy):
        for _ in range(4):
            variable.stop_gradient = result.stop_gradient = False
            (result,) = paddle.base.gradients(result, variable)
            found.append(result)
    assert_allclose(run(found, copy), [np.cos(X) + 1, -np.sin(X), -np.cos(X), np.sin(X)])
    assert variable.get_defining_op().attrs()["name"] == variable.name == "x"
    assert len(original.ops) == size and x.stop_gradient != cleared_first


def test_a_cloned_program_shares_the_parameters(paddle, x):
    w = weight()
    y = fw.sin(x) * w
    copy, pairs = paddle.base.libpaddle.pir.clone_program(static.default_main_program())
    copies = paddle.autograd.backward_utils.ValueDict(zip(*pairs, strict=True))
    with static.program_guard(copy):
        assert_allclose(derivative(copies[y], copies[w]), np.sin(X))


def test_values_and_their_ops(paddle, x):
    w = weight()
    y = fw.tanh(x)
    op = y.get_defining_op()
    assert op.name() == "pd_op.tanh" and op.operands_source()[0].name == "x"
    assert x.get_defining_op().attrs() == {"name": "x", "shape": [2], "dtype": fw.float64}
    assert w.get_defining_op().attrs() == {"parameter_name": w.name}
    assert w.persistable and not y.persistable
    assert all(isinstance(value, paddle.pir.Value) for value in (x, y, w))
    with paddle.base.dygraph.guard():
        eager = fw.ones([1])
        assert isinstance(eager, paddle.base.framework.Variable)
        assert not isinstance(eager, paddle.pir.Value) and not isinstance(1.0, paddle.pir.Value)
        with pytest.raises(TypeError, match="no value of a Program"):
            eager.get_defining_op()


def test_a_value_dict_knows_a_value_in_any_tensor(paddle, x):
    table = paddle.autograd.backward_utils.ValueDict(default_factory=list)
    table[x].append(1)
    x.stop_gradient = False
    table[static.default_main_program().var("x")].append(2)
    assert table[x] == [1, 2] and x + 0 not in table and table.get(x + 0) is None
    assert len(table) == 1


def test_inputs_that_share_a_name_share_their_feed(x):
    second = static.data("x", [2], "float64")
    y = 5 * x * x * second
    x.stop_gradient = False
    assert_allclose(derivative(y, x), 10 * X * X)
    assert x.get_defining_op().attrs()["name"] == "x"


def test_the_names_of_dtypes(paddle):
    core = paddle.base.core
    dtype = fw.ones([1], "float64").dtype
    assert dtype == core.DataType.FLOAT64 == core.VarDesc.VarType.FP64 != core.DataType.FLOAT32
    assert isinstance(dtype, core.DataType) and not isinstance("float64", core.DataType)
    assert fw.ones([1], core.VarDesc.VarType.INT32).dtype == fw.int32


def test_as_list(paddle):
    as_list = paddle.base.backward._as_list
    assert [as_list(x) for x in (None, 0, (1, 2), range(2))] == [[], [0], [1, 2], [0, 1]]


def test_each_scope_has_its_own_parameters_and_optimizer_state(paddle, x):
    w = weight()
    loss = (w * x).sum()
    fw.optimizer.Momentum(1.0, momentum=0.5).minimize(loss)
    exe = static.Executor()
    run(loss)
    other = paddle.base.core.Scope()
    assert other.find_var(w.name) is None
    with paddle.base.scope_guard(other):
        assert paddle.static.global_scope() is other
        with pytest.raises(RuntimeError, match="no value yet"):
            run(loss)
        exe.run(static.default_startup_program())
        other.find_var(w.name).get_tensor().set(np.zeros(2), fw.CPUPlace())
    exe.run(feed={"x": 2 * X}, scope=other)
    run(loss)
    assert_allclose(w.numpy(), 3 - 2.5 * X)
    assert_allclose(np.array(other.find_var(w.name).get_tensor()), -2 * X)
    other.var("extra").get_tensor().set(X)
    assert_allclose(other.find_var("extra").get_tensor(), X)
    assert paddle.static.global_scope().find_var("extra") is None


def test_a_global_variable_lasts_between_runs(paddle, x):
    total = paddle.static.create_global_var([2], 1.0, "float64", persistable=True, name="total")
    fw.assign(total + x, total)
    strategy = paddle.static.BuildStrategy()
    strategy.build_cinn_pass = True
    compiled = paddle.static.CompiledProgram(static.default_main_program(), strategy)
    static.Executor(paddle.static.cpu_places()[0]).run(static.default_startup_program())
    assert_allclose([run("total", compiled)[0] for _ in range(2)], [1 + X, 1 + 2 * X])


def test_static_pylayer(paddle, x):
    x.stop_gradient = False
    y = paddle.static.nn.static_pylayer(fw.exp, [x], lambda dy: 7 * dy)
    assert_allclose(run(y)[0], np.exp(X))
    assert_allclose(derivative(y, x), [7, 7])
    assert derivative(paddle.static.nn.static_pylayer(fw.exp, [x]), x) is None


def test_names_start_again_under_a_guard(paddle):
    def names():
        return fw.nn.Linear(1, 1).weight.name, paddle.utils.unique_name.generate("fc")

    before = names()
    guarded = []
    for _ in range(2):
        with paddle.utils.unique_name.guard():
            guarded += [names(), names()]
    assert guarded[:2] == guarded[2:] and guarded[0] != guarded[1] and names() != before


def test_a_loaded_model_with_one_fetch_returns_a_tensor(paddle, x, tmp_path):
    static.save_inference_model(tmp_path / "model", [x], [2 * x])
    with paddle.base.dygraph.guard():
        assert fw.jit.load(tmp_path / "model")(X).tolist() == (2 * X).tolist()
