"""Ops that act on each element alone, and broadcast. They state their partial derivatives."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from numpy import ndarray

from prim.axis_maps import AxisMap, broadcast_axes
from prim.dims import Size
from prim.dtypes import DType
from prim.errors import DTypeError
from prim.kernel_tables import LARGE
from prim.layout import add_up, align_batch, broadcast, times, unbroadcast
from prim.observed_arrays import NUMPY_ARRAYS
from prim.op import Flags, Op, Rule
from prim.operand import LITERALS, Attrs, Handle
from prim.registry import register
from prim.samples import Draw, Interval, Sample
from prim.shapes import Shape, Type, broadcast_shapes
from prim.value import Value

# The kinds of dtype that an op accepts.
FLOATS = "f"
INEXACT = "fc"
REALS = "fiu"
NUMBERS = "fciu"
BITS = "iub"
ORDERED = "fiub"
ANY = "fciub"
COMPLEX = "c"
_KIND_NAMES = {
    FLOATS: "real floating",
    INEXACT: "floating or complex",
    REALS: "real numeric",
    NUMBERS: "numeric",
    BITS: "integer or bool",
    ORDERED: "real",
    COMPLEX: "complex",
}


class CachedDerivative(NamedTuple):
    """Stands for the result of a unary op whose rule does not read it, and holds the derivative."""

    shape: Shape
    dtype: DType
    derivative: Value


class Elementwise(Op):
    """`partials[k](*operands, out, **attrs)` is the partial derivative along operand `k`.

    A partial may also be a constant, or None for zero. A parameter whose name starts with an
    underscore is not read, so the tape does not keep that array. An op may accept complex
    operands only if it is holomorphic, since only then are its partials complex numbers.
    """

    def __init__(
        self,
        name: str,
        *,
        partials: Sequence[Rule | float | None],
        accepts: str = FLOATS,
        returns: DType | None = None,
        linear_in: Sequence[tuple[int, ...]] = (),
        **declaration: Any,
    ) -> None:
        super().__init__(name, **declaration)
        self.partials = tuple(partials)
        self.accepts = accepts
        self.returns = returns
        # The groups of operands in which the result is jointly linear, the others being fixed.
        self.linear_in = tuple(linear_in)
        # For some operands, `rule(tangent, *operands, out)`: the tangent times the partial, taken
        # in a safer order. It reads no more than the partial does.
        self.products: dict[int, Rule] = {}
        # `rule(*operands)` differs from the result by a constant, and has cheaper Taylor streams.
        self.up_to_constant: Rule | None = None
        # Whether `scale` returns each operand's tangent itself. A selection's also masks it.
        is_unmasked = type(self).scale is Elementwise.scale
        self._is_identity = [is_unmasked and partial == 1 for partial in partials]
        self._reads = [_parameters_read(partial, len(partials) + 1) for partial in partials]

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        if len(types) != len(self.partials):
            raise DTypeError(f"takes {len(self.partials)} operands")
        dtype = common_dtype(types, self.accepts)
        return Type(
            broadcast_shapes(*[t.shape for t in types]),
            dtype if self.returns is None else self.returns,
        )

    def axis_map(self, types: Sequence[Type], attrs: Attrs) -> AxisMap:
        return _axis_map(*[tuple(map(_stand_in, t.shape)) for t in types])

    def partial(self, k: int, operands: Sequence[Value], out: Any, attrs: Attrs) -> Any:
        """Compute the partial derivative along operand `k`.

        It is a value that broadcasts to the result, a Python number, or None for zero.
        """
        rule = self.partials[k]
        if not callable(rule):
            return rule
        if type(out) is CachedDerivative:
            return out.derivative
        partial = rule(*operands, out, **attrs) if attrs else rule(*operands, out)
        if type(partial) is ndarray or not isinstance(partial, Handle):
            return partial
        return partial.value

    def takes_part(self, k: int, operands: Sequence[Value]) -> Value | None:
        """Return a mask of where the result depends on operand `k`, or None for everywhere."""
        return None

    def scale(
        self, k: int, tangent: Value, operands: Sequence[Value], out: Value, attrs: Attrs
    ) -> Value | None:
        """Multiply a tangent by the partial derivative along operand `k`. None stands for zero.

        A diagonal Jacobian is its own transpose, so this serves cotangents too.
        """
        if self._is_identity[k]:
            return tangent
        if k in self.products:
            return self.products[k](tangent, *operands, out)
        partial = self.partial(k, operands, out, attrs)
        # Most of an eager backward pass, so it comes first.
        if type(partial) in NUMPY_ARRAYS and partial.size < LARGE:
            return tangent * partial
        if partial is None:
            return None
        if type(partial) in LITERALS and partial in (1, -1):
            return tangent if partial == 1 else -tangent
        return times(tangent, partial)

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        reads = [read for read, is_wanted in zip(self._reads, wanted, strict=True) if is_wanted]
        *operands, out = (any(read[k] for read in reads) for k in range(len(wanted) + 1))
        return tuple(operands), out

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        if len(wanted) == 1:
            return (self.scale(0, cotangent, operands, out, attrs) if wanted[0] else None,)
        results: list[Value | None] = [None] * len(wanted)
        for k, operand in enumerate(operands):
            if not wanted[k]:
                continue
            # Sums are common in an eager backward pass, and need not pay for a call.
            is_identity = self._is_identity[k]
            scaled = cotangent if is_identity else self.scale(k, cotangent, operands, out, attrs)
            if scaled is not None:
                fits = scaled.shape == operand.shape
                results[k] = scaled if fits else unbroadcast(scaled, operand.shape)
        return results

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        terms = [
            self.scale(k, tangent, operands, out, attrs)
            for k, tangent in enumerate(tangents)
            if tangent is not None
        ]
        total = add_up(terms)
        return None if total is None else broadcast(total, out.shape)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        return self(*align_batch(operands, batched), **attrs)


def _stand_in(size: Size) -> Size:
    """Broadcasting treats all known sizes but 1 alike, so one entry serves every row count."""
    return 2 if isinstance(size, int) and size != 1 else size


# The compiler asks for each node, and most nodes have the same few shapes.
@lru_cache(maxsize=1024)
def _axis_map(*shapes: Shape) -> AxisMap:
    return broadcast_axes(shapes)


def common_dtype(types: Sequence[Type], accepts: str = ANY) -> DType:
    """Return the dtype that all the operands share, whose kind must be among `accepts`."""
    dtype = types[0].dtype
    for other in types:
        if other.dtype != dtype:
            raise DTypeError("the operands must have one dtype; cast one of them")
    if dtype.kind not in accepts:
        raise DTypeError(f"needs {_KIND_NAMES[accepts]} operands")
    return dtype


def _parameters_read(rule: Rule | float | None, count: int) -> Flags:
    """Flag the operands, and then the result, that a partial reads, going by its parameters."""
    code = getattr(rule, "__code__", None)
    if code is None or code.co_argcount != count:
        return (callable(rule),) * count
    return tuple(not name.startswith("_") for name in code.co_varnames[:count])


def elementwise(
    name: str,
    *,
    doc: str,
    numpy: Rule,
    derivative: Rule | float | Sequence[Rule | float | None] | None,
    check_on: Interval | Sequence[Interval] = Interval(-2.0, 2.0),
    samples: Iterable[Sample] | None = None,
    accepts: str = FLOATS,
    returns: DType | None = None,
    linear_in: Sequence[tuple[int, ...]] = (),
) -> Elementwise:
    """Register an elementwise primitive.

    Args:
        derivative: One partial, as `Elementwise` describes it, or a tuple with one per operand.
        check_on: Where the tests draw each operand from, unless `samples` are given.
        accepts: The kinds of dtype that the operands may have.
        returns: The result's dtype, if it is not the operands'.
        linear_in: The groups of operands in which the result is jointly linear.
    """
    partials = list(derivative) if isinstance(derivative, Sequence) else [derivative]
    if samples is None:
        intervals = [check_on] * len(partials) if isinstance(check_on, Interval) else check_on
        shapes = [(2, 3), *[(3,)] * (len(partials) - 1)]
        samples = [
            Sample(*(Draw(shape, within) for shape, within in zip(shapes, intervals, strict=True)))
        ]
    return register(
        Elementwise(
            name,
            doc=doc,
            kernel=numpy,
            partials=partials,
            samples=samples,
            accepts=accepts,
            returns=returns,
            linear_in=linear_in,
        )
    )
