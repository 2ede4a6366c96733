"""Losses over classes, and the encodings of labels."""

import math
from typing import Any

import prim
from framework.core.conversion import dtype_or_default
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import along_channels
from framework.nn.functional.losses import apply_reduction
from framework.ops.arguments import TensorLike, as_floating, as_option, as_value
from framework.ops.checking import checked
from framework.ops.sizes import as_shape
from prim.dims import Size, as_size
from prim.dtypes import int64
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, drop_axes, expand_dims, move_axis, reshaped, widened
from prim.shapes import Shape, element_count, normalise_axis, same_shape
from prim.value import Value

__all__ = [
    "cross_entropy",
    "dice_loss",
    "label_smooth",
    "nll_loss",
    "one_hot",
    "sequence_mask",
    "softmax_with_cross_entropy",
]


@checked
def one_hot(x: TensorLike, num_classes: Size = -1, name: str | None = None) -> Tensor:
    """Encode integer labels along a new last axis, with 1 at the label and 0 elsewhere.

    The result has the default floating dtype. With `num_classes=-1` the largest label decides the
    number of classes, which only eager code can do.
    """
    if as_size(num_classes) == -1:
        num_classes = int(wrap(as_value(x)).max()) + 1
    classes = prim.iota(size=as_size(num_classes), dtype=int64)
    # Looked up, so that a label out of range is an error in every mode.
    labels = prim.gather(classes, prim.label_index(as_value(x), count=as_size(num_classes)))
    return wrap(astype(prim.equal(expand_dims(labels, -1), classes), dtype_or_default()))


@checked
def sequence_mask(
    x: TensorLike, maxlen: Any = None, dtype: Any = "int64", name: str | None = None
) -> Tensor:
    """Encode lengths along a new last axis of `maxlen`, with 1 at the positions below each.

    By default the longest decides `maxlen`, which only eager code can do.
    """
    lengths = as_value(x)
    size = int(wrap(lengths).max()) if maxlen is None else as_shape(maxlen)[0]
    inside = wrap(prim.iota(size=size, dtype=int64)) < expand_dims(lengths, -1)
    return inside.astype(dtype)


@checked
def label_smooth(
    label: TensorLike, prior_dist: TensorLike = None, epsilon: float = 0.1, name: str | None = None
) -> Tensor:
    """Compute `(1 - epsilon) * label + epsilon * prior_dist`.

    The prior defaults to the uniform distribution over the last axis.
    """
    value = as_floating(label)
    uniform = 1 / prim.size_value(size=value.shape[-1], dtype=value.dtype)
    prior = uniform if prior_dist is None else astype(as_value(prior_dist), value.dtype)
    epsilon = as_option("epsilon", epsilon)
    return wrap(value * (1 - epsilon) + prior * epsilon)


def check_label_shape(what: str, label: Value, expected: Shape) -> None:
    """Raise a `ShapeError` unless the label has the expected shape."""
    if not same_shape(label.shape, expected):
        raise ShapeError(
            f"{what}: the label must have shape {list(expected)}, but has {list(label.shape)}."
        )


def _class_weights(what: str, weight: TensorLike, log_p: Value) -> Value:
    return along_channels(f"{what}: weight", as_value(weight), log_p, log_p.ndim - 1)


def _weighted_mean(losses: Value, weights: Value) -> Tensor:
    """Divide the total loss by the total weight, or by 1 if that is 0."""
    total = prim.reduce_sum(widened(weights))
    mean = prim.reduce_sum(widened(losses)) / prim.select(prim.equal(total, 0), 1, total)
    return wrap(astype(mean, losses.dtype))


def _hard_label_loss(
    what: str,
    log_p: Value,
    labels: Value,
    weight: TensorLike,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """Compute the loss for integer labels. `log_p` has the labels' shape and then the classes."""
    if labels.dtype.kind not in "iu":
        raise DTypeError(
            f"{what}: class labels must be integers, not {labels.dtype}; "
            "see soft_label for probabilities."
        )
    check_label_shape(what, labels, log_p.shape[:-1])
    shape = log_p.shape[:-1]
    rows = element_count(log_p.shape[:-1])
    count = log_p.shape[-1]
    log_p = reshaped(log_p, (rows, count))
    labels = reshaped(astype(labels, int64), (rows,))
    counted = prim.not_equal(labels, int(ignore_index))
    labels = prim.label_index(prim.select(counted, labels, 0), count=count)
    picked = prim.gather(log_p, prim.iota(size=rows, dtype=int64), labels)
    if smoothing:
        picked = picked * (1 - smoothing) + prim.mean(log_p, axis=(1,)) * smoothing
    losses = prim.select(counted, -picked, 0)
    weights = astype(counted, log_p.dtype)
    if weight is not None:
        by_class = _class_weights(what, weight, log_p)
        by_row = prim.gather(by_class, labels) * (1 - smoothing) + prim.mean(by_class) * smoothing
        weights = weights * by_row
        losses = losses * weights
    if reduction == "mean":
        return _weighted_mean(losses, weights)
    return apply_reduction(reshaped(losses, shape), reduction)


def _soft_label_loss(log_p: Value, labels: Value, weight: TensorLike, reduction: str) -> Tensor:
    check_label_shape("cross_entropy", labels, log_p.shape)
    # A masked class that has no probability adds 0, not 0 * inf.
    masked = prim.equal(labels, 0) & prim.equal(log_p, -math.inf)
    losses = -prim.reduce_sum(labels * prim.select(masked, 0, log_p), -1)
    if weight is None:
        return apply_reduction(losses, reduction)
    weights = prim.reduce_sum(labels * _class_weights("cross_entropy", weight, log_p), -1)
    if reduction == "mean":
        return _weighted_mean(losses * weights, weights)
    return apply_reduction(losses * weights, reduction)


@checked
def cross_entropy(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
) -> Tensor:
    """Compute the negative log-likelihood of the labels under `softmax(input)`.

    Args:
        input: Logits with the classes along `axis`, or probabilities if `use_softmax` is false.
        label: Integer classes, with or without an axis of size 1 in place of the class axis. With
            `soft_label`, probabilities of the shape of `input`.
        weight: A weight for each class. The mean then divides by the total weight of the labels.
        ignore_index: An integer label that adds nothing to the loss and does not count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: The fraction of each label that is spread evenly over all classes.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"cross_entropy: label_smoothing must be between 0 and 1, but is {label_smoothing}."
        )
    x = as_floating(input)
    labels = as_value(label)
    smoothing = as_option("label_smoothing", label_smoothing)
    axis = normalise_axis(axis, x.ndim)
    keeps_axis = labels.ndim == x.ndim
    x = move_axis(x, axis, -1)
    if keeps_axis:
        labels = move_axis(labels, axis, -1)
    if soft_label or (smoothing and keeps_axis and labels.dtype.kind == "f"):
        labels = astype(labels, x.dtype)
        if smoothing:
            labels = label_smooth(labels, epsilon=smoothing).value
        result = _soft_label_loss(_log_probabilities(x, use_softmax), labels, weight, reduction)
    else:
        if keeps_axis and labels.shape[-1] == 1:
            labels = drop_axes(labels, -1)
        log_p = _log_probabilities(x, use_softmax)
        result = _hard_label_loss(
            "cross_entropy", log_p, labels, weight, ignore_index, reduction, smoothing
        )
    return wrap(expand_dims(result.value, axis)) if reduction == "none" and keeps_axis else result


@checked
def softmax_with_cross_entropy(
    logits: TensorLike,
    label: TensorLike,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Any:
    """Compute `cross_entropy` with no reduction, keeping `axis` with a size of 1.

    With `return_softmax`, return the probabilities too. The computation is always the stable one.
    """
    x = as_floating(logits)
    axis = normalise_axis(axis, x.ndim)
    losses = cross_entropy(x, label, None, ignore_index, "none", soft_label, axis)
    if losses.ndim < x.ndim:
        losses = wrap(expand_dims(losses.value, axis))
    return (losses, wrap(prim.softmax(x, axis=axis))) if return_softmax else losses


def _log_probabilities(x: Value, use_softmax: bool) -> Value:
    if use_softmax:
        return prim.log_softmax(x, axis=-1)
    # A class of probability 0 that is not the label must not put 0 / 0 into the gradient.
    impossible = prim.equal(x, 0)
    return prim.select(impossible, -math.inf, prim.log(prim.select(impossible, 1, x)))


@checked
def nll_loss(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Compute the negative log-likelihood from log-probabilities of [batch, classes, ...].

    The labels are integers, and the other arguments are those of `cross_entropy`.
    """
    log_p = move_axis(as_floating(input), 1, -1)
    labels = as_value(label)
    if labels.ndim == log_p.ndim and labels.shape[1] == 1:
        labels = drop_axes(labels, 1)
    return _hard_label_loss("nll_loss", log_p, labels, weight, ignore_index, reduction)


@checked
def dice_loss(
    input: TensorLike, label: TensorLike, epsilon: float = 1e-5, name: str | None = None
) -> Tensor:
    """Average one minus Dice's coefficient over a batch of probabilities and integer labels.

    `input` is [batch, ..., classes], and `label` is [batch, ..., 1].
    """
    x = as_floating(input)
    labels = as_value(label)
    check_label_shape("dice_loss", labels, (*x.shape[:-1], 1))
    truth = astype(one_hot(drop_axes(labels, -1), x.shape[-1]).value, x.dtype)
    within = range(1, x.ndim)
    total = prim.reduce_sum(x + truth, within) + as_option("epsilon", epsilon)
    return wrap(prim.mean(1 - 2 * prim.reduce_sum(x * truth, within) / total))
