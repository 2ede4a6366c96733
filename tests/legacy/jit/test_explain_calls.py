"""`explain` names the true reason why a call does not just run compiled, and the user's line."""

import inspect
import types

import numpy as np
import pytest

import framework as fw
from framework.compiler.decisions import Explanation
from framework.jit import to_static
from framework.jit.obstacles import CallMode, TraceObstacle
from framework.programs.fetch_plan import Interpreted
from framework.static import InputSpec

pytestmark = pytest.mark.filterwarnings("ignore:to_static")

STATE = types.SimpleNamespace(last=None)
TOTAL = fw.zeros([2])


def marked_line(function):
    """Return the line of `function` that ends in "# here"."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [k for k, line in enumerate(lines) if line.endswith("# here\n")]
    return f"{__file__}:{first + offset}"


def reads_a_value(x, _):
    y = x.sum()
    return y if y > 0 else -y  # here


def catches_the_error(x, _):
    try:
        scale = float(x.sum())  # here
    except TypeError:
        scale = 1.0
    return x * scale


def keeps_a_tensor(x, _):
    y = x * 2
    STATE.last = y if STATE.last is None else STATE.last + y  # here
    return y


def changes_an_argument(x, log):  # here
    log.append(x * 2)
    return x


def returns_an_object(x, _):  # here
    return types.SimpleNamespace(y=x * 2)


def leaves_a_hook(x, _):
    y = x * 2  # here
    y.register_hook(lambda gradient: gradient * 3)
    return y + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (reads_a_value, TraceObstacle.NOT_CONCRETE),
        (catches_the_error, TraceObstacle.CAUGHT_ERROR),
        (keeps_a_tensor, TraceObstacle.KEEPS_TENSOR),
        (changes_an_argument, TraceObstacle.CHANGES_ARGUMENT),
        (returns_an_object, TraceObstacle.RETURNS_OBJECT),
        (leaves_a_hook, TraceObstacle.OUTLIVING_HOOK),
    ],
)
def test_a_function_that_cannot_be_traced(function, reason):
    x = fw.to_tensor([1.0, 2.0], stop_gradient=False)
    mode, obstacle = to_static(function).explain(x, []).decisions
    assert mode.reason is CallMode.DEFERRED
    assert (obstacle.reason, obstacle.line) == (reason, marked_line(function))
    with pytest.warns(UserWarning) as warned:
        to_static(function)(x, [])
    STATE.last = None
    assert str(obstacle) in str(warned[0].message)


def test_a_compiled_call_has_no_obstacle():
    explanation = to_static(lambda x: x * 2).explain(fw.ones([2]))
    assert isinstance(explanation, Explanation) and explanation.decisions
    assert not explanation.of(CallMode, TraceObstacle)


def test_compiling_that_is_switched_off():
    double = to_static(lambda x: x * 2)
    fw.jit.enable_to_static(False)
    try:
        explanation = double.explain(fw.ones([2]))
    finally:
        fw.jit.enable_to_static(True)
    assert [d.reason for d in explanation.decisions] == [CallMode.EAGER, TraceObstacle.SWITCHED_OFF]


def test_a_call_inside_another_trace():
    inner = to_static(lambda x: x * 2)
    seen = []
    to_static(lambda x: seen.append(inner.explain(x)))(fw.ones([2]))
    assert [d.reason for d in seen[0].decisions] == [CallMode.INLINED]


def needs_the_length(x):
    return x / len(x)  # here


def test_a_size_that_cannot_stay_open():
    function = to_static(needs_the_length, input_spec=[InputSpec([None])])
    mode, obstacle, *compiled = function.explain(fw.ones([3])).decisions
    assert mode.reason is CallMode.TRACED_PER_SIZE
    assert obstacle.line == marked_line(needs_the_length)
    assert compiled and not Explanation(compiled).of(CallMode, TraceObstacle)


def draws(x):
    y = x * 2
    return y + fw.rand([2])  # here


def writes(x):
    y = x * 2
    TOTAL.set_value(TOTAL + 1)  # here
    return y


def detaches(x):
    y = x * 2
    return x * y.detach()  # here


def explained_under(transform, function):
    compiled = to_static(function)
    seen = []
    transform(lambda x: seen.append(compiled.explain(x)) or x)
    return seen[0].decisions


def under_vmap(function):
    return fw.func.vmap(function)(fw.ones([3, 2]))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (draws, TraceObstacle.DRAWS_IN_TRANSFORM),
        (writes, TraceObstacle.WRITES_IN_TRANSFORM),
        (detaches, TraceObstacle.DETACHES_IN_TRANSFORM),
    ],
)
def test_what_a_transform_cannot_follow(function, reason):
    mode, obstacle = explained_under(under_vmap, function)
    assert mode.reason is CallMode.EAGER
    assert (obstacle.reason, obstacle.line) == (reason, marked_line(function))


def test_a_pure_function_is_one_op_for_vmap_but_not_for_jet():
    def under_jet(function):
        x = fw.ones([2])
        return fw.func.jet(function, (x,), ((x, x),))

    (mode,) = explained_under(under_vmap, fw.tanh)
    assert mode.reason is CallMode.TRANSFORMED and mode.inside
    reasons = [d.reason for d in explained_under(under_jet, fw.tanh)]
    assert reasons == [CallMode.EAGER, TraceObstacle.UNDER_JET]


def test_only_a_startup_program_is_interpreted():
    main, startup = fw.static.Program(), fw.static.Program()
    with fw.static.program_guard(main, startup):
        y = fw.static.nn.fc(fw.static.data("x", [None, 2]), 3)
    assert [d.reason for d in startup.explain().decisions] == [Interpreted.STARTUP]
    fw.static.Executor().run(startup)
    explanation = main.explain({"x": np.ones((4, 2), "float32")}, [y])
    assert explanation.decisions and not explanation.of(Interpreted)


def test_the_warning_about_numpy_s_generator_points_at_the_caller():
    with pytest.warns(UserWarning, match="drew from") as warned:
        to_static(lambda x: x + np.random.rand())(fw.ones([2]))
    assert warned[0].filename == __file__
