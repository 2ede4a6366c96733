"""The update rules that treat a parameter as a matrix: SOAP and Muon."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import prim
from framework.control.branch import cond
from framework.core.graph import trace
from framework.optimizer.rules import STEP, Hyperparameters, State, UpdateRule, bias_corrections
from prim.dtypes import DType
from prim.layout import astype, matrix_transpose, move_axis, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value

# Jordan's quintic. It takes singular values to between about 0.7 and 1.2, which is near enough.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
# This gives an update the root mean square of a typical one of Adam's.
_MUON_SCALE = 0.2


@dataclass(frozen=True)
class SOAPRule(UpdateRule):
    """Adam in the eigenbases of the gradient's covariance along each of the `axes`.

    The bases are renewed every `period` updates. A group's rule has no axes yet: each parameter
    chooses those of up to `longest_axis` elements.
    """

    period: int
    longest_axis: int
    axes: tuple[int, ...] = ()

    def slots(self) -> tuple[str, ...]:
        matrices = (f"{name}{axis}" for name in ("covariance", "basis") for axis in self.axes)
        return (STEP, "moment1", "moment2", *matrices)

    def initial(
        self, slot: str, shape: tuple[int, ...], dtype: DType, group: Mapping[str, Any]
    ) -> np.ndarray:
        for axis, size in enumerate(shape):
            if slot in (f"covariance{axis}", f"basis{axis}"):
                return np.zeros((size, size), dtype)
        return super().initial(slot, shape, dtype, group)

    def is_elementwise(self) -> bool:
        return False

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        updates = state[STEP] - 1.0
        has_bases = updates > 0.0
        bases = {axis: state[f"basis{axis}"] for axis in self.axes}
        used = prim.select(has_bases, grad, 0.0)
        rotated = _rotate(used, bases)
        # The first moment stays unrotated, so a new basis leaves it valid.
        state["moment1"] = hyper.beta1 * state["moment1"] + hyper.one_minus_beta1 * used
        state["moment2"] = (
            hyper.beta2 * state["moment2"] + hyper.one_minus_beta2 * rotated * rotated
        )
        scaled = _rotate(state["moment1"], bases) / (prim.sqrt(state["moment2"]) + hyper.epsilon)
        direction = _rotate(scaled, {axis: matrix_transpose(x) for axis, x in bases.items()})
        bias_correction1, bias_correction2 = bias_corrections(astype(updates, param.dtype), hyper)
        step_size = lr * prim.sqrt(bias_correction2) / bias_correction1
        moved = param * (1.0 - lr * hyper.weight_decay) - step_size * direction
        self._learn_bases(grad, state, updates, hyper)
        return prim.select(has_bases, moved, param)

    def _learn_bases(
        self, grad: Value, state: State, updates: Value, hyper: Hyperparameters
    ) -> None:
        for axis in self.axes:
            rows = _as_matrix(move_axis(grad, axis, 0))
            latest = hyper.one_minus_beta2 * (rows @ matrix_transpose(rows))
            state[f"covariance{axis}"] = hyper.beta2 * state[f"covariance{axis}"] + latest
        renewed = ["moment2", *(f"basis{axis}" for axis in self.axes)]
        names = [*renewed, *(f"covariance{axis}" for axis in self.axes)]

        def branch(renew: Callable[[State, int], None] | None) -> Callable[..., list[Value]]:
            def body(*values: Value) -> list[Value]:
                own = dict(zip(names, values, strict=True))
                for axis in self.axes:
                    if renew is not None:
                        renew(own, axis)
                return [own[name] for name in renewed]

            return body

        def renewal(is_first: Value, *values: Value) -> Sequence[Value]:
            return _either(is_first, branch(_decompose), branch(_iterate_once), values)

        is_due = prim.equal(prim.remainder(updates, float(self.period)), 0.0)
        operands = [prim.equal(updates, 0.0), *(state[name] for name in names)]
        results = _either(is_due, renewal, lambda _, *values: branch(None)(*values), operands)
        state.update(zip(renewed, results, strict=True))


def _decompose(state: State, axis: int) -> None:
    """Start a basis as the covariance's eigenvectors, the largest eigenvalue's first."""
    _, vectors = prim.eigh(state[f"covariance{axis}"])
    size = vectors.shape[1]
    state[f"basis{axis}"] = prim.slice_axis(vectors, axis=1, start=size - 1, size=size, step=-1)


def _iterate_once(state: State, axis: int) -> None:
    """Renew a basis by one step of orthogonal iteration. The second moment keeps to its order."""
    basis = state[f"basis{axis}"]
    product = state[f"covariance{axis}"] @ basis
    eigenvalues = prim.reduce_sum(basis * product, (0,))
    order = prim.argsort(eigenvalues, axis=0, descending=True)
    state[f"basis{axis}"], _ = prim.qr(_reordered(product, order, 1))
    state["moment2"] = _reordered(state["moment2"], order, axis)


@dataclass(frozen=True)
class MuonRule(UpdateRule):
    """Momentum, made nearly orthogonal by some Newton-Schulz `iterations`."""

    nesterov: bool
    iterations: int

    def slots(self) -> tuple[str, ...]:
        return ("velocity",)

    def is_elementwise(self) -> bool:
        return False

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        velocity = state["velocity"] = hyper.momentum * state["velocity"] + grad
        matrix = _as_matrix(grad + hyper.momentum * velocity if self.nesterov else velocity)
        rows, columns = map(int, matrix.shape)
        # The iteration's square matrices then have the shorter side.
        oriented = matrix_transpose if rows > columns else prim.identity
        direction = reshaped(oriented(self._orthogonalised(oriented(matrix))), param.shape)
        step_size = lr * (_MUON_SCALE * math.sqrt(max(rows, columns)))
        return param * (1.0 - lr * hyper.weight_decay) - step_size * direction

    def _orthogonalised(self, x: Value) -> Value:
        # In units of its largest element, the norm neither overflows nor vanishes.
        peak = prim.reduce_max(abs(x), (0, 1))
        x = x / prim.select(prim.equal(peak, 0.0), 1.0, peak)
        x = x / prim.maximum(prim.sqrt(prim.reduce_sum(x * x, (0, 1))), 1.0)
        linear, cubic, quintic = _NEWTON_SCHULZ
        for _ in range(self.iterations):
            gram = x @ matrix_transpose(x)
            x = linear * x + (cubic * gram + quintic * (gram @ gram)) @ x
        return x


def _as_matrix(x: Value) -> Value:
    return reshaped(x, (x.shape[0], element_count(x.shape[1:])))


def _rotate(x: Value, bases: Mapping[int, Value]) -> Value:
    """Give the coordinates of `x` along each axis, in the columns of that axis's basis."""
    for axis, basis in bases.items():
        x = move_axis(move_axis(x, axis, -1) @ basis, -1, axis)
    return x


def _reordered(x: Value, order: Value, axis: int) -> Value:
    return move_axis(prim.gather(move_axis(x, axis, 0), order), 0, axis)


def _either(
    predicate: Value,
    if_true: Callable[..., Sequence[Value]],
    if_false: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
) -> Sequence[Value]:
    """Record a branch, of which only the side that is taken runs."""
    types = list(map(type_of, operands))
    return cond(
        predicate, *operands, if_true=trace(if_true, types), if_false=trace(if_false, types)
    )
