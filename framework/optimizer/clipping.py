"""Gradient clipping. An optimizer applies its `grad_clip` first, before weight decay."""

from collections.abc import Sequence
from dataclasses import dataclass

import prim
from framework.core.tensor import Tensor, wrap
from framework.optimizer.checks import positive, real
from prim.dtypes import float64
from prim.layout import add_up, astype
from prim.value import Value


class ClipGradBase:
    """Called with (parameter, gradient) pairs, it gives the pairs with clipped gradients.

    A parameter whose `need_clip` is false is left out of the clipping.
    """

    def __call__(
        self, params_grads: Sequence[tuple[Tensor, Tensor | None]]
    ) -> list[tuple[Tensor, Tensor | None]]:
        chosen = {
            k: gradient.value
            for k, (param, gradient) in enumerate(params_grads)
            if gradient is not None and getattr(param, "need_clip", True)
        }
        values = list(chosen.values())
        clipped = dict(zip(chosen, self._clip(values, values) if values else [], strict=True))
        return [
            (param, wrap(clipped[k]) if k in clipped else g)
            for k, (param, g) in enumerate(params_grads)
        ]

    def _clip(self, gradients: Sequence[Value], shares: Sequence[Value]) -> list[Value]:
        """The clipped gradients.

        A row-sparse gradient repeats a row's total for each of its look-ups, and `shares` then has what each
        look-up gave, so that `sum(gradient * share)` counts the row once. A dense gradient is its own share.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class ClipGradByValue(ClipGradBase):
    """Limits each element to [min, max]. Without `min` the range is [-max, max]."""

    max: float
    min: float | None = None

    def __post_init__(self) -> None:
        high = positive("max", self.max) if self.min is None else real("max", self.max)
        low = -high if self.min is None else real("min", self.min)
        if low > high:
            raise ValueError(f"ClipGradByValue: min ({low}) is above max ({high}).")
        vars(self).update(max=high, min=low)

    def _clip(self, gradients: Sequence[Value], shares: Sequence[Value]) -> list[Value]:
        return [prim.minimum(prim.maximum(gradient, self.min), self.max) for gradient in gradients]


@dataclass(frozen=True)
class _ClipByNorm(ClipGradBase):
    clip_norm: float

    def __post_init__(self) -> None:
        vars(self).update(clip_norm=positive("clip_norm", self.clip_norm))

    def _scaled(self, gradients: Sequence[Value], shares: Sequence[Value]) -> list[Value]:
        # In float64, because the squares of exploding float32 gradients overflow.
        squares = [
            astype(g, float64) * astype(share, float64)
            for g, share in zip(gradients, shares, strict=True)
        ]
        total = add_up([prim.reduce_sum(square, axis=None, keepdims=False) for square in squares])
        scale = prim.minimum(prim.divide(self.clip_norm, prim.sqrt(abs(total))), 1.0)
        return [gradient * astype(scale, gradient.dtype) for gradient in gradients]


class ClipGradByNorm(_ClipByNorm):
    """Scales each gradient down so that its own L2 norm is at most `clip_norm`."""

    def _clip(self, gradients: Sequence[Value], shares: Sequence[Value]) -> list[Value]:
        return [
            self._scaled([gradient], [share])[0]
            for gradient, share in zip(gradients, shares, strict=True)
        ]


class ClipGradByGlobalNorm(_ClipByNorm):
    """Scales all gradients by one factor, so that their joint L2 norm is at most `clip_norm`."""

    def _clip(self, gradients: Sequence[Value], shares: Sequence[Value]) -> list[Value]:
        return self._scaled(gradients, shares)
