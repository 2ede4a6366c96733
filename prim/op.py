"""What every op provides, and the one point through which each application passes."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from prim.dtypes import is_complex, is_inexact
from prim.errors import DTypeError, ShapeError, user_line
from prim.kernel_context import KERNEL_CONTEXT
from prim.kernel_tables import KERNEL_TABLES, SMALL
from prim.observers import OBSERVERS, Activity, observe
from prim.operand import LITERALS, RECORDER, Attrs, Dispatcher, Handle
from prim.registry import OPS, find_op
from prim.samples import Sample
from prim.shapes import Type, type_of
from prim.value import HasType, Scalar, Value

Rule: TypeAlias = Callable[..., Any]
Flags: TypeAlias = tuple[bool, ...]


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
    # Whether the kernel calls back into the framework, and so needs the caller's context variables.
    reentrant = False
    # Whether `vjp` takes and gives masked cotangents, and `jvp` streams, in place of plain values.
    takes_masks = False
    # A primitive's value in other ops, for backends to use once no derivative is left to take.
    expansion: Rule | None = None

    def __init__(
        self, name: str, *, doc: str, kernel: Rule, samples: Iterable[Sample] = ()
    ) -> None:
        self.name = name
        self.__doc__ = doc
        self.kernel = kernel
        self.samples = tuple(samples)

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
        if recorder is None:
            return self.run(operands, attrs)
        return recorder.record(self, operands, attrs)

    def run(self, arrays: Sequence[Any], attrs: Attrs, observed: bool = False) -> Any:
        """Apply the kernel from the table of the operands' place, or else the op's own.

        It never writes to its operands, and may return a view of one. `observed` says that the
        observers have been shown this application already.
        """
        if OBSERVERS and not observed:
            return observe(Activity("kernel", self.name, arrays), Op.run, self, arrays, attrs, True)
        try:
            if self.reentrant:
                return self.kernel(*arrays, **attrs)
            for array in arrays:
                if type(array) is ndarray and array.size < SMALL and array.dtype.kind != "c":
                    continue
                if is_complex(array):
                    # NumPy orders and rounds complex numbers, where our ops must refuse them.
                    self._check_types(arrays, attrs)
                table = KERNEL_TABLES.get(type(array))
                kernel = None if table is None else table[self]
                if kernel is None or array.size < kernel.min_size:
                    continue
                if (out := kernel.run(arrays, attrs)) is not None:
                    return out
            if attrs:
                return KERNEL_CONTEXT.copy().run(self.kernel, *arrays, **attrs)
            return KERNEL_CONTEXT.copy().run(self.kernel, *arrays)
        except (ValueError, TypeError):
            # Types are checked only now, so that correct eager code does not pay for it.
            self._check_types(arrays, attrs)
            raise

    def _check_types(self, arrays: Sequence[Any], attrs: Attrs) -> None:
        if type(self).infer is not Op.infer:
            self.result_type(self.typed(arrays), attrs)

    def typed(self, operands: Sequence[Any]) -> list[Value]:
        """Turn each Python number among the operands into a 0-d array of its neighbours' dtype."""
        if LITERALS.isdisjoint(map(type, operands)):
            return list(operands)
        dtypes = [operand.dtype for operand in operands if type(operand) not in LITERALS]
        if not dtypes:
            raise DTypeError(
                f"{self.name}: one operand must have a dtype, but all are Python numbers."
            )
        by_kind = (dtype for kind in "cfiub" for dtype in dtypes if dtype.kind == kind)
        dtype = next(by_kind, dtypes[0])
        return [
            _literal(operand, dtype) if type(operand) in LITERALS else operand
            for operand in operands
        ]

    def result_type(
        self, operands: Sequence[HasType], attrs: Attrs, line: str | None = None
    ) -> Any:
        """Call `infer`, and make its errors name the op, the operands and the user's line."""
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
        """Return the result's type, or raise `ShapeError` or `DTypeError` for unfit operands."""
        raise NotImplementedError(f"{self.name} cannot be used in a Program: it has no type rule.")

    def axis_map(self, types: Sequence[Type], attrs: Attrs) -> Any:
        """Say which operand axes each result axis follows one to one, as an `AxisMap`.

        Returns None if the op does not say, and then it may mix all its elements.
        """
        return None

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        """Say which operands `vjp` reads, and whether it reads the result.

        The tape keeps only those. In place of each other value, `vjp` gets its `Type`.
        """
        return (True,) * len(wanted), True

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        """Return a cotangent for each operand, of its type. Only the `wanted` ones are read."""
        raise NotImplementedError(f"{self.name} has no derivative.")

    def withholds(self, attrs: Attrs) -> Container[int]:
        """List the operands to which `vjp` gives no gradient at all, as opposed to one of zero."""
        return ()

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        """Return the tangent of the result, of the result's type."""
        raise NotImplementedError(f"{self.name} has no forward derivative.")

    def has_jvp(self, attrs: Attrs) -> bool:
        """Tell whether `jvp` can be applied with these attributes."""
        return True

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        """Apply the op to a batch, which is axis 0 of the `batched` operands and of each result."""
        raise NotImplementedError(f"{self.name} has no batching rule.")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.name,)


def _literal(number: float, dtype: np.dtype[Any]) -> np.ndarray:
    if type(number) is float and not is_inexact(dtype):
        raise DTypeError(
            f"The float {number} cannot be combined with {dtype}; cast the operand first."
        )
    return KERNEL_CONTEXT.copy().run(np.asarray, number, dtype)


def late(name: str) -> Rule:
    """Refer to an op that is not registered yet, as families must to the ops built with them."""
    return lambda *operands, **attrs: OPS[name](*operands, **attrs)
