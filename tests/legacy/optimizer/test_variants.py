"""The less common optimizers, against Paddle's recorded steps and in every mode."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest

import framework as fw
from framework.optimizer import ASGD, SGD, AdamW, Lamb, Momentum, RAdam, Rprop, lr
from tests.stepping import MODES, leaf, stepper

REFERENCE = json.loads((Path(__file__).parent / "variants.json").read_text())
START = np.array(REFERENCE["start"])
GRADIENTS = np.array(REFERENCE["gradients"])
ONE_OF_EACH = list({case["optimizer"]: case for case in REFERENCE["cases"]}.values())


def name_of(case):
    return case["optimizer"]


def build(case, params):
    return getattr(fw.optimizer, case["optimizer"])(0.125, parameters=params, **case["options"])


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=name_of)
def test_matches_paddle(case):
    p = leaf(START)
    step = stepper("eager", [p], build(case, [p]))
    for gradients, key in ((GRADIENTS[:3], "after_3"), (GRADIENTS[3:], "after_9")):
        for gradient in gradients:
            step(gradient)
        np.testing.assert_allclose(p.numpy(), case[key], rtol=1e-13)


@pytest.mark.parametrize("mode", ["static", "compiled", "deferred"])
@pytest.mark.parametrize("case", ONE_OF_EACH, ids=name_of)
def test_continues_from_a_file_in_another_mode(case, mode):
    first = leaf(START)
    optimizer = build(case, [first])
    for gradient in GRADIENTS[:3]:
        stepper("eager", [first], optimizer)(gradient)
    file = io.BytesIO()
    fw.save(optimizer.state_dict(), file)

    p = leaf(first.numpy())
    optimizer = build(case, [p])
    optimizer.set_state_dict(fw.load(io.BytesIO(file.getvalue())))
    step = stepper(mode, [p], optimizer)
    with fw.jit.auto_compile() if mode == "deferred" else contextlib.nullcontext():
        for gradient in GRADIENTS[3:]:
            step(gradient)
    np.testing.assert_allclose(p.numpy(), case["after_9"], rtol=1e-13)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=name_of)
def test_a_startup_program_resets_the_state(case):
    fw.enable_static()
    main = fw.static.Program()
    startup = fw.static.Program()
    with fw.static.program_guard(main, startup):
        start = fw.nn.initializer.Assign(START)
        p = fw.create_parameter([2, 2], "float64", default_initializer=start)
        build(case, None).minimize((p * fw.static.data("g", [2, 2], "float64")).sum())
    executor = fw.static.Executor()
    for _ in range(2):
        executor.run(startup)
        for gradient in GRADIENTS[:3]:
            executor.run(main, {"g": gradient})
        np.testing.assert_allclose(p.numpy(), case["after_3"], rtol=1e-13)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=name_of)
def test_0d_empty_and_float16_parameters_step_as_a_vector_does(case):
    params = [leaf([1.0]), leaf(1.0, "float32"), leaf([1.0], "float16"), leaf(np.zeros((0, 2)))]
    step = stepper("eager", params, build(case, params))
    for g in (0.5, 0.25):
        step(*(np.full(p.shape, g) for p in params))
    expected = params[0].item()
    assert expected < 1
    assert params[1].item() == pytest.approx(expected, rel=1e-6)
    assert params[2].item() == pytest.approx(expected, rel=2**-10)


def test_radam_rectifies_from_the_same_step_in_float32():
    params = [leaf([0.0]), leaf([0.0], "float32")]
    step = stepper("eager", params, RAdam(1.0, beta2=0.99999, parameters=params))
    for _ in range(8):
        step(np.array([1e-3]), np.array([1e-3]))
    assert params[1].item() == pytest.approx(params[0].item(), rel=1e-5)


def test_lamb_leaves_excluded_and_zero_parameters_to_adam():
    params = [leaf([3.0, 4.0]), leaf([3.0, 4.0]), leaf([0.0, 0.0]), leaf([3.0, 4.0])]
    groups = [{"params": params[:3]}, {"params": params[3:], "exclude_from_weight_decay_fn": None}]
    optimizer = Lamb(
        1.0,
        1.0,
        epsilon=0.0,
        parameters=groups,
        exclude_from_weight_decay_fn=lambda p: p is params[1] or p is params[3],
    )
    stepper("eager", params, optimizer)(*[np.array([2.0, -2.0])] * 4)
    # Adam's first direction is the sign, [1, -1]. With the decay it is [4, 3], as long as p.
    expected = [[-1, 1], [2, 5], [-1, 1], [-1, 1]]
    np.testing.assert_allclose([p.numpy() for p in params], expected, rtol=1e-14)


def test_rprop_follows_the_sign_of_tiny_gradients():
    p = leaf([0.0], "float32")
    step = stepper("eager", [p], Rprop(1.0, parameters=[p], etas=(0.5, 2.0)))
    for g in (1e-30, 1e-30, -1e-30, -1e-30):
        step(np.array([g]))
    assert p.item() == -1 - 2 + 0 + 1


def test_asgd_refuses_another_window_for_its_state():
    p = leaf([0.0])
    optimizer = ASGD(1.0, 2, [p])
    step = stepper("eager", [p], optimizer)
    step(np.ones(1))
    optimizer.param_groups[0]["batch_num"] = 1
    with pytest.raises(ValueError, match="batch_num"):
        step(np.ones(1))
    assert p.item() == -1


@pytest.mark.parametrize("mode", MODES)
def test_momentum_rescales_after_clipping_and_before_decay(mode):
    p = leaf([1.0])
    clip = fw.nn.ClipGradByValue(4.0)
    stepper(mode, [p], Momentum(1.0, 0.9, [p], False, 0.25, clip, False, 0.5))(np.array([6.0]))
    assert p.item() == 1 - (4 * 0.5 + 0.25)


def test_adamw_takes_every_argument_by_position():
    p = leaf([0.0])
    optimizer = AdamW(1.0, 0.9, 0.999, 0.0, [p], 0.0, False, lambda p: 0.25)
    stepper("eager", [p], optimizer)(np.ones(1))
    assert p.item() == pytest.approx(-0.25)


@pytest.mark.parametrize("static", [False, True])
def test_gradients_can_be_edited_between_backward_and_apply_gradients(static):
    p = leaf([1.0, 2.0])
    optimizer = SGD(1.0, [p])
    program = fw.static.Program()
    with fw.static.program_guard(program) if static else contextlib.nullcontext():
        loss = (p * p).sum()
        if not static:
            loss.backward()
        optimizer.apply_gradients([(x, g / 4) for x, g in optimizer.backward(loss)])
    if static:
        fw.static.Executor().run(program)
    assert p.tolist() == [0.5, 1.0]


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda ps: Rprop(100.0, parameters=ps), ValueError, "learning_rate_range"),
        (lambda ps: Rprop(parameters=ps, etas=(1.2, 0.5)), ValueError, "etas"),
        (lambda ps: Rprop(parameters=ps, etas=0.5), TypeError, "etas"),
        (lambda ps: Rprop(lr.StepDecay(0.1, 1), parameters=ps), TypeError, "scheduler"),
        (lambda ps: Rprop(parameters=ps).set_lr(0.1), TypeError, "first step"),
        (lambda ps: ASGD(batch_num=0, parameters=ps), ValueError, "batch_num"),
        (lambda ps: Lamb(0.1, -1.0, parameters=ps), ValueError, "lamb_weight_decay"),
        (lambda ps: RAdam(beta2=1.0, parameters=ps), ValueError, "beta2"),
        (lambda ps: AdamW(parameters=ps, use_lowprecision_moment=True), NotImplementedError, "low"),
        (lambda ps: SGD(1.0, ps).apply_gradients([(ps[0], fw.ones([3]))]), ValueError, "shape"),
        (lambda ps: SGD(1.0, ps).apply_gradients([(ps[0], ps[0])] * 2), ValueError, "twice"),
    ],
)
def test_bad_arguments_are_refused_by_name(act, error, message):
    with pytest.raises(error, match=message):
        act([leaf([0.0])])
