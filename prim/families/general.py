"""Primitives that belong to no family and state each rule themselves, and users' own primitives."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from prim.axis_maps import AxisMap, normalise_axis_map
from prim.families.elementwise import elementwise
from prim.op import Flags, Op, Rule
from prim.operand import Attrs, unwrap
from prim.registry import register
from prim.samples import Interval, Sample
from prim.shapes import Type
from prim.value import Value


class Primitive(Op):
    """A primitive that is given its rules as functions, each taking the attributes as keywords.

    - `infer(*types)` gives the result's `Type`;
    - `axis_map(*types)` gives the result's `AxisMap`;
    - `vjp(cotangent, out, *operands)` gives a cotangent for each operand;
    - `jvp(tangents, out, *operands)` gives the result's tangent;
    - `batch(batched, *operands)` gives the result, batched along axis 0.

    With neither derivative the result is a constant.
    """

    def __init__(
        self,
        name: str,
        *,
        infer: Rule,
        vjp: Rule | None = None,
        jvp: Rule | None = None,
        batch: Rule | None = None,
        axis_map: Rule | None = None,
        multiple: bool = False,
        **declaration: Any,
    ) -> None:
        super().__init__(name, **declaration)
        self._infer = infer
        self._vjp = vjp
        self._jvp = jvp
        self._batch = batch
        self._axis_map = axis_map
        self.multiple = multiple
        self.differentiable = vjp is not None or jvp is not None

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Any:
        return self._infer(*types, **attrs)

    def axis_map(self, types: Sequence[Type], attrs: Attrs) -> Any:
        return None if self._axis_map is None else self._axis_map(*types, **attrs)

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        if self._vjp is None:
            return super().vjp(cotangent, operands, out, wanted, attrs)
        results = unwrap(self._vjp(cotangent, out, *operands, **attrs))
        return results if isinstance(results, tuple) else (results,)

    def has_jvp(self, attrs: Attrs) -> bool:
        return self._jvp is not None

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        if self._jvp is None:
            return super().jvp(tangents, operands, out, attrs)
        return unwrap(self._jvp(tangents, out, *operands, **attrs))

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        if self._batch is None:
            return super().batch(operands, batched, attrs)
        return unwrap(self._batch(batched, *operands, **attrs))


def primitive(name: str, *, numpy: Rule, **declaration: Any) -> Primitive:
    """Register a `Primitive`."""
    return register(Primitive(name, kernel=numpy, **declaration))


def _checked_axis_map(name: str, axis_map: Rule, infer: Rule) -> Rule:
    """Wrap a user's `axis_map`, so that engines get the full form or a clear error."""
    if not callable(axis_map):
        raise TypeError(
            f"register_primitive({name!r}): axis_map must be a function of the operands' types, "
            f"such as `lambda x: (0, None)`, not {axis_map!r}."
        )

    def checked(*types: Type, **attrs: Any) -> AxisMap | None:
        declared = axis_map(*types, **attrs)
        if declared is None:
            return None
        return normalise_axis_map(name, declared, types, infer(*types, **attrs))

    return checked


def register_primitive(
    name: str,
    *,
    numpy: Rule,
    derivative: Rule | Sequence[Rule | None] | None = None,
    check_on: Interval | tuple[float, float] = (-2.0, 2.0),
    infer: Rule | None = None,
    vjp: Rule | None = None,
    jvp: Rule | None = None,
    batch: Rule | None = None,
    samples: Iterable[Sample] | None = None,
    doc: str = "",
    axis_map: Rule | None = None,
) -> Op:
    """Register a user's primitive, and return the op, which can be called on tensors.

    An elementwise op gives `derivative(*operands, out)`, written in ops (a tuple of them if it has
    several operands), and gets every order and every transform from that. Any other op gives
    `infer` and the rules that it needs. Each takes the op's attributes as keywords.

    Args:
        name: The name under which Programs store the op.
        numpy: The kernel, from arrays to an array. It must not write to its operands.
        derivative: The partial derivative along each operand of an elementwise op.
        check_on: An interval on which an elementwise op is smooth, for its default sample.
        infer: `infer(*types)` returns the result's `Type`.
        vjp: `vjp(cotangent, out, *operands)` returns a cotangent for each operand.
        jvp: `jvp(tangents, out, *operands)` returns the result's tangent. A zero tangent is None.
        batch: `batch(batched, *operands)` applies the op to examples that lie along axis 0 of
            the operands whose flag is true.
        samples: Example calls, from which `python -m framework check` tests the op.
        doc: What the op does.
        axis_map: `axis_map(*types)` returns, for each axis of the result, the axis of each
            operand that it follows slice by slice, or None. A row norm has `lambda x: (0,)`.

    Example:
        >>> gudermannian = prim.register_primitive(
        ...     "gudermannian",
        ...     numpy=lambda x: np.arctan(np.sinh(x)),
        ...     derivative=lambda x, out: prim.cos(out),
        ... )
        >>> x = fw.to_tensor(0.0, stop_gradient=False)
        >>> fw.grad(gudermannian(x), x)[0].item()
        1.0
    """
    if (derivative is None) == (infer is None):
        raise ValueError(
            f"register_primitive({name!r}): give `derivative` for an elementwise op, "
            "or else `infer`."
        )
    if infer is not None:
        return primitive(
            name,
            doc=doc,
            numpy=numpy,
            infer=infer,
            vjp=vjp,
            jvp=jvp,
            batch=batch,
            axis_map=None if axis_map is None else _checked_axis_map(name, axis_map, infer),
            samples=samples or (),
        )
    if vjp or jvp or batch or axis_map:
        raise ValueError(
            f"register_primitive({name!r}): `derivative` already supplies vjp, jvp, batch "
            "and axis_map."
        )

    def kernel(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
        # A user's NumPy code may widen float32, and compiled code relies on the inferred type.
        return np.asarray(numpy(*arrays, **attrs), np.result_type(*arrays))

    within = Interval(*check_on)
    return elementwise(
        name, doc=doc, numpy=kernel, derivative=derivative, check_on=within, samples=samples
    )
