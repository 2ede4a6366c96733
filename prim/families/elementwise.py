"""Ops that act on each element alone, and broadcast. They state their partial derivatives."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from prim.axis_maps import AxisMap, broadcast_axes
from prim.dtypes import DType
from prim.errors import DTypeError
from prim.layout import add_up, align_batch, broadcast, times, unbroadcast
from prim.op import LARGE, Flags, Op, Rule
from prim.operand import LITERALS, Attrs, Handle
from prim.registry import register
from prim.samples import Draw, Interval, Sample
from prim.shapes import Shape, Type, broadcast_shapes
from prim.value import Value

FLOATS, NUMBERS, BITS, ANY = "f", "fiu", "iub", "fiub"
_KIND_NAMES = {FLOATS: "floating", NUMBERS: "numeric", BITS: "integer or bool"}


class Sloped(NamedTuple):
    """Stands for the result of a unary op whose rule does not read it, when the slope is known already."""

    shape: Shape
    dtype: DType
    slope: Value


class Elementwise(Op):
    """`partials[k](*operands, out, **attrs)` is the slope along operand `k`.

    A partial may also be a constant, or None for zero. A parameter whose name starts with an
    underscore is not read, so the tape does not keep that array.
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
        self.partials, self.accepts, self.returns = tuple(partials), accepts, returns
        # The groups of operands in which the result is jointly linear, the others being fixed.
        self.linear_in = tuple(linear_in)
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
        return broadcast_axes([t.shape for t in types])

    def partial(self, k: int, operands: Sequence[Value], out: Value, attrs: Attrs) -> Value:
        """The slope along operand `k`: a value that broadcasts to the result, a number, or None."""
        rule = self.partials[k]
        if not callable(rule):
            return rule
        if type(out) is Sloped:
            return out.slope
        slope = rule(*operands, out, **attrs) if attrs else rule(*operands, out)
        return slope if type(slope) is ndarray or not isinstance(slope, Handle) else slope.value

    def takes_part(self, k: int, operands: Sequence[Value]) -> Value:
        """False where the result does not depend on operand `k` at all. None if there is no such place."""
        return None

    def scale(
        self, k: int, change: Value, operands: Sequence[Value], out: Value, attrs: Attrs
    ) -> Value:
        """`change` times the slope along operand `k`. A diagonal Jacobian is its own transpose."""
        if self.partials[k] == 1:
            return change
        slope = self.partial(k, operands, out, attrs)
        if (
            type(slope) is ndarray and slope.size < LARGE
        ):  # Most of an eager backward pass, so it comes first.
            return change * slope
        if slope is None:
            return None
        if type(slope) in LITERALS and slope in (1, -1):
            return change if slope == 1 else -change
        return times(change, slope)

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        reads = [read for read, is_wanted in zip(self._reads, wanted, strict=True) if is_wanted]
        *operands, out = (any(read[k] for read in reads) for k in range(len(wanted) + 1))
        return tuple(operands), out

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        if len(wanted) == 1:
            return (self.scale(0, cotangent, operands, out, attrs) if wanted[0] else None,)
        results: list[Value] = [None] * len(wanted)
        for k, operand in enumerate(operands):
            if wanted[k] and (scaled := self.scale(k, cotangent, operands, out, attrs)) is not None:
                results[k] = (
                    scaled if scaled.shape == operand.shape else unbroadcast(scaled, operand.shape)
                )
        return results

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        total = add_up(
            [
                self.scale(k, t, operands, out, attrs)
                for k, t in enumerate(tangents)
                if t is not None
            ]
        )
        return None if total is None else broadcast(total, out.shape)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        return self(*align_batch(operands, batched), **attrs)


def common_dtype(types: Sequence[Type], accepts: str = ANY) -> DType:
    """The dtype that all the operands share, which must be of one of the kinds in `accepts`."""
    dtype = types[0].dtype
    for other in types:
        if other.dtype != dtype:
            raise DTypeError("the operands must have one dtype; cast one of them")
    if dtype.kind not in accepts:
        raise DTypeError(f"needs {_KIND_NAMES[accepts]} operands")
    return dtype


def _parameters_read(rule: Rule | float | None, count: int) -> Flags:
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
    """Register an elementwise primitive. `derivative` is one partial, or a tuple with one per operand."""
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
