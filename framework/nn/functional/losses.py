"""Losses that compare two tensors element by element.

`reduction` is "mean" or "sum" for one number, or "none" for the loss of each element.
"""

import math

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import check_choice
from framework.nn.functional.normalisation import unit_vectors
from framework.ops.arguments import TensorLike, as_floating, as_option, promote
from framework.ops.checking import checked
from prim.composites.maths import clamp_cosine
from prim.errors import ShapeError
from prim.layout import astype, broadcast, widened
from prim.shapes import broadcast_shapes
from prim.value import Value

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_similarity",
    "kl_div",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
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


def _as_pair(what: str, input: TensorLike, label: TensorLike) -> list[Value]:
    """Promote a prediction and its label, and refuse shapes that broadcast by accident."""
    x, y = prim.subtract.typed(promote(input, label, floating=True))
    if x.shape != y.shape:
        # Raise our own error: on plain arrays the operators are NumPy's, whose error names no line.
        broadcast_shapes(x.shape, y.shape)
    # [n, 1] against [n] would silently compare every prediction with every label.
    if x.ndim != y.ndim:
        longer, shorter = sorted((x.shape, y.shape), key=len, reverse=True)
        aligned = zip(longer[::-1], shorter[::-1], strict=False)
        if any(size == 1 and other != 1 for size, other in aligned):
            raise ShapeError(
                f"{what}: the input has shape {list(x.shape)} and the label {list(y.shape)}, "
                "which would broadcast to more elements than either has. "
                "Reshape the label to the input's shape."
            )
    return [x, y]


def _weighted(losses: Value, weight: TensorLike) -> Value:
    if weight is None:
        return losses
    return losses * broadcast(astype(as_floating(weight), losses.dtype), losses.shape)


@checked
def mse_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """Compute the squared error `(input - label) ** 2`, reduced by "mean", "sum" or "none"."""
    x, y = _as_pair("mse_loss", input, label)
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
    x, y = _as_pair("l1_loss", input, label)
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
    x, y = _as_pair("smooth_l1_loss", input, label)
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
    x, y = _as_pair("binary_cross_entropy", input, label)
    never = (x >= 0) & (x <= math.exp(-100))
    always = prim.equal(x, 1)
    log_yes = prim.select(never, -100, prim.log(prim.select(never, 1, x)))
    log_no = prim.select(always, -100, prim.log1p(-prim.select(always, 0, x)))
    return apply_reduction(_weighted(-(y * log_yes + (1 - y) * log_no), weight), reduction)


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
    x, y = _as_pair("binary_cross_entropy_with_logits", logit, label)
    losses = _weighted(y * prim.softplus(-x), pos_weight) + (1 - y) * prim.softplus(x)
    return apply_reduction(_weighted(losses, weight), reduction)


@checked
def kl_div(
    input: TensorLike,
    label: TensorLike,
    reduction: str = "mean",
    log_target: bool = False,
    name: str | None = None,
) -> Tensor:
    """Compute `label * (log(label) - input)`, where `input` holds log-probabilities.

    A label of 0 adds 0. With `log_target`, `label` holds log-probabilities too.
    `reduction="batchmean"` gives the Kullback-Leibler divergence, averaged over the first axis;
    "mean" averages over all elements.
    """
    x, y = _as_pair("kl_div", input, label)
    absent = prim.equal(y, -math.inf if log_target else 0)
    log_y = prim.select(absent, 0, y) if log_target else prim.log(prim.select(absent, 1, y))
    losses = (prim.exp(y) if log_target else y) * prim.select(absent, 0, log_y - x)
    if reduction == "batchmean":
        return apply_reduction(prim.reduce_sum(losses, range(1, losses.ndim)), "mean")
    return apply_reduction(losses, reduction)


@checked
def margin_ranking_loss(
    input: TensorLike,
    other: TensorLike,
    label: TensorLike,
    margin: float = 0.0,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Compute `max(0, margin - label * (input - other))`.

    A label is 1 where `input` should rank higher than `other`, and -1 where it should rank lower.
    """
    x, y = _as_pair("margin_ranking_loss", input, other)
    difference, sign = _as_pair("margin_ranking_loss", wrap(x - y), label)
    return apply_reduction(prim.relu(as_option("margin", margin) - sign * difference), reduction)


@checked
def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """Compute the cosine of the angle between the vectors along `axis`.

    The operands broadcast. A length below `eps` counts as `eps`.
    """
    x, y = promote(x1, x2, floating=True)
    shape = broadcast_shapes(x.shape, y.shape)
    eps = as_option("eps", eps)
    u, v = (unit_vectors(broadcast(widened(z), shape), 2.0, axis, eps) for z in (x, y))
    return wrap(astype(clamp_cosine(prim.reduce_sum(u * v, axis)), x.dtype))
