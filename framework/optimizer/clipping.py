"""Gradient clipping. An optimizer applies its `grad_clip` first, before weight decay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.optimizer.checks import positive, real
from prim.dtypes import float64, is_complex, real_dtype
from prim.layout import add_up, astype
from prim.primitives.complex_numbers import modulus
from prim.primitives.norms import scale_for
from prim.primitives.reductions import largest
from prim.value import Value

# Up to this power, float64 holds every float32.
_HIGHEST_PLAIN_ORDER = 6


class ClipGradBase:
    """A way to clip gradients. Call it with (parameter, gradient) pairs to get the clipped pairs.

    A parameter whose `need_clip` is false keeps its gradient, and counts towards no norm.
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
        results = self._clip(values, values) if values else []
        clipped = dict(zip(chosen, results, strict=True))
        return [
            (param, wrap(clipped[k]) if k in clipped else gradient)
            for k, (param, gradient) in enumerate(params_grads)
        ]

    def _clip(self, gradients: Sequence[Value], contributions: Sequence[Value]) -> list[Value]:
        """Return the clipped gradients.

        A row-sparse gradient repeats a row's total for each of its look-ups. Its contribution holds
        what each look-up gave, so that `sum(gradient * contribution)` counts the row once. A dense
        gradient is its own contribution.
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

    def _clip(self, gradients: Sequence[Value], contributions: Sequence[Value]) -> list[Value]:
        assert self.min is not None  # __post_init__ fills it in.
        return [prim.minimum(prim.maximum(gradient, self.min), self.max) for gradient in gradients]


@dataclass(frozen=True)
class _ClipByNorm(ClipGradBase):
    clip_norm: float

    def __post_init__(self) -> None:
        vars(self).update(clip_norm=positive("clip_norm", self.clip_norm))

    def _scale_together(
        self, gradients: Sequence[Value], contributions: Sequence[Value]
    ) -> list[Value]:
        scale = common_scale(gradients, 2)
        squares = [
            prim.multiply(in_units(gradient, scale), in_units(contribution, scale))
            for gradient, contribution in zip(gradients, contributions, strict=True)
        ]
        total = add_up([prim.reduce_sum(square, axis=None, keepdims=False) for square in squares])
        ratio = prim.divide(self.clip_norm, prim.sqrt(abs(total)))
        factor = prim.minimum(ratio if scale is None else prim.divide(ratio, scale), 1.0)
        return [shrunk(gradient, factor) for gradient in gradients]


class ClipGradByNorm(_ClipByNorm):
    """Scales each gradient down so that its own L2 norm is at most `clip_norm`."""

    def _clip(self, gradients: Sequence[Value], contributions: Sequence[Value]) -> list[Value]:
        return [
            self._scale_together([gradient], [contribution])[0]
            for gradient, contribution in zip(gradients, contributions, strict=True)
        ]


class ClipGradByGlobalNorm(_ClipByNorm):
    """Scales all gradients by one factor, so that their joint L2 norm is at most `clip_norm`."""

    def _clip(self, gradients: Sequence[Value], contributions: Sequence[Value]) -> list[Value]:
        return self._scale_together(gradients, contributions)


def common_scale(gradients: Sequence[Value], order: float) -> Value | None:
    """Choose a unit in which float64 holds the gradients' powers, or None if it does anyway."""
    if order <= _HIGHEST_PLAIN_ORDER and all(real_dtype(x.dtype) != float64 for x in gradients):
        return None
    peak = largest_magnitude(gradients)
    if order <= _HIGHEST_PLAIN_ORDER:
        return scale_for(peak)
    return prim.select((peak > 0) & (peak < math.inf), peak, 1)


def largest_magnitude(gradients: Sequence[Value]) -> Value:
    """Find the largest absolute value in any gradient, as a float64. It is 0 if there is none."""
    peaks = [astype(largest(modulus(x), None, keepdims=False), float64) for x in gradients]
    return reduce(prim.maximum, peaks[1:], prim.maximum(0, peaks[0]))


def in_units(gradient: Value, scale: Value | None) -> Value:
    """Convert a gradient, or a complex one's modulus, to float64 in `common_scale`'s unit."""
    wide = astype(modulus(gradient) if is_complex(gradient) else gradient, float64)
    return wide if scale is None else prim.divide(wide, scale)


def shrunk(gradient: Value, factor: Value) -> Value:
    """Multiply a gradient by a float64 factor, which its own dtype may round to 0."""
    wide = np.promote_types(gradient.dtype, float64)
    return astype(prim.multiply(astype(gradient, wide), astype(factor, wide)), gradient.dtype)
