"""Every rule against torch's recorded steps or Paddle's formulas: eager, static and compiled."""

import json
from operator import setitem
from pathlib import Path

import numpy as np
import pytest

import framework as fw
from framework.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp
from tests.stepping import MODES, leaf, stepper

REFERENCE = json.loads((Path(__file__).parent / "optimizers.json").read_text())
START, GRADIENTS = np.array(REFERENCE["initial_param"]), np.array(REFERENCE["gradients"])
TORCH_DEFAULTS = {
    "SGD": (SGD, {}),
    "Adam": (Adam, {}),
    "AdamW": (AdamW, {}),
    "RMSprop": (
        RMSProp,
        {"learning_rate": 0.01, "rho": 0.99, "epsilon": 1e-8, "epsilon_in_root": False},
    ),
    "Adagrad": (Adagrad, {"learning_rate": 0.01, "epsilon": 1e-10}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["optimizer"])
def test_matches_torch(case, mode):
    kind, defaults = TORCH_DEFAULTS[case["optimizer"]]
    names = {"lr": "learning_rate", "eps": "epsilon", "alpha": "rho"}
    options = defaults | {names.get(name, name): value for name, value in case["hyper"].items()}
    if "betas" in options:
        options["beta1"], options["beta2"] = options.pop("betas")
    p = leaf(START)
    step = stepper(mode, [p], kind(parameters=[p], **options))
    for gradient, expected in zip(GRADIENTS, case["params"], strict=True):
        step(gradient)
        np.testing.assert_allclose(
            p.numpy(), expected, rtol=REFERENCE["rtol"], atol=REFERENCE["atol"]
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_follows_paddle(mode, nesterov):
    p, expected, velocity = leaf(START), START, 0
    step = stepper(mode, [p], Momentum(0.1, 0.8, [p], nesterov, fw.regularizer.L1Decay(0.05)))
    for gradient in GRADIENTS:
        step(gradient)
        g = gradient + 0.05 * np.sign(expected)
        velocity = 0.8 * velocity + g
        expected = expected - 0.1 * (g + 0.8 * velocity if nesterov else velocity)
    np.testing.assert_allclose(p.numpy(), expected, rtol=1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_rmsprop_keeps_epsilon_in_the_root_and_the_rate_in_the_momentum(mode):
    p, expected, square, mean, move = leaf(START), START, 0, 0, 0
    schedule = fw.optimizer.lr.ExponentialDecay(0.1, 0.5)
    step = stepper(mode, [p], RMSProp(schedule, 0.9, 1e-3, 0.5, True, [p]))
    for t, g in enumerate(GRADIENTS):
        step(g)
        schedule.step()
        square, mean = 0.9 * square + 0.1 * g * g, 0.9 * mean + 0.1 * g
        move = 0.5 * move + 0.1 * 0.5**t * g / np.sqrt(square - mean**2 + 1e-3)
        expected = expected - move
    np.testing.assert_allclose(p.numpy(), expected, rtol=1e-12)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (fw.nn.ClipGradByValue(3.5), ([3, -3.5], [3.5])),
        (fw.nn.ClipGradByValue(20, min=-1), ([3, -1], [12])),
        (fw.nn.ClipGradByNorm(6), ([3, -4], [6])),
        (fw.nn.ClipGradByGlobalNorm(6.5), ([1.5, -2], [6])),
        (fw.nn.ClipGradByGlobalNorm(100), ([3, -4], [12])),
    ],
)
def test_clipping_spans_the_groups_and_precedes_decay(mode, clip, expected):
    params = [leaf([1.0, 1.0]), leaf([1.0], "float32")]
    gradients = [np.array([3.0, -4.0]), np.array([12.0])]
    stepper(
        mode, params, SGD(1.0, [{"params": [p]} for p in params], weight_decay=1.0, grad_clip=clip)
    )(*gradients)
    pairs = clip([(p, fw.to_tensor(g)) for p, g in zip(params, gradients, strict=True)])
    for p, (_, clipped), wanted in zip(params, pairs, expected, strict=True):
        np.testing.assert_allclose(-p.numpy(), wanted, rtol=1e-6)
        np.testing.assert_allclose(clipped.numpy(), wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("gradient", "moved"), [([3e30, 4e30], [0.6, 0.8]), ([0.0, 0.0], [0.0, 0.0])]
)
def test_a_norm_clip_survives_huge_and_zero_gradients(gradient, moved):
    p = leaf([0.0, 0.0], "float32")
    stepper("eager", [p], SGD(1.0, [p], grad_clip=fw.nn.ClipGradByGlobalNorm(1.0)))(
        np.array(gradient)
    )
    np.testing.assert_allclose(-p.numpy(), moved, rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_edits_to_groups_apply_from_the_next_step(mode):
    a, b = leaf([0.0]), leaf([0.0])
    optimizer = Momentum(
        1.0,
        0.0,
        [
            {"params": [a]},
            {"params": [b], "learning_rate": 10.0, "learning_rate_scale": 1, "note": "kept"},
        ],
    )
    step, one = stepper(mode, [a, b], optimizer), np.ones(1)
    step(one, one)
    optimizer.param_groups[1].update(learning_rate=100.0, momentum=0.5)
    step(one, one)
    optimizer.set_lr(0.25)
    step(one, one)
    assert (a.item(), b.item()) == (-2.25, -10 - 150 - 0.25 * 1.75)
    assert optimizer.state_dict()["param_groups"][1]["note"] == "kept"


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_edits_that_change_the_rule_or_the_parameters_apply_too(mode):
    a, b = leaf([0.0]), leaf([0.0])
    optimizer = SGD(1.0, [a])
    step, one = stepper(mode, [a, b], optimizer), np.ones(1)
    step(one, one)
    b.clear_grad()
    optimizer.param_groups[0].update(maximize=True, weight_decay=0.5)
    optimizer.add_param_group({"params": b, "learning_rate": 3.0})
    step(one, one)
    assert (a.item(), b.item()) == (0.5, -3.0)
    optimizer.param_groups[0]["momentum"] = -1
    with pytest.raises(ValueError, match="momentum"):
        step(one, one)
    assert (a.item(), b.item()) == (0.5, -3.0)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_frozen_parameter_and_its_state_stand_still(mode):
    a, b, alone = leaf(START), leaf(START), leaf(START)
    step, step_alone = (
        stepper(mode, [a, b], AdamW(0.1, parameters=[a, b])),
        stepper(mode, [alone], AdamW(0.1, parameters=[alone])),
    )
    for t, gradient in enumerate(GRADIENTS):
        b.stop_gradient = t in (0, 3)
        step(gradient, gradient)
        if not b.stop_gradient:
            step_alone(gradient)
    np.testing.assert_allclose(b.numpy(), alone.numpy(), rtol=1e-14)
    assert not np.allclose(a.numpy(), b.numpy())


def test_a_cleared_gradient_is_skipped():
    p = leaf(START)
    optimizer = Adam(0.1, parameters=[p])
    stepper("eager", [p], optimizer)(GRADIENTS[0])
    before = p.numpy()
    optimizer.step()
    np.testing.assert_array_equal(p.numpy(), before)


def test_a_steady_loop_is_traced_once():
    p, traces = leaf(START), []
    schedule = fw.optimizer.lr.CosineAnnealingDecay(0.1, 10)
    optimizer = Adam(schedule, parameters=[p], grad_clip=fw.nn.ClipGradByGlobalNorm(1.0))
    note = traces.append

    @fw.jit.to_static(full_graph=True)
    def step():
        note(None)
        (p * p).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for t in range(5):
        step()
        schedule.step()
        optimizer.param_groups[0]["beta1"] = 0.5 + t / 10
        optimizer.set_state_dict(optimizer.state_dict())
    assert len(traces) == 1


@pytest.mark.parametrize("mode", MODES)
def test_float16_and_0d_parameters(mode):
    half, scalar = leaf([1.0, 1.0], "float16"), leaf(1.0, "float32")
    # The square of this gradient is 0 in float16.
    stepper(mode, [half, scalar], Adam(0.25, parameters=[half, scalar]))(
        np.array([1e-4, 0]), np.array(2.0)
    )
    assert (half.dtype, half.tolist(), scalar.shape) == (fw.float16, [0.75, 1.0], [])
    assert scalar.item() == pytest.approx(0.75)


def test_param_attr_scales_the_rate_and_overrides_decay_and_clipping():
    attr = fw.ParamAttr(learning_rate=0.5, regularizer=fw.regularizer.L2Decay(2.0), need_clip=False)
    p = fw.create_parameter(
        [1], "float64", attr=attr, default_initializer=fw.nn.initializer.Constant(1.0)
    )
    stepper("eager", [p], SGD(1.0, [p], weight_decay=100.0, grad_clip=fw.nn.ClipGradByValue(0.1)))(
        np.array([4.0])
    )
    assert p.item() == 1 - 0.5 * (4 + 2)


def test_adamw_decays_only_the_chosen_parameters():
    a, b = leaf([1.0]), leaf([1.0])
    a.name, b.name = "weight", "bias"
    optimizer = AdamW(
        0.5, parameters=[a, b], weight_decay=0.5, apply_decay_param_fun=lambda name: name != "bias"
    )
    stepper("eager", [a, b], optimizer)(np.zeros(1), np.zeros(1))
    assert (a.item(), b.item()) == (0.75, 1.0)


def test_static_minimize_finds_the_parameters_of_each_program():
    programs, params = [fw.static.Program(), fw.static.Program()], [leaf([1.0]), leaf([2.0])]
    with fw.static.program_guard(programs[0]):
        optimizer = SGD(0.25)
    for program, p in zip(programs, params, strict=True):
        with fw.static.program_guard(program):
            _, [(found, _)] = optimizer.minimize((p * p).sum())
            assert found is p
    for program in programs:
        fw.static.Executor().run(program)
    assert [p.item() for p in params] == [0.5, 1.0]


def test_eager_minimize_applies_existing_gradients_and_step_runs_a_closure():
    p = leaf([1.0])
    optimizer = SGD(0.25, [p])

    def closure():
        optimizer.zero_grad()
        (loss := (p * p).sum()).backward()
        return loss

    optimizer.minimize((p * p).sum())
    assert p.item() == 1.0
    optimizer.minimize(closure())
    with fw.no_grad():
        assert optimizer.step(closure).item() == 0.25
    assert p.item() == 0.25


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        (SGD, {"learning_rate": -1.0}, ValueError),
        (SGD, {"learning_rate": "0.1"}, TypeError),
        (SGD, {"nesterov": True}, ValueError),
        (SGD, {"weight_decay": -0.1}, ValueError),
        (SGD, {"grad_clip": 1.0}, TypeError),
        (Momentum, {"momentum": float("nan")}, ValueError),
        (Adam, {"beta1": 1.0}, ValueError),
        (Adam, {"beta2": -0.1}, ValueError),
        (Adam, {"amsgrad": "no"}, TypeError),
        (AdamW, {"weight_decay": fw.regularizer.L1Decay(0.1)}, ValueError),
        (RMSProp, {"epsilon": -1e-8}, ValueError),
        (Adagrad, {"lr_decay": -1}, ValueError),
        (Adagrad, {"initial_accumulator_value": -1}, ValueError),
        (fw.optimizer.LBFGS, {"history_size": 0}, ValueError),
        (fw.optimizer.LBFGS, {"line_search_fn": "armijo"}, ValueError),
    ],
)
def test_invalid_options_are_refused_by_name(kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        kind(**{"learning_rate": 0.1, "parameters": [leaf([1.0])]} | options)


def test_invalid_parameters_are_refused():
    p = leaf([1.0])
    for parameters, error, message in [
        (None, ValueError, "required"),
        ([], ValueError, "empty"),
        (p, TypeError, "ordered"),
        ({p}, TypeError, "ordered"),
        ([1.0], TypeError, "must be a tensor"),
        ([p * 2], ValueError, "not a leaf"),
        ([{"params": [p]}, {"params": [p]}], ValueError, "twice"),
        ([{"params": [p], "lr": 0.1}], ValueError, "learning_rate"),
    ]:
        with pytest.raises(error, match=message):
            SGD(0.1, parameters)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda params: Adam(params), "parameters=net"),
        (lambda params: Adam(params, lr=0.1), "write learning_rate"),
        (lambda params: Adam(params=params), "write parameters"),
        (lambda params: Adam(parameters=params, betas=(0.9, 0.99)), "write beta1 and beta2"),
    ],
)
def test_torch_habits_are_told_what_to_write(make, advice):
    with pytest.raises(TypeError, match=advice):
        make([leaf([1.0])])


def test_a_static_program_refuses_an_edit_that_changes_its_rule():
    p = leaf([1.0])
    optimizer = SGD(1.0, [p])
    step = stepper("static", [p], optimizer)
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(RuntimeError, match="again"):
        step(np.ones(1))
    assert p.item() == 1.0


def test_running_the_startup_program_again_restarts_the_optimizer():
    main, startup, executor, runs = (
        fw.static.Program(),
        fw.static.Program(),
        fw.static.Executor(),
        [],
    )
    with fw.static.program_guard(main, startup):
        p = fw.create_parameter([2], "float64", default_initializer=fw.nn.initializer.Constant(1.0))
        Adagrad(0.1, lr_decay=0.5, initial_accumulator_value=5.0).minimize((p * p).sum())
    for _ in range(2):
        executor.run(startup)
        runs.append([executor.run(main, fetch_list=[p])[0][0] for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] == pytest.approx(1 - 0.1 * 2 / 3)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_state_follows_a_layer_into_another_dtype(mode):
    layer = fw.nn.Linear(1, 1)
    step = stepper(mode, [layer.bias], Momentum(1.0, 0.5, layer.parameters()))
    step(np.ones(1))
    layer.to(dtype="float64")
    step(np.ones(1))
    step(np.ones(1))
    assert (layer.bias.dtype, layer.bias.item()) == (fw.float64, -1 - 1.5 - 1.75)


@pytest.mark.parametrize("shared", [0.5, 1.0, fw.optimizer.lr.StepDecay(1.0, 1)])
def test_a_group_rate_that_paddle_would_read_as_a_factor_warns(shared):
    p = leaf([0.0])
    with pytest.warns(
        UserWarning, match=r"test_update_rules.py.*In Paddle.*'learning_rate_scale': 0.25"
    ):
        optimizer = SGD(shared, [{"params": [p], "learning_rate": 0.25}])
    stepper("eager", [p], optimizer)(np.ones(1))
    assert p.item() == -0.25


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", MODES)
def test_a_group_scale_follows_the_schedule(mode):
    params, schedule = [leaf([0.0]) for _ in range(3)], fw.optimizer.lr.ExponentialDecay(2.0, 0.5)
    groups = [{"learning_rate_scale": 0.25}, {"learning_rate": 5.0, "learning_rate_scale": 1}]
    optimizer = SGD(
        schedule, [{"params": p, **group} for p, group in zip(params, groups, strict=False)]
    )
    optimizer.add_param_group({"params": params[2], "learning_rate": 7.0})
    step = stepper(mode, params, optimizer)
    for _ in range(2):
        step(*np.ones((3, 1)))
        schedule.step()
    assert [p.item() for p in params] == [-0.75, -10, -14]
    assert optimizer.get_lr() == 0.5


@pytest.mark.parametrize(
    "edit", [lambda g, r: g.update(learning_rate=r), lambda g, r: setitem(g, "learning_rate", r)]
)
def test_an_edit_made_by_a_compiled_function_is_made_on_every_call(edit):
    p = leaf([0.0])
    optimizer = SGD(1.0, [p])

    @fw.jit.to_static
    def step(rate):
        edit(optimizer.param_groups[0], rate)
        p.sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    with pytest.warns(UserWarning, match="parameter group"):
        for rate in (1.0, 10.0, 1.0):
            step(rate)
    assert p.item() == -12


def test_an_option_held_in_a_tensor_is_read_for_each_step():
    p, momentum = leaf([0.0]), fw.to_tensor(0.0)
    step = stepper("eager", [p], Momentum(1.0, momentum, [p]))
    step(np.ones(1))
    momentum.set_value(0.5)
    step(np.ones(1))
    assert p.item() == -2.5


def test_a_negative_rate_of_one_parameter_is_refused():
    p = fw.create_parameter([1], "float64", attr=fw.ParamAttr(learning_rate=-1.0))
    with pytest.raises(ValueError, match="ParamAttr's learning_rate"):
        stepper("eager", [p], SGD(1.0, [p]))(np.ones(1))
