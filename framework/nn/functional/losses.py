"""Losses that compare two tensors element by element.

`reduction` is "mean" or "sum" for one number, or "none" for the loss of each element.
"""

import math
import warnings

import numpy as np

import prim
from framework.core.stand_in import stands_in_for_paddle
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import check_choice
from framework.ops.arguments import TensorLike, as_floating, as_option, promote, value_like
from framework.ops.checking import checked
from prim.errors import ShapeError
from prim.layout import astype, broadcast, expand_dims
from prim.shapes import broadcast_shapes
from prim.value import Value

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "gaussian_nll_loss",
    "kl_div",
    "l1_loss",
    "log_loss",
    "mse_loss",
    "multi_label_soft_margin_loss",
    "poisson_nll_loss",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "square_error_cost",
]


def apply_reduction(losses: Value, reduction: str) -> Tensor:
    """Return the mean or the sum of the losses or, for "none", the losses themselves."""
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "mean":
        return wrap(prim.mean(losses))
    if reduction == "sum":
        return wrap(prim.reduce_sum(losses))
    return wrap(losses)


def as_pair(what: str, input: TensorLike, label: TensorLike) -> list[Value]:
    """Promote a prediction and its label, and refuse shapes that broadcast by accident."""
    x, y = map(as_floating, prim.subtract.typed(promote(input, label, floating=True)))
    if x.shape != y.shape:
        # Raise our own error: on plain arrays the operators are NumPy's, whose error names no line.
        broadcast_shapes(x.shape, y.shape)
    # [n, 1] against [n] would silently compare every prediction with every label.
    if x.ndim != y.ndim:
        longer, shorter = sorted((x.shape, y.shape), key=len, reverse=True)
        aligned = zip(longer[::-1], shorter[::-1], strict=False)
        if any(size == 1 and other != 1 for size, other in aligned):
            message = (
                f"{what}: the input has shape {list(x.shape)} and the label {list(y.shape)}, "
                "which would broadcast to more elements than either has. "
                "Reshape the label to the input's shape."
            )
            if not stands_in_for_paddle():
                raise ShapeError(message)
            # Paddle broadcasts, and code that was written for it must still run.
            warnings.warn(message, stacklevel=2)
    return [x, y]


def weighted(losses: Value, weight: TensorLike) -> Value:
    """Multiply the losses by `weight`, unless that is None. It must broadcast to their shape."""
    if weight is None:
        return losses
    return losses * broadcast(astype(as_floating(weight), losses.dtype), losses.shape)


@checked
def mse_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """Compute the squared error `(input - label) ** 2`, reduced by "mean", "sum" or "none"."""
    x, y = as_pair("mse_loss", input, label)
    return apply_reduction(prim.power(x - y, exponent=2), reduction)


@checked
def square_error_cost(input: TensorLike, label: TensorLike) -> Tensor:
    """Compute the squared error of each element: `mse_loss` with no reduction."""
    return mse_loss(input, label, "none")


@checked
def l1_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """Compute the absolute error `abs(input - label)`, reduced by "mean", "sum" or "none"."""
    x, y = as_pair("l1_loss", input, label)
    return apply_reduction(abs(x - y), reduction)


@checked
def smooth_l1_loss(
    input: TensorLike,
    label: TensorLike,
    reduction: str = "mean",
    delta: float = 1.0,
    is_huber: bool = True,
    name: str | None = None,
) -> Tensor:
    """Compute Huber's loss: half the squared error up to an error of `delta`, and linear beyond.

    If `is_huber` is false, the loss is divided by `delta`, so that its linear part has slope 1.
    """
    if not delta > 0:
        raise ValueError(f"smooth_l1_loss: delta must be positive, but is {delta}.")
    x, y = as_pair("smooth_l1_loss", input, label)
    error = x - y
    delta = as_option("delta", delta)
    far = abs(error) > delta
    linear = delta * (abs(error) - delta / 2)
    quadratic = 0.5 * prim.power(prim.select(far, 0, error), exponent=2)
    losses = prim.select(far, linear, quadratic)
    return apply_reduction(losses if is_huber else losses / delta, reduction)


@checked
def binary_cross_entropy(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Compute `-label * log(input) - (1 - label) * log(1 - input)` from probabilities.

    Each logarithm is at least -100, so an input of 0 or 1 gives a finite loss. `weight` multiplies
    the loss of each element.
    """
    x, y = as_pair("binary_cross_entropy", input, label)
    never = (x >= 0) & (x <= math.exp(-100))
    always = prim.equal(x, 1)
    log_yes = prim.select(never, -100, prim.log(prim.select(never, 1, x)))
    log_no = prim.select(always, -100, prim.log1p(-prim.select(always, 0, x)))
    return apply_reduction(weighted(-(y * log_yes + (1 - y) * log_no), weight), reduction)


@checked
def binary_cross_entropy_with_logits(
    logit: TensorLike,
    label: TensorLike,
    weight: TensorLike = None,
    reduction: str = "mean",
    pos_weight: TensorLike = None,
    name: str | None = None,
) -> Tensor:
    """Compute `binary_cross_entropy` of `sigmoid(logit)`, without losing digits in the tails.

    `weight` multiplies the loss of each element, and `pos_weight` only its term for a positive
    label.
    """
    x, y = as_pair("binary_cross_entropy_with_logits", logit, label)
    losses = weighted(y * prim.softplus(-x), pos_weight) + (1 - y) * prim.softplus(x)
    return apply_reduction(weighted(losses, weight), reduction)


@checked
def log_loss(
    input: TensorLike, label: TensorLike, epsilon: float = 1e-4, name: str | None = None
) -> Tensor:
    """Compute each element's `binary_cross_entropy`, with `epsilon` added in both logarithms."""
    x, y = as_pair("log_loss", input, label)
    epsilon = as_option("epsilon", epsilon)
    return wrap(-y * prim.log(x + epsilon) - (1 - y) * prim.log(1 - x + epsilon))


@checked
def multi_label_soft_margin_loss(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Average `binary_cross_entropy_with_logits` over the last axis, which holds the classes."""
    losses = binary_cross_entropy_with_logits(input, label, weight, "none")
    return apply_reduction(losses.mean(-1).value, reduction)


@checked
def sigmoid_focal_loss(
    logit: TensorLike,
    label: TensorLike,
    normalizer: TensorLike = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
    name: str | None = None,
) -> Tensor:
    """Scale `binary_cross_entropy_with_logits` by the probability of the wrong label, to `gamma`.

    Positive labels are then weighted by `alpha` and negative ones by `1 - alpha`, and the losses
    are divided by `normalizer`.
    """
    x, y = as_pair("sigmoid_focal_loss", logit, label)
    alpha = as_option("alpha", alpha)
    wrong = wrap(y * prim.sigmoid(-x) + (1 - y) * prim.sigmoid(x))
    # Where it underflows, a power below 1 would put 0 * inf into the gradient.
    focus = wrong.clip(float(np.finfo(x.dtype).tiny)) ** as_option("gamma", gamma)
    losses = binary_cross_entropy_with_logits(x, y, reduction="none") * focus
    losses = losses * (alpha * y + (1 - alpha) * (1 - y))
    return apply_reduction((losses if normalizer is None else losses / normalizer).value, reduction)


@checked
def kl_div(
    input: TensorLike,
    label: TensorLike,
    reduction: str = "mean",
    log_target: bool = False,
    name: str | None = None,
) -> Tensor:
    """Compute `label * (log(label) - input)`, where `input` holds log-probabilities.

    A label of 0 or below adds 0. With `log_target`, `label` holds log-probabilities too.
    `reduction="batchmean"` gives the Kullback-Leibler divergence, averaged over the first axis;
    "mean" averages over all elements.
    """
    x, y = as_pair("kl_div", input, label)
    absent = y <= (-math.inf if log_target else 0)
    log_y = prim.select(absent, 0, y) if log_target else prim.log(prim.select(absent, 1, y))
    losses = (prim.exp(y) if log_target else y) * prim.select(absent, 0, log_y - x)
    if reduction == "batchmean":
        return apply_reduction(prim.reduce_sum(losses, range(1, losses.ndim)), "mean")
    return apply_reduction(losses, reduction)


@checked
def gaussian_nll_loss(
    input: TensorLike,
    label: TensorLike,
    variance: TensorLike,
    full: bool = False,
    epsilon: float = 1e-6,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Compute the negative log-likelihood of `label` under a normal distribution around `input`.

    `variance` has the shape of `input`, or one value for all of its last axis. Below `epsilon` it
    counts as `epsilon`, and a negative one gives NaN. `full` includes the constant term.
    """
    x, y = as_pair("gaussian_nll_loss", input, label)
    spread = value_like(variance, x)
    if spread.ndim == x.ndim - 1:
        spread = expand_dims(spread, -1)
    spread = broadcast(spread, x.shape)
    # The gradient passes the floor, so that a variance below it can recover.
    fixed = prim.stop_gradient(spread)
    floor = as_option("epsilon", epsilon) + (spread - fixed)
    spread = prim.select((spread >= 0) & (spread < epsilon), floor, spread)
    losses = (prim.log(spread) + prim.power(x - y, exponent=2) / spread) / 2
    return apply_reduction(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


@checked
def poisson_nll_loss(
    input: TensorLike,
    label: TensorLike,
    log_input: bool = True,
    full: bool = False,
    epsilon: float = 1e-8,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Compute the negative log-likelihood of the counts `label` under a Poisson distribution.

    `input` is the logarithm of the rate or, if `log_input` is false, the rate, to which `epsilon`
    is added inside the logarithm. `full` includes Stirling's approximation of `log(label!)`.
    """
    if not epsilon > 0:
        raise ValueError(f"poisson_nll_loss: epsilon must be positive, but is {epsilon}.")
    x, y = as_pair("poisson_nll_loss", input, label)
    epsilon = as_option("epsilon", epsilon)
    losses = prim.exp(x) - y * x if log_input else x - y * prim.log(x + epsilon)
    if full:
        count = prim.select(y > 1, y, 1)
        stirling = (count + 0.5) * prim.log(count) - count + math.log(2 * math.pi) / 2
        losses = losses + prim.select(y > 1, stirling, 0)
    return apply_reduction(losses, reduction)
