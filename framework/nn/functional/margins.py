"""Distances between vectors, and the losses that ask for a margin between scores or distances."""

from collections.abc import Callable
from functools import partial

import prim
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import along_channels
from framework.nn.functional.classification import check_label_shape, one_hot
from framework.nn.functional.losses import apply_reduction, as_pair
from framework.nn.functional.normalisation import unit_vectors
from framework.ops.arguments import TensorLike, as_floating, as_option, as_value, promote
from framework.ops.arithmetic import subtract
from framework.ops.checking import checked
from framework.ops.linalg import vector_norm
from prim.composites.maths import clamp_cosine
from prim.errors import ShapeError
from prim.layout import astype, broadcast, drop_axes, widened
from prim.shapes import broadcast_shapes, same_shape
from prim.value import Value

__all__ = [
    "cosine_embedding_loss",
    "cosine_similarity",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "multi_margin_loss",
    "pairwise_distance",
    "soft_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]


@checked
def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """Compute the cosine of the angle between the vectors along `axis`.

    The operands broadcast. A length below `eps` counts as `eps`.
    """
    x, y = map(as_floating, promote(x1, x2, floating=True))
    shape = broadcast_shapes(x.shape, y.shape)
    eps = as_option("eps", eps)
    u, v = (unit_vectors(broadcast(widened(z), shape), 2.0, axis, eps) for z in (x, y))
    return wrap(astype(clamp_cosine(prim.reduce_sum(u * v, axis)), x.dtype))


@checked
def pairwise_distance(
    x: TensorLike,
    y: TensorLike,
    p: float = 2.0,
    epsilon: float = 1e-6,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Compute the `p`-norm of `x - y + epsilon` along the last axis."""
    difference = as_floating(subtract(x, y))
    return vector_norm(wrap(difference) + epsilon, p, -1, keepdim)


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
    x, y = as_pair("margin_ranking_loss", input, other)
    difference, sign = as_pair("margin_ranking_loss", wrap(x - y), label)
    return apply_reduction(prim.relu(as_option("margin", margin) - sign * difference), reduction)


@checked
def soft_margin_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """Compute the logistic loss `log(1 + exp(-label * input))`, for labels of 1 and -1."""
    x, y = as_pair("soft_margin_loss", input, label)
    return apply_reduction(prim.softplus(-y * x), reduction)


def _by_sign(label: Value, alike: Value, unlike: Value) -> Value:
    return prim.select(prim.equal(label, 1), alike, prim.select(prim.equal(label, -1), unlike, 0))


@checked
def hinge_embedding_loss(
    input: TensorLike,
    label: TensorLike,
    margin: float = 1.0,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Give the distance `input` for a label of 1, and `max(0, margin - input)` for one of -1."""
    x, y = as_pair("hinge_embedding_loss", input, label)
    return apply_reduction(_by_sign(y, x, prim.relu(as_option("margin", margin) - x)), reduction)


@checked
def cosine_embedding_loss(
    input1: TensorLike,
    input2: TensorLike,
    label: TensorLike,
    margin: float = 0,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Give `1 - cosine` for a label of 1, and `max(0, cosine - margin)` for one of -1.

    The cosines are those of the vectors along the last axis.
    """
    cosine = cosine_similarity(input1, input2, -1).value
    labels = as_value(label)
    if cosine.ndim:
        check_label_shape("cosine_embedding_loss", labels, cosine.shape)
    excess = prim.relu(cosine - as_option("margin", margin))
    return apply_reduction(_by_sign(labels, 1 - cosine, excess), reduction)


@checked
def multi_margin_loss(
    input: TensorLike,
    label: TensorLike,
    p: int = 1,
    margin: float = 1.0,
    weight: TensorLike = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Sum `max(0, margin - input[label] + input[c]) ** p / classes` over the other classes `c`.

    `input` is [batch, classes]. `weight` has a factor for the losses of each label.
    """
    scores = as_floating(input)
    labels = as_value(label)
    if scores.ndim != 2:
        raise ShapeError("the input must be [batch, classes]")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = drop_axes(labels, 1)
    check_label_shape("multi_margin_loss", labels, scores.shape[:1])
    is_label = one_hot(labels, scores.shape[1]).value > 0
    right = prim.reduce_sum(prim.select(is_label, scores, 0), 1, keepdims=True)
    excess = prim.relu(as_option("margin", margin) - right + scores)
    losses = (wrap(prim.select(is_label, 0, excess)) ** p).mean(1).value
    if weight is not None:
        by_class = along_channels("multi_margin_loss: weight", as_value(weight), scores, 1)
        losses = losses * prim.gather(by_class, labels)
    return apply_reduction(losses, reduction)


@checked
def triplet_margin_with_distance_loss(
    input: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Compute `max(0, distance(input, positive) - distance(input, negative) + margin)`.

    The distance defaults to `pairwise_distance`. With `swap`, the negative's distance is from
    whichever of the other two is nearer.
    """
    if margin < 0:
        raise ValueError(f"A triplet loss's margin must not be negative, but is {margin}.")
    anchor, same, other = (wrap(as_value(x)) for x in (input, positive, negative))
    if not all(same_shape(x.value.shape, anchor.value.shape) for x in (same, other)):
        raise ShapeError("the input, the positive and the negative must have one shape")
    distance = distance_function or pairwise_distance
    far = distance(anchor, other)
    if swap:
        far = far.minimum(distance(same, other))
    excess = distance(anchor, same) - far + as_option("margin", margin)
    return apply_reduction(prim.relu(excess.value), reduction)


@checked
def triplet_margin_loss(
    input: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    margin: float = 1.0,
    p: float = 2,
    epsilon: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Compute `triplet_margin_with_distance_loss` with `pairwise_distance(x, y, p, epsilon)`."""
    distance = partial(pairwise_distance, p=p, epsilon=epsilon)
    return triplet_margin_with_distance_loss(
        input, positive, negative, distance, margin, swap, reduction
    )
