"""Connectionist temporal classification, a loss for labels that are not aligned with the input."""

import math

import prim
from framework import ops
from framework.control.functions import scan
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.losses import apply_reduction
from framework.ops.arguments import TensorLike, as_floating, as_value
from framework.ops.checking import checked
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import astype, widened
from prim.shapes import same_shape
from prim.value import Value

__all__ = ["ctc_loss"]

# Stands for log(0), whose derivatives would be NaN.
_IMPOSSIBLE = -1e30


@checked
def ctc_loss(
    log_probs: TensorLike,
    labels: TensorLike,
    input_lengths: TensorLike,
    label_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    norm_by_times: bool = False,
    zero_infinity: bool = False,
) -> Tensor:
    """Compute the negative log-likelihood of each label sequence, summed over its alignments.

    Args:
        log_probs: Logits of [time, batch, classes]. As in Paddle, the softmax is taken here.
        labels: Integer classes of [batch, longest label]. What follows a label's end is not read.
        input_lengths: The number of time steps of each example.
        label_lengths: The number of classes in each label.
        blank: The class that stands for no output.
        reduction: "sum", "none", or "mean", which first divides each loss by its label's length.
        norm_by_times: Whether each example's gradient, but not its loss, is divided by its number
            of time steps.
        zero_infinity: Whether a label that is too long for its input gives 0, in place of infinity.
    """
    logits = as_floating(log_probs)
    classes = as_value(labels)
    lengths = [as_value(each) for each in (input_lengths, label_lengths)]
    batches = [classes.shape[:-1], *(each.shape for each in lengths)]
    if logits.ndim != 3 or not all(same_shape(batch, logits.shape[1:2]) for batch in batches):
        raise ShapeError(
            "the logits must be [time, batch, classes], the labels [batch, length], "
            "and both lengths [batch]"
        )
    steps, counts = (
        _checked_indices(each, longest + 1)
        for each, longest in zip(lengths, (logits.shape[0], classes.shape[1]), strict=True)
    )
    in_label = wrap(prim.iota(size=classes.shape[1], dtype=int64)) < counts[:, None]
    targets = ops.where(in_label, wrap(astype(classes, int64)), blank)
    # An alignment passes through these states: a blank, then each class followed by a blank.
    pairs = ops.stack([targets, ops.full_like(targets, blank)], -1).flatten(1)
    states = _checked_indices(ops.pad(pairs, [1, 0], value=blank).value, logits.shape[2])
    log_p = wrap(prim.log_softmax(widened(logits), axis=2)).clip(_IMPOSSIBLE)
    totals = _forward_pass(ops.take_along_axis(log_p, states[None], 2), states, steps)
    # It ends in the last blank, or in the class before that.
    last = 2 * counts[:, None]
    ends = [ops.take_along_axis(each, last, 1)[:, 0] for each in (totals, _shifted(totals, 1))]
    losses = -ops.logsumexp(ops.stack(ends), 0)
    if norm_by_times:
        losses = losses.detach() + (losses - losses.detach()) / steps.clip(1)
    losses = ops.where(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / counts.clip(1)
    return apply_reduction(astype(losses.value, logits.dtype), reduction)


def _checked_indices(indices: Value, count: Size) -> Tensor:
    """Look the indices up, so that one that is not below `count` is an error in every mode."""
    valid = prim.iota(size=count, dtype=int64)
    return wrap(prim.gather(valid, prim.label_index(indices, count=count)))


def _shifted(x: Tensor, by: int, fill: float = _IMPOSSIBLE) -> Tensor:
    return ops.pad(x, [by, -by], value=fill)


def _forward_pass(emitted: Tensor, states: Tensor, steps: Tensor) -> Tensor:
    """Return the log-probability of being in each state after each example's last time step."""
    # A blank may be left out between two classes that differ.
    may_skip = states != _shifted(states, 2, -1)

    def advance(totals: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        time, log_p = now
        skipping = ops.where(may_skip, _shifted(totals, 2), _IMPOSSIBLE)
        arriving = ops.logsumexp(ops.stack([totals, _shifted(totals, 1), skipping]), 0)
        return ops.where(time < steps[:, None], arriving + log_p, totals), None

    is_first = wrap(prim.iota(size=states.value.shape[1], dtype=int64)) == 0
    start = ops.where(is_first, ops.zeros_like(states, emitted.dtype), _IMPOSSIBLE)
    times = wrap(prim.iota(size=emitted.value.shape[0], dtype=int64))
    return scan(advance, start, (times, emitted))[0]
