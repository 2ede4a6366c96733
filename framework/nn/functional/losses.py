"""Losses that compare two tensors element by element."""

import math

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import check_choice
from framework.nn.functional.normalisation import floored_norm
from framework.ops.arguments import TensorLike, as_floating, as_option, promote
from framework.ops.checking import checked
from prim.errors import ShapeError
from prim.layout import astype, broadcast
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


def reduced(losses: Value, reduction: str) -> Tensor:
    """The mean or the sum of the losses, or each of them."""
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    return wrap(
        losses
        if reduction == "none"
        else prim.mean(losses)
        if reduction == "mean"
        else prim.reduce_sum(losses)
    )


def _pair(what: str, input: TensorLike, label: TensorLike) -> list[Value]:
    x, y = prim.subtract.typed(promote(input, label, floating=True))
    if x.shape != y.shape:
        broadcast_shapes(
            x.shape, y.shape
        )  # On plain arrays the operators are NumPy's, whose error names no line.
    # [n, 1] against [n] would compare every prediction with every label, and train on without a word.
    if x.ndim != y.ndim:
        wide, narrow = sorted((x.shape, y.shape), key=len, reverse=True)
        if any(size == 1 != other for size, other in zip(wide[::-1], narrow[::-1], strict=False)):
            raise ShapeError(
                f"{what}: the input has shape {list(x.shape)} and the label {list(y.shape)}, which would broadcast "
                "to more elements than either has. Reshape the label to the input's shape."
            )
    return [x, y]


def _weighted(losses: Value, weight: TensorLike) -> Value:
    return (
        losses
        if weight is None
        else losses * broadcast(astype(as_floating(weight), losses.dtype), losses.shape)
    )


@checked
def mse_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """(input - label) ** 2."""
    x, y = _pair("mse_loss", input, label)
    return reduced(prim.power(x - y, exponent=2), reduction)


@checked
def square_error_cost(input: TensorLike, label: TensorLike) -> Tensor:
    """`mse_loss` with no reduction."""
    return mse_loss(input, label, "none")


@checked
def l1_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """|input - label|."""
    x, y = _pair("l1_loss", input, label)
    return reduced(abs(x - y), reduction)


@checked
def smooth_l1_loss(
    input: TensorLike,
    label: TensorLike,
    reduction: str = "mean",
    delta: float = 1.0,
    is_huber: bool = True,
    name: str | None = None,
) -> Tensor:
    """Huber's loss: half the squared error up to `delta`, and linear beyond. Unless `is_huber`, divided by `delta`."""
    if not delta > 0:
        raise ValueError(f"smooth_l1_loss: delta must be positive, but is {delta}.")
    x, y = _pair("smooth_l1_loss", input, label)
    error, delta = x - y, as_option("delta", delta)
    far = abs(error) > delta
    losses = prim.select(
        far,
        delta * (abs(error) - delta / 2),
        0.5 * prim.power(prim.select(far, 0, error), exponent=2),
    )
    return reduced(losses if is_huber else losses / delta, reduction)


@checked
def binary_cross_entropy(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """-label * log(input) - (1 - label) * log(1 - input), with each logarithm held above -100."""
    x, y = _pair("binary_cross_entropy", input, label)
    never, always = (x >= 0) & (x <= math.exp(-100)), prim.equal(x, 1)
    log_yes = prim.select(never, -100, prim.log(prim.select(never, 1, x)))
    log_no = prim.select(always, -100, prim.log1p(-prim.select(always, 0, x)))
    return reduced(_weighted(-(y * log_yes + (1 - y) * log_no), weight), reduction)


@checked
def binary_cross_entropy_with_logits(
    logit: TensorLike,
    label: TensorLike,
    weight: TensorLike = None,
    reduction: str = "mean",
    pos_weight: TensorLike = None,
    name: str | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(logit), with nothing lost in the tails. `pos_weight` scales the first term."""
    x, y = _pair("binary_cross_entropy_with_logits", logit, label)
    losses = _weighted(y * prim.softplus(-x), pos_weight) + (1 - y) * prim.softplus(x)
    return reduced(_weighted(losses, weight), reduction)


@checked
def kl_div(
    input: TensorLike,
    label: TensorLike,
    reduction: str = "mean",
    log_target: bool = False,
    name: str | None = None,
) -> Tensor:
    """label * (log(label) - input), and 0 where the label is 0. `reduction="batchmean"` gives the divergence."""
    x, y = _pair("kl_div", input, label)
    absent = prim.equal(y, -math.inf if log_target else 0)
    log_y = prim.select(absent, 0, y) if log_target else prim.log(prim.select(absent, 1, y))
    losses = (prim.exp(y) if log_target else y) * prim.select(absent, 0, log_y - x)
    if reduction == "batchmean":
        return reduced(prim.reduce_sum(losses, range(1, losses.ndim)), "mean")
    return reduced(losses, reduction)


@checked
def margin_ranking_loss(
    input: TensorLike,
    other: TensorLike,
    label: TensorLike,
    margin: float = 0.0,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """max(0, margin - label * (input - other)), for labels of 1 and -1."""
    x, y = _pair("margin_ranking_loss", input, other)
    difference, sign = _pair("margin_ranking_loss", wrap(x - y), label)
    return reduced(prim.relu(as_option("margin", margin) - sign * difference), reduction)


@checked
def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `axis`. Each length is held above `eps`."""
    x, y = promote(x1, x2, floating=True)
    shape = broadcast_shapes(x.shape, y.shape)
    x, y = (
        v / floored_norm(v, 2.0, axis, as_option("eps", eps))
        for v in (broadcast(x, shape), broadcast(y, shape))
    )
    return wrap(prim.reduce_sum(x * y, axis))
