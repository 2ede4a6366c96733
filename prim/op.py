"""What every op provides, and the one point through which each application passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from prim.errors import DTypeError, ShapeError, user_line
from prim.operand import LITERALS, RECORDER, Attrs, Dispatcher, Handle
from prim.registry import find_op
from prim.samples import Sample
from prim.shapes import Type, type_of
from prim.value import Scalar, Value

Rule: TypeAlias = Callable[..., Any]
Flags: TypeAlias = tuple[bool, ...]

# NumPy keeps its floating-point warnings in a context variable. Running a kernel in a copy of
# this context silences them at a twentieth of the cost of `np.errstate`.
_QUIET = Context()
_QUIET.run(np.seterr, all="ignore")

# From this many elements on, it pays to go through an op's accelerator and not straight to NumPy.
LARGE = 2**16


class Op:
    """An operation on values. Operands are positional; attributes are hashable keywords.

    Families (`prim.families`) subclass this and derive the rules from a shorter statement. In
    every rule, None stands for a tangent or cotangent that is identically zero, and an op with
    `multiple` results takes and gives a sequence wherever another has one value.
    """

    is_primitive = True
    multiple = False
    # Whether gradients can reach the operands at all. If not, the result is a constant.
    differentiable = True
    # Whether the result is linear in the floating operands, so that `jvp` serves at every order.
    linear = False
    # An effectful application is never dropped, merged or reordered.
    effectful = False
    # Whether the kernel needs the caller's context variables, because it calls back into Python.
    reentrant = False
    # Whether `vjp` takes and gives masked cotangents, and so must not be handed plain values.
    takes_masks = False
    _accelerator: Rule | None = None

    def __init__(
        self, name: str, *, doc: str, kernel: Rule, samples: Iterable[Sample] = ()
    ) -> None:
        self.name, self.__doc__, self.kernel, self.samples = name, doc, kernel, tuple(samples)

    def __call__(self, *operands: Value | Scalar | Handle, **attrs: Any) -> Any:
        top = None
        for operand in operands:
            if type(operand) is ndarray:  # Quicker than an `isinstance` that fails.
                continue
            if isinstance(operand, Dispatcher) and (top is None or operand.level > top.level):
                top = operand
        if top is not None:
            return top.apply(self, operands, attrs)
        recorder = RECORDER.get()
        return (
            self.run(operands, attrs)
            if recorder is None
            else recorder.record(self, operands, attrs)
        )

    def run(self, arrays: Sequence[Any], attrs: Attrs) -> Any:
        """Apply the kernel. It never writes to its operands, and may return a view of one."""
        if self._accelerator is not None:
            for array in arrays:
                if type(array) is ndarray and array.size >= self._accelerated_size:
                    if (out := self._accelerator(self, arrays, attrs)) is not None:
                        return out
                    break
        try:
            if self.reentrant:
                return self.kernel(*arrays, **attrs)
            quiet = _QUIET.copy()
            return (
                quiet.run(self.kernel, *arrays, **attrs)
                if attrs
                else quiet.run(self.kernel, *arrays)
            )
        except (ValueError, TypeError):
            # Types are checked only now, so that correct eager code does not pay for it.
            self.result_type(self.typed(arrays), attrs)
            raise

    def accelerate(self, accelerator: Rule, size: int) -> None:
        """Try `accelerator(op, arrays, attrs)` first when an operand has `size` elements. It may decline with None."""
        self._accelerator, self._accelerated_size = accelerator, size

    def typed(self, operands: Sequence[Any]) -> list[Value]:
        """The operands, with each Python number turned into a 0-d array of its neighbours' dtype."""
        if LITERALS.isdisjoint(map(type, operands)):
            return list(operands)
        dtypes = [operand.dtype for operand in operands if type(operand) not in LITERALS]
        if not dtypes:
            raise DTypeError(
                f"{self.name}: one operand must have a dtype, but all are Python numbers."
            )
        dtype = next(
            (dtype for kind in "fiub" for dtype in dtypes if dtype.kind == kind), dtypes[0]
        )
        return [
            _literal(operand, dtype) if type(operand) in LITERALS else operand
            for operand in operands
        ]

    def result_type(self, operands: Sequence[Value], attrs: Attrs, line: str | None = None) -> Any:
        """`infer`, with errors that name the op, the operands and the user's line."""
        types = list(map(type_of, operands))
        try:
            return self.infer(types, attrs)
        except (ShapeError, DTypeError) as error:
            found = ", ".join(map(str, types))
            cause = getattr(error, "cause", str(error))
            explained = type(error)(f"{self.name}({found}): {cause} (at {line or user_line()})")
            vars(explained)["cause"] = cause
            raise explained from None

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Any:
        """The type of the result. Raises `ShapeError` or `DTypeError` for operands that do not fit."""
        raise NotImplementedError(f"{self.name} cannot be used in a Program: it has no type rule.")

    def axis_map(self, types: Sequence[Type], attrs: Attrs) -> Any:
        """Say which operand axes each result axis follows one to one, as an `AxisMap`.

        Returns None if the op does not say, and then it may mix all its elements.
        """
        return None

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        """Which operands `vjp` reads, and whether it reads the result. It gets the others' `Type`."""
        return (True,) * len(wanted), True

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        """A cotangent for each operand, of that operand's type. Only the `wanted` ones are read."""
        raise NotImplementedError(f"{self.name} has no derivative.")

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        """The tangent of the result, of the result's type."""
        raise NotImplementedError(f"{self.name} has no forward derivative.")

    def has_jvp(self, attrs: Attrs) -> bool:
        """Tell whether `jvp` can be applied with these attributes."""
        return True

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        """The op over a batch. The `batched` operands and every result carry it as axis 0."""
        raise NotImplementedError(f"{self.name} has no batching rule.")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.name,)


def _literal(number: float, dtype: np.dtype[Any]) -> np.ndarray:
    if type(number) is float and dtype.kind != "f":
        raise DTypeError(
            f"The float {number} cannot be combined with {dtype}; cast the operand first."
        )
    return _QUIET.copy().run(np.asarray, number, dtype)


def late(name: str) -> Rule:
    """The op `name`, looked up when called: families need primitives that are built with them."""
    return lambda *operands, **attrs: find_op(name)(*operands, **attrs)
