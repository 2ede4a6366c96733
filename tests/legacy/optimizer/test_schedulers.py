import json
import math
from pathlib import Path

import pytest

import framework as fw
from framework.optimizer import lr

CASES = json.loads((Path(__file__).parent / "schedules.json").read_text())["cases"]


def rates(schedule, count):
    return [(schedule(), schedule.step())[0] for _ in range(count)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_matches_paddle_across_a_restart(case):
    first, second = (getattr(lr, case["name"])(*case["args"], **case["kwargs"]) for _ in range(2))
    found = rates(first, 4)
    second.set_state_dict(first.state_dict())
    assert found + rates(second, 6) == pytest.approx(case["rates"], rel=1e-11)


def test_a_schedule_after_warm_up_starts_from_its_beginning():
    schedule = lr.LinearWarmup(lr.LambdaDecay(8.0, lambda epoch: 0.5**epoch), 2, 0.0, 8.0)
    assert rates(schedule, 5) == [0, 4, 8, 4, 2]


def test_set_lr_does_not_silently_drop_a_schedule():
    optimizer = fw.optimizer.SGD(lr.StepDecay(0.5, 2), [fw.to_tensor(1.0, stop_gradient=False)])
    with pytest.raises(RuntimeError, match="scheduler"):
        optimizer.set_lr(0.1)
    assert optimizer.get_lr() == 0.5


def test_a_step_inside_a_compiled_function_still_counts_every_call():
    schedule = lr.ExponentialDecay(1.0, 0.5)

    @fw.jit.to_static
    def step(x):
        schedule.step()
        return x + 1

    with pytest.warns(UserWarning, match="scheduler"):
        for _ in range(3):
            step(fw.ones([1]))
    assert schedule() == 0.125


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: lr.StepDecay(0.1, 0), "step_size"),
        (lambda: lr.ExponentialDecay(-0.1, 0.5), "learning_rate"),
        (lambda: lr.MultiStepDecay(0.1, [3, 2]), "milestones"),
        (lambda: lr.PiecewiseDecay([1, 2], [0.1, 0.2]), "values"),
        (lambda: lr.OneCycleLR(0.1, 10, phase_pct=0.6, three_phase=True), "phase_pct"),
        (lambda: lr.MultiStepDecay(0.1, [2, 2]), "milestones"),
        (lambda: lr.CyclicLR(0.1, 1.0, 2, mode="square"), "mode"),
        (lambda: lr.CyclicLR(0.1, 1.0, 2, 0), "step_size_down"),
        (lambda: lr.LinearLR(0.1, 5, end_factor=2), "end_factor"),
    ],
)
def test_invalid_options_are_refused_by_name(make, name):
    with pytest.raises(ValueError, match=name):
        make()


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_plateau_cuts_the_rate_even_across_restarts(mode, sign):
    state, found = None, []
    for metric in [float("nan"), 5, 4, 3.9, 4, 1, 4, 4, 4, 4, 4, 4, 4, 4]:
        schedule = lr.ReduceOnPlateau(
            8.0, mode, 0.5, patience=1, threshold=0.1, cooldown=1, min_lr=1.5
        )
        if state:
            schedule.set_state_dict(state)
        schedule.step(fw.to_tensor([sign * float(metric)]))
        state = schedule.state_dict()
        found.append(schedule())
    assert found == [8, 8, 8, 8, 4, 4, 4, 2, 2, 2, 1.5, 1.5, 1.5, 1.5]


def test_a_refused_step_leaves_the_schedule_where_it_was():
    schedule = lr.OneCycleLR(0.1, 10)
    before = schedule.state_dict()
    with pytest.raises(ValueError, match="total_steps"):
        schedule.step(11)
    assert schedule.state_dict() == before


def test_a_snapshot_does_not_silently_drop_a_schedule():
    params = [fw.to_tensor(1.0, stop_gradient=False)]
    optimizer = fw.optimizer.SGD(lr.StepDecay(0.5, 2), params)
    with pytest.raises(ValueError, match="set_lr_scheduler"):
        optimizer.set_state_dict(fw.optimizer.SGD(0.1, params).state_dict())
    assert optimizer.get_lr() == 0.5


class OwnPosition(lr.LRScheduler):
    """Keeps its position in `step`, as PaddleScience's warm restarts do."""

    def __init__(self):
        self.position = -1
        super().__init__(8.0)

    def step(self, epoch=None):
        self.position = self.position + 1 if epoch is None else epoch
        self.last_lr = self.get_lr()

    def get_lr(self):
        return self.base_lr * 0.5**self.position


def test_the_constructor_and_a_warm_up_go_through_a_subclass_s_step():
    assert rates(OwnPosition(), 3) == [8, 4, 2]
    assert rates(lr.LinearWarmup(OwnPosition(), 2, 0.0, 8.0), 5) == [0, 4, 8, 4, 2]


def test_a_subclass_s_step_may_read_what_its_constructor_sets_last():
    class Logged(lr.ExponentialDecay):
        def __init__(self):
            super().__init__(8.0, 0.5)
            self.log = []

        def step(self):
            super().step()
            self.log.append(self())

    schedule = Logged()
    assert rates(schedule, 2) == [8, 4]
    assert schedule.log == [4, 2]
    assert rates(lr.LinearWarmup(Logged(), 1, 0.0, 8.0), 3) == [0, 8, 4]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: lr.NaturalExpDecay(8.0, math.log(2)), [8, 4, 2, 1, 0.5]),
        (lambda: lr.MultiplicativeDecay(24.0, lambda epoch: 1 / epoch), [24, 24, 12, 4, 1]),
        (lambda: lr.LinearLR(8.0, 3, 0.25), [2, 4, 6, 8, 8]),
        (lambda: lr.LinearLR(8.0, 2, 1.0, 0.0), [8, 4, 0, 0, 0]),
        (lambda: lr.CyclicLR(1.0, 5.0, 2), [1, 3, 5, 3, 1, 3, 5]),
        (lambda: lr.CyclicLR(1.0, 5.0, 1, 2, "triangular2"), [1, 5, 3, 1, 3, 2, 1, 2]),
        (lambda: lr.CyclicLR(1.0, 9.0, 1, 1, "exp_range", 0.5), [1, 5, 1, 2, 1]),
        (lambda: lr.CyclicLR(1.0, 2.0, 1, scale_fn=float), [1, 2, 1, 3, 1, 4]),
        (lambda: lr.CyclicLR(1.0, 2.0, 1, scale_fn=float, scale_mode="iterations"), [1, 2, 1, 4]),
        (lambda: lr.PiecewiseDecay([1.5, 1.5, 3], [4, 3, 2, 1]), [4, 4, 2, 1, 1]),
        (lambda: lr.MultiStepDecay(8.0, [0.5, 2.5], 0.5), [8, 4, 4, 2]),
    ],
)
def test_rates_by_hand_across_a_restart_and_a_jump_back(make, expected):
    first, second = make(), make()
    found = rates(first, 2)
    second.set_state_dict(first.state_dict())
    assert found + rates(second, len(expected) - 2) == pytest.approx(expected, rel=1e-14)
    second.step(1)
    assert rates(second, 2) == pytest.approx(expected[1:3], rel=1e-14)


def test_warm_restarts_take_a_fractional_epoch():
    schedule = lr.CosineAnnealingWarmRestarts(8.0, T_0=1, T_mult=3)
    schedule.step(2.5)  # Halfway through the second fall, which spans epochs 1 to 4.
    assert (schedule(), schedule.last_epoch) == (pytest.approx(4.0), 2)
