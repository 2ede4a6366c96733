"""The op that finds the weights for Jacobian descent, in eager code and compiled steps alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.axis_maps import AxisMap, leading_axes
from prim.families import primitive
from prim.families.elementwise import ORDERED, common_dtype
from prim.layout import batch_all
from prim.op import Flags
from prim.samples import Sample
from prim.shapes import Type
from prim.value import Value


def _solve(
    *arrays: np.ndarray, method: str, stateful: bool, stacked: int, **options: Any
) -> tuple[np.ndarray, ...]:
    # Only Jacobian descent needs the solvers, so `import prim` does not load them.
    from prim.primitives.weighting import solvers

    if stacked:
        examples = zip(*arrays, strict=True)
        solved = [
            _solve(*one, method=method, stateful=stateful, stacked=stacked - 1, **options)
            for one in examples
        ]
        return tuple(np.stack(results) for results in zip(*solved, strict=True))
    matrix, *extras = arrays
    bad = ~np.isfinite(matrix)
    if bad.any():
        # In a Gramian one bad row spoils a column too, but only its own entry of the diagonal.
        on_diagonal = matrix.shape[0] == matrix.shape[1] and bad.diagonal().any()
        rows = np.flatnonzero(bad.diagonal() if on_diagonal else bad.any(axis=1)).tolist()
        raise ValueError(
            f"The Jacobian cannot be aggregated: rows {rows} hold NaN or infinity, or overflow if "
            "squared."
        )
    solver = getattr(solvers, method)
    wide_extras = [np.array(extra, np.float64) for extra in extras]
    result = solver(solvers.Gramian.of(matrix), *wide_extras, **options)
    if not stateful:
        return (result.astype(matrix.dtype),)
    weights, state = result
    return weights.astype(matrix.dtype), state


def _infer(matrix: Type, *extras: Type, stateful: bool, stacked: int, **_: Any) -> tuple[Type, ...]:
    weights = Type(matrix.shape[: stacked + 1], common_dtype([matrix], ORDERED))
    return (weights, extras[-1]) if stateful else (weights,)


def _axis_maps(*types: Type, stacked: int, **attrs: Any) -> tuple[AxisMap, ...]:
    results = _infer(*types, stacked=stacked, **attrs)
    return tuple(leading_axes(stacked, result.ndim, len(types)) for result in results)


def _batch(batched: Flags, *operands: Value, stacked: int, **attrs: Any) -> Sequence[Value]:
    return solve_weights(*batch_all(operands, batched), stacked=stacked + 1, **attrs)


solve_weights = primitive(
    "solve_weights",
    doc="Find a weight for each row of a Gramian with the named solver, and its new state if "
    "that is the last operand.",
    numpy=_solve,
    infer=_infer,
    axis_map=_axis_maps,
    batch=_batch,
    multiple=True,
    samples=[
        Sample(np.array([[18.0, -22.0], [-22.0, 38.0]]), method="imtlg", stateful=False, stacked=0)
    ],
)
