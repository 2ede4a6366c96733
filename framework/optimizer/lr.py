"""Learning-rate schedules.

Give one to an optimizer as `learning_rate`, and call its `step()` to advance it.
"""

import bisect
import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from framework.optimizer.checks import (
    count,
    fraction,
    non_negative,
    positive,
    real,
    require_outside_trace,
)

__all__ = [
    "CosineAnnealingDecay",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LambdaDecay",
    "LinearLR",
    "LinearWarmup",
    "MultiStepDecay",
    "MultiplicativeDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycleLR",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "StepDecay",
]

# The option of a parameter group that multiplies its rate.
LR_SCALE = "learning_rate_scale"


class LRScheduler:
    """The base of every schedule. A subclass defines `get_lr()`. Calling one gives its rate.

    A schedule starts at epoch `last_epoch + 1`, so by default `self.last_epoch` is 0 once it is
    constructed. With `verbose` it prints each new rate.
    """

    def __init__(
        self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.base_lr = self.last_lr = non_negative("learning_rate", learning_rate)
        self.verbose = verbose
        self.last_epoch = count("last_epoch", last_epoch, least=-1)
        self._drive_to(self.last_epoch + 1, self.step)

    def __call__(self) -> float:
        return self.last_lr

    def get_lr(self) -> float:
        """Compute the rate at `self.last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr().")

    def step(self, epoch: int | None = None) -> None:
        """Advance by one, or go to `epoch`."""
        require_outside_trace("A scheduler's step()")
        self._move_to(self.last_epoch + 1 if epoch is None else count("epoch", epoch, least=0))

    def state_keys(self) -> None:
        """Set `self.keys` to the attributes that `state_dict` holds. Override it for more state."""
        self.keys = ["last_epoch", "last_lr"]

    def state_dict(self) -> dict[str, Any]:
        """Copy the position in the schedule. The schedule itself comes from the constructor."""
        self.state_keys()
        return {key: copy.deepcopy(getattr(self, key)) for key in self.keys}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Return to a position that `state_dict` gave."""
        self.state_keys()
        if missing := [key for key in self.keys if key not in state_dict]:
            raise ValueError(
                f"set_state_dict: the state of a {type(self).__name__} needs {missing}."
            )
        state = {key: copy.deepcopy(state_dict[key]) for key in self.keys}
        state["last_epoch"] = count("last_epoch", state.get("last_epoch", self.last_epoch), least=0)
        state["last_lr"] = non_negative("last_lr", state.get("last_lr", self.last_lr))
        vars(self).update(state)

    set_dict = set_state_dict

    def _drive_to(self, epoch: int, step: Callable[[], None]) -> None:
        """Go to `epoch` through a subclass's own `step`, which may keep a position of its own."""
        if type(self).step is not LRScheduler.step:
            # Unlike Paddle, we allow a `step` that needs other arguments, such as a metric, or
            # attributes that are set after this constructor.
            with contextlib.suppress(TypeError, AttributeError):
                return step()
        return self._move_to(epoch)

    def _move_to(self, epoch: int) -> None:
        previous_epoch = self.last_epoch
        self.last_epoch = epoch
        try:
            self.last_lr = float(self.get_lr())
        except BaseException:
            self.last_epoch = previous_epoch
            raise
        if self.verbose:
            print(f"Epoch {epoch}: {type(self).__name__} set learning rate to {self.last_lr}.")


class ExponentialDecay(LRScheduler):
    """Decays the rate as `learning_rate * gamma**epoch`."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = positive("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma**self.last_epoch


class NaturalExpDecay(LRScheduler):
    """Decays the rate as `learning_rate * exp(-gamma * epoch)`."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = positive("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.exp(-self.gamma * self.last_epoch)


class InverseTimeDecay(LRScheduler):
    """Decays the rate as `learning_rate / (1 + gamma * epoch)`."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = non_negative("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr / (1 + self.gamma * self.last_epoch)


class StepDecay(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.step_size = count("step_size", step_size)
        self.gamma = positive("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** (self.last_epoch // self.step_size)


class MultiStepDecay(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[float],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones = _in_order("milestones", milestones)
        if len(set(self.milestones)) < len(self.milestones):
            raise ValueError(f"milestones must all differ, but are {self.milestones}.")
        self.gamma = positive("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** bisect.bisect_right(self.milestones, self.last_epoch)


class PiecewiseDecay(LRScheduler):
    """Gives `values[k]` before epoch `boundaries[k]`, and the last value from the last one on."""

    def __init__(
        self,
        boundaries: Sequence[float],
        values: Sequence[float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.boundaries = _in_order("boundaries", boundaries)
        self.values = [non_negative("values", v) for v in values]
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                f"values must have one entry more than boundaries ({len(boundaries)}), "
                f"not {len(values)}."
            )
        super().__init__(self.values[0], last_epoch, verbose)

    def get_lr(self) -> float:
        return self.values[bisect.bisect_right(self.boundaries, self.last_epoch)]


class PolynomialDecay(LRScheduler):
    """Falls to `end_lr` as `(1 - epoch / decay_steps)**power`.

    With `cycle`, the span grows by `decay_steps` each time it is used up.
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps = count("decay_steps", decay_steps)
        self.end_lr = non_negative("end_lr", end_lr)
        self.power = positive("power", power)
        self.cycle = cycle
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        span = self.decay_steps
        if self.cycle:
            span *= max(1, math.ceil(self.last_epoch / self.decay_steps))
        remaining = 1 - min(self.last_epoch, span) / span
        return (self.base_lr - self.end_lr) * remaining**self.power + self.end_lr


class CosineAnnealingDecay(LRScheduler):
    """Falls along half a cosine to `eta_min` over `T_max` epochs, and then rises again."""

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max = count("T_max", T_max)
        self.eta_min = non_negative("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return _cosine(self.base_lr, self.eta_min, self.last_epoch / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Falls along half a cosine to `eta_min` over `T_0` epochs, and then restarts from the top.

    Each fall is `T_mult` times as long as the one before. `step` also takes a fractional epoch.
    """

    def __init__(
        self,
        learning_rate: float,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_0 = count("T_0", T_0)
        self.T_mult = count("T_mult", T_mult)
        self.eta_min = non_negative("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self._rate_at(self.last_epoch)

    def step(self, epoch: float | None = None) -> None:
        """Advance by one, or go to `epoch`, which may lie between two epochs."""
        super().step(None if epoch is None else math.floor(non_negative("epoch", epoch)))
        if epoch is not None and epoch != self.last_epoch:
            self.last_lr = self._rate_at(float(epoch))

    def _rate_at(self, epoch: float) -> float:
        span = self.T_0
        while epoch >= span and self.T_mult > 1:
            epoch -= span
            span *= self.T_mult
        return _cosine(self.base_lr, self.eta_min, epoch % span / span)


class NoamDecay(LRScheduler):
    """Warms up along a line, and then decays as the inverse square root of the epoch.

    The rate is `learning_rate * d_model**-0.5 * min(epoch**-0.5, epoch * warmup_steps**-1.5)`.
    """

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        learning_rate: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.d_model = positive("d_model", d_model)
        self.warmup_steps = count("warmup_steps", warmup_steps)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        warmup = min(self.last_epoch / self.warmup_steps, 1.0)
        divisor = math.sqrt(self.d_model * max(self.last_epoch, self.warmup_steps))
        return self.base_lr * warmup / divisor


class ReduceOnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` epochs.

    `step` takes the metric. To improve is to pass the best so far by `threshold`, which is a
    fraction of it ("rel") or an amount ("abs"). After a cut, `cooldown` epochs are ignored. The
    rate stays at least `min_lr`, and no cut of `epsilon` or less is made.
    """

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        epsilon: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}.")
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f"threshold_mode must be 'rel' or 'abs', not {threshold_mode!r}.")
        self.mode = mode
        self.threshold_mode = threshold_mode
        self.threshold = real("threshold", threshold)
        self.patience = count("patience", patience, least=0)
        self.cooldown = count("cooldown", cooldown, least=0)
        self.factor = fraction("factor", factor)
        self.min_lr = non_negative("min_lr", min_lr)
        self.epsilon = non_negative("epsilon", epsilon)
        self.best: float | None = None
        self.num_bad_epochs = 0
        self.cooldown_counter = 0
        super().__init__(learning_rate, verbose=verbose)

    def state_keys(self) -> None:
        self.keys = ["last_epoch", "last_lr", "best", "num_bad_epochs", "cooldown_counter"]

    def get_lr(self) -> float:
        return self.last_lr

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Advance by one epoch. `metrics` is a number or one-element tensor. NaN never improves."""
        require_outside_trace("A scheduler's step()")
        metric = float(metrics.item() if hasattr(metrics, "item") else metrics)
        epoch = self.last_epoch + 1 if epoch is None else count("epoch", epoch, least=0)
        if self.cooldown_counter:
            self.cooldown_counter -= 1
        elif self._improves(metric):
            self.best = metric
            self.num_bad_epochs = 0
        elif self.num_bad_epochs < self.patience:
            self.num_bad_epochs += 1
        else:
            self.num_bad_epochs = 0
            self.cooldown_counter = self.cooldown
            reduced = max(self.last_lr * self.factor, self.min_lr)
            if self.last_lr - reduced > self.epsilon:
                self.last_lr = reduced
        self._move_to(epoch)

    def _improves(self, metric: float) -> bool:
        if self.best is None:
            return math.isfinite(metric)
        margin = self.threshold * (abs(self.best) if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin


class LambdaDecay(LRScheduler):
    """Sets the rate to `learning_rate * lr_lambda(epoch)`."""

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if not callable(lr_lambda):
            raise TypeError(
                f"lr_lambda must be a function of the epoch, not {type(lr_lambda).__name__}."
            )
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.lr_lambda(self.last_epoch)


class MultiplicativeDecay(LambdaDecay):
    """Multiplies the rate by `lr_lambda(epoch)` at each epoch from 1 on."""

    # An epoch and the product of the factors up to it, so that a step costs one call.
    _known = (0, 1.0)

    def get_lr(self) -> float:
        epoch, product = self._known if self._known[0] <= self.last_epoch else (0, 1.0)
        factors = map(self.lr_lambda, range(epoch + 1, self.last_epoch + 1))
        product = math.prod(factors, start=product)
        self._known = (self.last_epoch, product)
        return self.base_lr * product


class LinearLR(LRScheduler):
    """Scales the rate along a line from `start_factor` to `end_factor` over `total_steps`."""

    def __init__(
        self,
        learning_rate: float,
        total_steps: int,
        start_factor: float = 1.0 / 3,
        end_factor: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.total_steps = count("total_steps", total_steps)
        self.start_factor = positive("start_factor", start_factor)
        self.end_factor = non_negative("end_factor", end_factor)
        if max(self.start_factor, self.end_factor) > 1:
            raise ValueError(
                f"start_factor and end_factor must be at most 1, "
                f"but are {start_factor} and {end_factor}."
            )
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        progress = min(self.last_epoch / self.total_steps, 1.0)
        return self.base_lr * _line(self.start_factor, self.end_factor, progress)


class LinearWarmup(LRScheduler):
    """Goes along a line from `start_lr` to `end_lr` over `warmup_steps`.

    It then follows `learning_rate`, which is a number or a scheduler.
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if isinstance(learning_rate, ReduceOnPlateau):
            raise TypeError(
                "LinearWarmup cannot lead into ReduceOnPlateau: "
                "its step() has no metric to pass on."
            )
        scheduled = isinstance(learning_rate, LRScheduler)
        self.learning_rate = (
            learning_rate if scheduled else non_negative("learning_rate", learning_rate)
        )
        self.warmup_steps = count("warmup_steps", warmup_steps)
        self.start_lr = non_negative("start_lr", start_lr)
        self.end_lr = non_negative("end_lr", end_lr)
        super().__init__(start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch < self.warmup_steps:
            return _line(self.start_lr, self.end_lr, self.last_epoch / self.warmup_steps)
        if not isinstance(self.learning_rate, LRScheduler):
            return self.learning_rate
        epoch = self.last_epoch - self.warmup_steps
        self.learning_rate._drive_to(epoch, partial(self.learning_rate.step, epoch=epoch))
        return self.learning_rate()


class OneCycleLR(LRScheduler):
    """Rises to `max_learning_rate` over `phase_pct` of the steps, and falls to `end_learning_rate`.

    It starts at `max_learning_rate / divide_factor`. With `three_phase` it first returns there, as
    fast as it rose. `anneal_strategy` is the shape of each phase: "cos" or "linear".
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        divide_factor: float = 25.0,
        end_learning_rate: float = 0.0001,
        phase_pct: float = 0.3,
        anneal_strategy: str = "cos",
        three_phase: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}.")
        if non_negative("phase_pct", phase_pct) > 1 or (three_phase and phase_pct >= 0.5):
            raise ValueError(
                f"phase_pct must be at most 1, and below 0.5 with three_phase, but is {phase_pct}."
            )
        self.total_steps = count("total_steps", total_steps)
        self._anneal = _cosine if anneal_strategy == "cos" else _line
        peak_lr = non_negative("max_learning_rate", max_learning_rate)
        start_lr = peak_lr / positive("divide_factor", divide_factor)
        end_lr = non_negative("end_learning_rate", end_learning_rate)
        peak_step = phase_pct * total_steps - 1
        # Each knot is a step and the rate there.
        self._knots = [(0, start_lr), (peak_step, peak_lr)]
        if three_phase:
            self._knots.append((2 * peak_step, start_lr))
        self._knots.append((total_steps - 1, end_lr))
        super().__init__(start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR was stepped {self.last_epoch} times, "
                f"but total_steps is {self.total_steps}."
            )
        for (begin, first), (end, last) in pairwise(self._knots):
            if begin < end and self.last_epoch <= end:
                return self._anneal(first, last, (self.last_epoch - begin) / (end - begin))
        return self._knots[-1][1]


class CyclicLR(LRScheduler):
    """Rises along a line to `max_learning_rate`, falls back to `base_learning_rate`, and repeats.

    The height stays ("triangular"), halves with each cycle ("triangular2") or is scaled by
    `exp_gamma**epoch` ("exp_range"). `scale_fn` replaces `mode`: it gives the scale from the cycle,
    counted from 1, or from the epoch if `scale_mode` is "iterations".
    """

    def __init__(
        self,
        base_learning_rate: float,
        max_learning_rate: float,
        step_size_up: int,
        step_size_down: int | None = None,
        mode: str = "triangular",
        exp_gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if scale_fn is None and mode not in ("triangular", "triangular2", "exp_range"):
            raise ValueError(
                f"mode must be 'triangular', 'triangular2' or 'exp_range', not {mode!r}."
            )
        if scale_mode not in ("cycle", "iterations"):
            raise ValueError(f"scale_mode must be 'cycle' or 'iterations', not {scale_mode!r}.")
        self.max_lr = non_negative("max_learning_rate", max_learning_rate)
        self.step_size_up = count("step_size_up", step_size_up)
        self.step_size_down = count(
            "step_size_down", step_size_up if step_size_down is None else step_size_down
        )
        self.mode = mode
        self.gamma = positive("exp_gamma", exp_gamma)
        self.scale_fn = scale_fn
        self.scale_mode = scale_mode
        super().__init__(base_learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        period = self.step_size_up + self.step_size_down
        finished, position = divmod(self.last_epoch, period)
        height = min(position / self.step_size_up, (period - position) / self.step_size_down)
        if self.scale_fn is not None:
            height *= self.scale_fn(finished + 1 if self.scale_mode == "cycle" else self.last_epoch)
        elif self.mode == "triangular2":
            height *= 0.5**finished
        elif self.mode == "exp_range":
            height *= self.gamma**self.last_epoch
        return _line(self.base_lr, self.max_lr, height)


def _line(first: float, last: float, progress: float) -> float:
    return first + (last - first) * progress


def _cosine(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2


def _in_order(name: str, epochs: Sequence[float]) -> list[float]:
    listed = [non_negative(name, epoch) for epoch in epochs]
    if listed != sorted(listed):
        raise ValueError(f"{name} must be in rising order, but are {list(epochs)}.")
    return [int(epoch) if epoch.is_integer() else epoch for epoch in listed]
