"""Ops that are defined by their decomposition into other ops."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, overload

from prim.dtypes import is_complex
from prim.guard import is_eager_enabled
from prim.kernel_context import KernelSettings
from prim.observed_arrays import apply_rule
from prim.op import Flags, Op, Rule, late
from prim.operand import RECORDER, Attrs, Operand, recording, unwrap
from prim.registry import register
from prim.samples import Sample
from prim.shapes import Type, type_of
from prim.value import Value

_identity = late("identity")


class Composite(Op):
    """`body(*operands, **attrs)` is all that the op means; the rest is for speed.

    `kernel` computes the same values from arrays. `fused_vjp(cotangent, out, *operands, **attrs)`
    serves a first-order eager backward pass, and is never differentiated.
    """

    is_primitive = False
    # Whether the compiler expands it better than `decompose` does, so that engines keep it whole.
    is_pending = False

    def __init__(
        self,
        name: str,
        body: Rule,
        *,
        kernel: Rule | None,
        fused_vjp: Rule | None,
        multiple: bool,
        **declaration: Any,
    ) -> None:
        super().__init__(name, doc=body.__doc__ or "", kernel=kernel or body, **declaration)
        self.body = body
        self.fused_vjp = fused_vjp
        self.multiple = multiple
        self._has_kernel = kernel is not None

    def decompose(self, operands: Sequence[Value], attrs: Attrs) -> Any:
        """Apply the body."""
        results = unwrap(self.body(*operands, **attrs))
        if isinstance(results, tuple) != self.multiple:
            raise TypeError(
                f"{self.name}: a composite returns a tuple if and only if it declares "
                "multiple=True."
            )

        # A result must be a value of its own, or its gradient would be the operand's.
        def own(result: Value) -> Value:
            return _identity(result) if any(result is operand for operand in operands) else result

        return tuple(map(own, results)) if self.multiple else own(results)

    def run(self, arrays: Sequence[Any], attrs: Attrs, observed: bool = False) -> Any:
        if self._has_kernel and not is_eager_enabled():
            return super().run(arrays, attrs, observed)
        if any(map(is_complex, arrays)):
            self._check_types(arrays, attrs)
        try:
            with KernelSettings():
                return apply_rule("composite", self, self.decompose, arrays, attrs)
        except (ValueError, TypeError):
            # The body's operators are NumPy's, whose errors name neither the op nor the line.
            self._check_types(arrays, attrs)
            raise

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Any:
        with recording(_TypeChecker()):
            results = self.decompose([_Typed(t) for t in types], attrs)
        return tuple(map(type_of, results)) if self.multiple else type_of(results)

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        assert self.fused_vjp is not None, (
            "without one, the engine differentiates the decomposition"
        )
        results = unwrap(self.fused_vjp(cotangent, out, *operands, **attrs))
        return results if isinstance(results, tuple) else (results,)


class _Typed(Operand):
    """A value of which only the type is known."""

    __slots__ = ("dtype", "shape")
    level = 0

    def __init__(self, type_: Type) -> None:
        self.shape, self.dtype = type_

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        recorder = RECORDER.get()
        assert recorder is not None
        return recorder.record(op, operands, attrs)


class _TypeChecker:
    """A recorder that keeps nothing."""

    def __init__(self) -> None:
        self.line: str | None = None
        self.notes: dict[Hashable, None] = {}

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        result = op.result_type(op.typed(operands), attrs)
        return tuple(map(_Typed, result)) if op.multiple else _Typed(result)

    def read(self, handle: Any, held: Value) -> Value:
        return _Typed(type_of(held))


@overload
def composite(body: Rule, /) -> Composite: ...
@overload
def composite(
    *,
    name: str | None = None,
    samples: Iterable[Sample] = (),
    kernel: Rule | None = None,
    vjp: Rule | None = None,
    multiple: bool = False,
) -> Callable[[Rule], Composite]: ...
def composite(
    body: Rule | None = None,
    /,
    *,
    name: str | None = None,
    samples: Iterable[Sample] = (),
    kernel: Rule | None = None,
    vjp: Rule | None = None,
    multiple: bool = False,
) -> Any:
    """Register a function of ops as one op. Use it as a decorator, with or without arguments.

    Args:
        body: The function. It takes operands by position, and attributes as keyword-only arguments.
        name: The op's name, by default the function's.
        samples: Operands and attributes on which the op is checked.
        kernel: A faster way to compute the same values from NumPy arrays.
        vjp: `vjp(cotangent, out, *operands, **attrs)`, a faster first derivative for eager mode.
        multiple: Whether the function returns a tuple.

    Example:
        >>> @prim.composite
        ... def squareplus(x, *, width=4.0):
        ...     return (x + prim.sqrt(x * x + width)) / 2
        >>> squareplus(fw.to_tensor([0.0, 1.5])).tolist()
        [1.0, 2.0]
    """

    def declare(body: Rule) -> Composite:
        op = Composite(
            name or body.__name__,
            body,
            kernel=kernel,
            fused_vjp=vjp,
            multiple=multiple,
            samples=samples,
        )
        return register(op)

    return declare if body is None else declare(body)
