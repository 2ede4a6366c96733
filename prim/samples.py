"""Example calls that an op declares, from which the test sweeps check it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from prim.dtypes import DType, complex_dtype, float64


class Interval(NamedTuple):
    """A range of numbers in which an op is smooth."""

    low: float
    high: float


class Draw(NamedTuple):
    """An operand of the given shape, uniform over an interval."""

    shape: tuple[int, ...]
    within: Interval = Interval(-2.0, 2.0)

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(rng.uniform(*self.within, self.shape))


class ComplexDraw(Draw):
    """A complex operand, each of whose parts is such a draw."""

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(super().__call__(rng) + 1j * super().__call__(rng))


OperandSpec: TypeAlias = (
    tuple[int, ...] | Draw | np.ndarray | Callable[[np.random.Generator], np.ndarray]
)


class Sample:
    """One call of an op.

    An operand is a shape, a `Draw`, a function of a generator, or an array. Keywords are the op's
    attributes.
    """

    def __init__(self, *operands: OperandSpec, **attrs: Any) -> None:
        self.operands = operands
        self.attrs = attrs

    def draw(self, rng: np.random.Generator, dtype: DType = float64) -> list[np.ndarray]:
        """Make an array for each operand, the floating and complex ones as precise as `dtype`."""
        specs = [
            Draw(x) if isinstance(x, tuple) and not isinstance(x, Draw) else x
            for x in self.operands
        ]
        arrays = [np.asarray(spec(rng) if callable(spec) else spec) for spec in specs]
        dtypes = {"f": dtype, "c": complex_dtype(dtype)}
        return [array.astype(dtypes.get(array.dtype.kind, array.dtype)) for array in arrays]

    def __repr__(self) -> str:
        keywords = [f"{name}={value}" for name, value in self.attrs.items()]
        return f"Sample({', '.join([*map(str, self.operands), *keywords])})"
