"""Optimizers that users write: as a rule, or with a `step` of their own."""

import numpy as np
import pytest

import framework as fw
from framework.optimizer import CustomOptimizer, Optimizer
from tests.stepping import MODES, leaf, stepper

START, *GRADIENTS = np.random.default_rng(0).normal(size=(5, 3, 2))


class Normalised(CustomOptimizer):
    slots = ("average",)

    def __init__(self, learning_rate, parameters, alpha=0.5, **common):
        super().__init__(learning_rate, parameters, alpha=alpha, **common)

    @staticmethod
    def update(param, grad, state, options):
        state["average"] = options.alpha * state["average"] + grad
        direction = state["average"] / fw.linalg.norm(state["average"])
        return param - options.learning_rate / options.step * direction


@pytest.mark.parametrize("mode", MODES)
def test_a_rule_gets_schedules_decay_and_edits(mode):
    p = leaf(START)
    schedule = fw.optimizer.lr.ExponentialDecay(0.1, 0.5)
    optimizer = Normalised(schedule, [p], weight_decay=0.1)
    step = stepper(mode, [p], optimizer)
    expected, average = START, 0
    for t, gradient in enumerate(GRADIENTS):
        optimizer.param_groups[0]["alpha"] = 0.2 * t
        step(gradient)
        schedule.step()
        average = 0.2 * t * average + gradient + 0.1 * expected
        expected = expected - 0.1 * 0.5**t / (t + 1) * average / np.linalg.norm(average)
    np.testing.assert_allclose(p.numpy(), expected, rtol=1e-12)


def test_a_rule_resumes_bit_for_bit():
    p = leaf(START)
    optimizer = Normalised(0.1, [p], alpha=0.7)
    stepper("eager", [p], optimizer)(GRADIENTS[0])
    q = leaf(p.numpy())
    resumed = Normalised(1.0, [q])
    resumed.set_state_dict(optimizer.state_dict())
    stepper("eager", [p], optimizer)(GRADIENTS[1])
    stepper("eager", [q], resumed)(GRADIENTS[1])
    assert p.tolist() == q.tolist()


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda param, grad, state, options: None, "its result must be"),
        (lambda param, grad, state, options: grad.sum(), "its result must be"),
        (lambda param, grad, state, options: state.update(m=grad[0]) or param, r"state\['m'\]"),
        (lambda param, grad, state, options: state.update(n=grad) or param, "the slots are"),
    ],
)
def test_a_faulty_rule_is_named_and_changes_nothing(update, message):
    kind = type("Faulty", (CustomOptimizer,), {"slots": ("m",), "update": staticmethod(update)})
    p = leaf(START)
    with pytest.raises((TypeError, ValueError), match=message):
        stepper("eager", [p], kind(0.1, [p]))(GRADIENTS[0])
    assert p.tolist() == START.tolist()


def test_a_rule_cannot_read_its_optimizer():
    kind = type("Bound", (CustomOptimizer,), {"update": lambda self, *_: None})
    with pytest.raises(TypeError, match="staticmethod"):
        kind(0.1, [leaf(START)])


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize(
    "arguments",
    [
        lambda rate, ps: ((), {"learning_rate": rate, "parameters": ps}),
        lambda rate, ps: ((rate, ps, None, None, "sign"), {}),
        lambda rate, ps: ((rate,), {"parameters": ps, "weight_decay": None}),
        lambda rate, ps: ((ps, {"learning_rate": rate, "grad_clip": None}), {}),
        lambda rate, ps: ((), {"parameters": ps, "defaults": {"learning_rate": rate}}),
    ],
)
def test_a_step_of_one_s_own_in_either_form(mode, arguments):
    class SignDescent(Optimizer):
        def __init__(self, rate, params):
            args, kwargs = arguments(rate, params)
            super().__init__(*args, **kwargs)

        @fw.no_grad()
        def step(self):
            for param in self._parameter_list:
                param.set_value(param - self.get_lr() * fw.sign(param.grad))

    p = leaf(START)
    schedule = fw.optimizer.lr.ExponentialDecay(0.1, 0.5)
    optimizer = SignDescent(schedule, [p])
    snapshot = optimizer.state_dict()
    step = stepper(mode, [p], optimizer)
    for gradient in GRADIENTS[:2]:
        step(gradient)
        schedule.step()
    expected = START - 0.1 * np.sign(GRADIENTS[0]) - 0.05 * np.sign(GRADIENTS[1])
    np.testing.assert_allclose(p.numpy(), expected, rtol=1e-12)
    assert optimizer._learning_rate is schedule
    assert optimizer._param_groups[0] is p
    optimizer.set_state_dict(snapshot)
    assert optimizer.get_lr() == 0.1


def test_a_subclass_may_keep_attributes_under_paddle_s_names():
    class Own(Optimizer):
        def __init__(self, groups):
            self._learning_rate = "mine"
            super().__init__(0.1, groups)

    optimizer = Own([{"params": [leaf(START)]}])
    assert optimizer._learning_rate == "mine"
    assert optimizer._param_groups is optimizer.param_groups
