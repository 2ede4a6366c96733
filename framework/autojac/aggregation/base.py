"""What aggregators and weightings share: checks, state, and the call to a solver."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import prim
from framework.core.conversion import to_array
from framework.core.host_state import guarded
from framework.core.tensor import Tensor, mark_as_follower, wrap
from framework.ops.arguments import TensorLike, as_argument, as_floating
from prim.dtypes import float64, is_complex
from prim.errors import ShapeError
from prim.layout import add_up, astype, expand_dims, matrix_transpose, reshaped, widened
from prim.operand import recording
from prim.primitives.complex_numbers import in_reals
from prim.primitives.weighting import solve_weights
from prim.shapes import Shape, element_count, is_concrete
from prim.value import Value


class Configured:
    """Has settings, on which a compiled step is guarded, and state, which it reads and writes."""

    def reset(self) -> None:
        """Forget what earlier calls have left."""
        for state in vars(self).get("_states", {}).values():
            state.overwrite(np.zeros(state.value.shape))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({settings})"

    def _settings(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | tuple)
        }

    def _guard_settings(self) -> None:
        guarded(f"the settings of {type(self).__name__}", self._settings)

    def _state(self, name: str, shape: Shape) -> Tensor:
        """Return a float64 tensor that outlives the call. It starts as zeros."""
        if not is_concrete(shape):
            raise ShapeError(
                f"{type(self).__name__} keeps state, so the number of objectives must be fixed."
            )
        states = vars(self).setdefault("_states", {})
        if (name, shape) not in states:
            with recording(None):
                states[name, shape] = mark_as_follower(Tensor(np.zeros(shape)))
        return states[name, shape]

    def _solve(
        self,
        method: str,
        matrix: Value,
        *extras: Value,
        state: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Find one weight for each row of `matrix`, with the solver of that name."""
        operands = [matrix, *extras] if state is None else [matrix, *extras, state.value]
        results = solve_weights(
            *operands, method=method, stateful=state is not None, stacked=0, **options
        )
        if state is not None:
            state.overwrite(results[1])
        return wrap(results[0])

    def _per_row(self, name: str, vector: Tensor | None, matrix: Value) -> list[Value]:
        """Check that `vector` has an entry for each row, and return it in a list: [] for None."""
        if vector is None:
            return []
        if isinstance(matrix.shape[0], int) and vector.shape[0] != matrix.shape[0]:
            raise ShapeError(
                f"{type(self).__name__}: {name} has {vector.shape[0]} entries for "
                f"{matrix.shape[0]} objectives."
            )
        return [vector.value]


class Weighting(Configured):
    """Gives a weight for each row of a Jacobian, from its Gramian. The weights are constants.

    A subclass defines `forward`.
    """

    def __call__(self, gramian: TensorLike) -> Tensor:
        matrix = _checked_matrix(self, gramian)
        if matrix.shape[0] != matrix.shape[1]:
            raise ShapeError(
                f"{type(self).__name__}: a Gramian is square, but this has shape "
                f"{list(matrix.shape)}."
            )
        return self.forward(wrap(prim.stop_gradient(matrix)))

    def forward(self, gramian: Tensor) -> Tensor:
        """Compute the weights from a square matrix, which has been checked."""
        raise NotImplementedError

    def of_blocks(self, blocks: Sequence[Value]) -> Tensor:
        """Compute the weights for the Jacobian whose columns are those of all the blocks."""
        grams = [gram(prim.stop_gradient(block)) for block in blocks]
        dtype = np.result_type(*(g.dtype for g in grams))
        return self(wrap(add_up([astype(g, dtype) for g in grams])))


class Aggregator(Configured):
    """Turns a Jacobian, with a row for each objective, into one vector.

    A subclass defines `forward`.
    """

    def __call__(self, matrix: TensorLike) -> Tensor:
        return self.forward(wrap(_checked_matrix(self, matrix)))

    def forward(self, matrix: Tensor) -> Tensor:
        """Compute the update from a matrix, which has been checked."""
        raise NotImplementedError


class WeightedAggregator(Aggregator):
    """Sums the rows, weighted by `weighting`."""

    def __init__(self, weighting: Weighting) -> None:
        self.weighting = weighting

    def forward(self, matrix: Tensor) -> Tensor:
        return wrap(combine_rows(self.weighting.of_blocks([matrix.value]), matrix.value))

    def reset(self) -> None:
        self.weighting.reset()

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **self.weighting._settings()}


def aggregate_jacobians(
    aggregator: Aggregator, jacobians: Sequence[Value]
) -> tuple[list[Value], Tensor | None]:
    """Aggregate the Jacobians side by side. Return a gradient for each, and the weights if any."""
    if any(not j.ndim or j.shape[0] != jacobians[0].shape[0] for j in jacobians):
        raise ShapeError(
            f"The Jacobians must have one number of rows; got {[list(j.shape) for j in jacobians]}."
        )
    blocks = [as_matrix(in_reals(j)) for j in jacobians]
    weights = None
    if (
        isinstance(aggregator, WeightedAggregator)
        and type(aggregator).forward is WeightedAggregator.forward
    ):
        weights = aggregator.weighting.of_blocks(blocks)
        pieces = [combine_rows(weights, block) for block in blocks]
    else:
        pieces = _aggregate_joined(aggregator, blocks)
    gradients = [
        prim.as_complex(reshaped(piece, (*j.shape[1:], 2)))
        if is_complex(j)
        else reshaped(piece, j.shape[1:])
        for piece, j in zip(pieces, jacobians, strict=True)
    ]
    return gradients, weights


def _aggregate_joined(aggregator: Aggregator, blocks: Sequence[Value]) -> list[Value]:
    """Join the blocks into one matrix, aggregate it, and cut the result up again."""
    dtype = np.result_type(*(block.dtype for block in blocks))
    matrix = prim.concat(*(astype(block, dtype) for block in blocks), axis=1)
    vector = aggregator(wrap(matrix)).value
    pieces = []
    start = 0
    for block in blocks:
        piece = prim.slice_axis(vector, axis=0, start=start, size=block.shape[1], step=1)
        pieces.append(astype(piece, block.dtype))
        start += block.shape[1]
    return pieces


def as_matrix(jacobian: Value) -> Value:
    """Flatten each row of a Jacobian."""
    return reshaped(jacobian, (jacobian.shape[0], element_count(jacobian.shape[1:])))


def gram(matrix: Value) -> Value:
    """Compute the inner products of a matrix's rows."""
    wide = widened(matrix)
    return prim.matmul(wide, matrix_transpose(wide))


def combine_rows(weights: Tensor, matrix: Value) -> Value:
    """Compute the weighted sum of a matrix's rows."""
    row = expand_dims(astype(weights.value, matrix.dtype), 0)
    return reshaped(prim.matmul(row, matrix), matrix.shape[1:])


def as_vector(what: str, vector: TensorLike | None) -> Tensor | None:
    """Check a setting with an entry for each objective. A tensor is kept, so later values count."""
    if vector is not None and not isinstance(vector, Tensor):
        with recording(None):
            require(bool(np.isfinite(vector).all()), f"{what} must be finite", vector)
            vector = Tensor(to_array(vector, float64))
    if vector is not None and vector.ndim != 1:
        raise ShapeError(f"{what} must have one dimension, but has shape {vector.shape}.")
    return vector


def require(condition: bool, what: str, found: object) -> None:
    """Refuse a setting unless `condition` holds."""
    if not condition:
        raise ValueError(f"{what}, but got {found!r}.")


def _checked_matrix(user: Configured, matrix: TensorLike) -> Value:
    value = as_floating(wrap(as_argument(matrix)))
    if value.ndim != 2 or value.shape[0] == 0:
        raise ShapeError(
            f"{type(user).__name__} needs a matrix with at least one row; got shape "
            f"{list(value.shape)}."
        )
    user._guard_settings()
    return value
