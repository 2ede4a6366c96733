import copy
import io
import pickle

import numpy as np
import pytest

import framework as fw
from framework.optimizer import LBFGS, SGD, SOAP, Adagrad, Adam, AdamW, Momentum, Muon, RMSProp, lr

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
OPTIMIZERS = {
    "SGD": lambda rate, ps: SGD(rate, ps, momentum=0.9, dampening=0.1),
    "Momentum": lambda rate, ps: Momentum(
        rate, parameters=ps, weight_decay=fw.regularizer.L1Decay(0.01)
    ),
    "Adam": lambda rate, ps: Adam(
        rate, parameters=ps, amsgrad=True, grad_clip=fw.nn.ClipGradByGlobalNorm(0.5)
    ),
    "AdamW": lambda rate, ps: AdamW(
        rate, parameters=[{"params": ps[:2]}, {"params": ps[2:], "weight_decay": 0.0}]
    ),
    "RMSProp": lambda rate, ps: RMSProp(rate, momentum=0.5, centered=True, parameters=ps),
    "Adagrad": lambda rate, ps: Adagrad(
        rate, parameters=ps, lr_decay=0.1, initial_accumulator_value=0.1, row_wise=True
    ),
    "SOAP": lambda rate, ps: SOAP(rate, parameters=ps, precondition_frequency=2, weight_decay=0.1),
    "Muon": lambda rate, ps: Muon(
        rate, parameters=[{"params": ps[:2]}, {"params": ps[2:], "orthogonalize": False}]
    ),
    "LBFGS": lambda rate, ps: LBFGS(
        rate, 2, history_size=3, line_search_fn="strong_wolfe", parameters=ps
    ),
}


class Run:
    def __init__(self, name, compiled=False):
        self.net = net = fw.nn.Sequential(fw.nn.Linear(3, 4), fw.nn.Tanh(), fw.nn.Linear(4, 1))
        net[0].bias.trainable = False
        self.schedule = lr.LinearWarmup(lr.ExponentialDecay(0.1, 0.8), 2, 0.01, 0.1)
        self.optimizer = optimizer = OPTIMIZERS[name](self.schedule, net.parameters())

        def closure():
            optimizer.clear_grad()
            (loss := ((net(fw.to_tensor(X)) - 1) ** 2).mean()).backward()
            return loss.detach()

        self.step = lambda: optimizer.step(closure)
        if compiled and name == "LBFGS":
            closure = fw.jit.to_static(closure, full_graph=True)
        elif compiled:
            self.step = fw.jit.to_static(self.step, full_graph=True)

    def train(self, steps):
        for _ in range(steps):
            self.step()
            self.schedule.step()
        return [p.tolist() for p in self.net.parameters()]

    def snapshot(self):
        return {
            "net": {k: v.numpy() for k, v in self.net.state_dict().items()},
            "optimizer": self.optimizer.state_dict(),
        }

    def load(self, snapshot):
        self.net.set_state_dict(snapshot["net"])
        self.optimizer.set_state_dict(snapshot["optimizer"])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rebuilt_run_continues_bit_for_bit(name, compiled):
    first, file = Run(name, compiled), io.BytesIO()
    halfway = first.train(3)
    snapshot = first.snapshot()
    expected = first.train(3)
    fw.save(snapshot, file)  # Only now, so that a view of the live state would show.
    second = Run(name, compiled)
    second.load(fw.load(io.BytesIO(file.getvalue())))
    assert second.train(3) == expected != halfway


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_snapshot_from_before_the_first_step_resets_a_compiled_run(name):
    run = Run(name, compiled=True)
    snapshot = run.snapshot()
    expected = run.train(3)
    run.load(snapshot)
    assert run.train(3) == expected


def test_state_is_keyed_by_position_and_options_are_restored():
    run, other = Run("Adam"), Run("Adam")
    run.train(1)
    run.optimizer.param_groups[0].update(beta1=0.5, grad_clip=fw.nn.ClipGradByValue(2.0))
    snapshot = run.optimizer.state_dict()
    assert list(snapshot["state"]) == [0, 2, 3]
    other.optimizer.set_state_dict(snapshot)
    group = other.optimizer.param_groups[0]
    assert (group["beta1"], group["grad_clip"]) == (0.5, fw.nn.ClipGradByValue(2.0))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["state"][3].update(moment1=np.zeros(7)), "moment1.*shape"),
        (lambda s: s["state"].update({9: s["state"][0]}), "no such parameters"),
        (lambda s: s["param_groups"][0]["params"].pop(), "parameters"),
        (lambda s: s["param_groups"][0].update(beta2=2.0), "beta2"),
        (lambda s: s["param_groups"][0]["learning_rate"].update(kind="StepDecay"), "StepDecay"),
        (lambda s: s.update(Run("SGD").optimizer.state_dict()), "kind of optimizer"),
        (lambda s: s.clear(), "state_dict"),
    ],
)
def test_a_snapshot_that_does_not_fit_changes_nothing(spoil, message):
    runs = []
    for _ in range(2):
        fw.seed(1)
        runs.append(Run("Adam"))
        runs[-1].train(1)
        snapshot = runs[-1].optimizer.state_dict()
        runs[-1].train(2)
    spoil(snapshot)
    with pytest.raises(ValueError, match=message):
        runs[1].optimizer.set_state_dict(snapshot)
    assert runs[0].train(2) == runs[1].train(2)


def test_a_static_program_resumes_without_leaving_static_mode():
    fw.enable_static()
    main, startup, executor, file = (
        fw.static.Program(),
        fw.static.Program(),
        fw.static.Executor(),
        io.BytesIO(),
    )
    with fw.static.program_guard(main, startup):
        net, optimizer = fw.nn.Linear(3, 1), Adam(0.1)
        optimizer.minimize(loss := (net(fw.static.data("x", [None, 3])) ** 2).mean())

        def train():
            return [float(executor.run(main, {"x": X}, [loss])[0]) for _ in range(3)]

        executor.run(startup)
        train()
        fw.save([net.state_dict(), optimizer.state_dict()], file)
        expected = train()
        for owner, state in zip(
            (net, optimizer), fw.load(io.BytesIO(file.getvalue())), strict=True
        ):
            owner.set_state_dict(state)
        assert train() == expected


@pytest.mark.parametrize(
    "act", [lambda optimizer: optimizer.set_lr(0.5), lambda optimizer: optimizer.state_dict()]
)
def test_what_acts_in_python_is_not_compiled_away(act):
    optimizer = SGD(0.1, fw.nn.Linear(1, 1).parameters())
    with pytest.raises(TypeError, match="outside the compiled function"):
        fw.jit.to_static(lambda: act(optimizer), full_graph=True)()
    assert optimizer.get_lr() == 0.1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_steps_follow_the_parameters_that_have_gradients_also_in_a_copy(duplicate):
    params = [fw.to_tensor([0.0], stop_gradient=False) for _ in range(2)]
    optimizer = fw.optimizer.SGD(1.0, parameters=params)

    def descend(optimizer, *used):
        sum(used).backward()
        optimizer.step()
        optimizer.clear_grad()

    for used in (params, params[:1], params[1:], params[1:], params):
        descend(optimizer, *used)
    others, other = duplicate((params, optimizer))
    descend(other, *others)
    assert [p.item() for p in (*params, *others)] == [-3, -4, -4, -5]
