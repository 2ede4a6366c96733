"""`PyLayer`: a function with a derivative of the user's own."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import prim
from framework.calculus.batching import Batched, unbatch
from framework.calculus.graph_rules import given
from framework.control.blocks import is_opaque
from framework.core.levels import BASE_TAPE, Wrapper, innermost
from framework.core.taped import new_leaf, tape_of
from framework.core.tensor import Tensor, wrap
from framework.dygraph import no_grad
from framework.func.custom.callback import call_back
from framework.func.custom.pylayer_call import Invocation
from framework.func.custom.pylayer_call import PyLayerContext as PyLayerContext
from framework.func.custom.tracing import apply_traced
from prim.errors import NotConcreteError
from prim.kernel_context import numpy_allocator
from prim.layout import expand_dims, zeros_like
from prim.op import Flags, Op
from prim.operand import RECORDER, Attrs
from prim.value import Value


class PyLayer:
    """A function with a derivative of your own. Subclass it, define static methods, and `apply` it.

    - `forward(ctx, *args, **kwargs)` runs with gradients off.
    - `backward(ctx, *grads)` gets a gradient for each tensor result and gives one, or None, for
      each tensor argument. Higher orders differentiate it, through the arguments and the results
      that `ctx` saved.
    - `jvp(ctx, *tangents)` is needed only for forward mode. It gets a tangent for each tensor
      argument and gives one for each tensor result.
    """

    @staticmethod
    def forward(ctx: PyLayerContext, *args: Any, **kwargs: Any) -> Any:
        """Compute the results, and save in `ctx` what `backward` needs."""
        raise NotImplementedError("A PyLayer must define the static method forward(ctx, ...).")

    @staticmethod
    def backward(ctx: PyLayerContext, *grads: Any) -> Any:
        """Turn a gradient for each tensor result into one, or None, for each tensor argument."""
        raise NotImplementedError(
            "This PyLayer has no static method backward(ctx, *grads), so it has no gradient."
        )

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, with `backward` as its derivative."""
        invocation, tensors = Invocation.of(cls, args, kwargs)
        values = [tensor.value for tensor in tensors]
        if RECORDER.get() is None and not any(map(is_opaque, values)):
            return _apply_eagerly(invocation, *tensors)
        try:
            return apply_traced(invocation, values)
        except NotConcreteError:
            return call_back(
                cls.__name__, partial(_apply_eagerly, invocation), values, invocation.has_jvp
            )


class _EagerPyLayer(Op):
    """An eager application. `forward` has run already, so the kernel only hands results over."""

    multiple = True
    reentrant = True

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        # Unless the backward pass is itself recorded, a parameter that `backward` closes over must
        # not put the gradient on a tape.
        is_recorded = any(isinstance(x, Wrapper) for x in (*cotangent, *operands))
        with nullcontext() if is_recorded else no_grad():
            found = _call_rule(partial(attrs["residuals"].vjp, operands, out), cotangent)
        return found if is_recorded else [x if x is None else prim.stop_gradient(x) for x in found]

    def withholds(self, attrs: Attrs) -> Container[int]:
        return attrs["residuals"].withheld

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        return _call_rule(partial(attrs["residuals"].jvp, operands, out), tangents)


_eager_pylayer = _EagerPyLayer(
    "PyLayer", doc="", kernel=lambda *_, residuals: residuals.take_results()
)


def _call_rule(
    rule: Callable[[Sequence[Value | None]], list[Value | None]], seeds: Sequence[Value | None]
) -> list[Value | None]:
    """Return `rule(seeds)`, one example at a time if they are batched and the rule reads elements.

    A Jacobian brings its rows as such a batch.
    """
    try:
        with numpy_allocator():
            return rule(seeds)
    except NotConcreteError:
        top = max(seeds, key=lambda x: getattr(x, "level", 0))
        if type(top) is not Batched:
            raise
    size = top.inner.shape[0]
    level = top.level
    stacks = [x if x is None else unbatch(x, level, size) for x in seeds]
    rows = [
        _call_rule(rule, [x if x is None else prim.gather(x, np.asarray(k)) for x in stacks])
        for k in range(size)
    ]

    def stacked(column: Sequence[Value | None]) -> Value | None:
        if not (found := given(column)):
            return None
        parts = [expand_dims(zeros_like(found[0]) if x is None else x, 0) for x in column]
        return Batched(prim.concat(*parts, axis=0), level)

    return [stacked(column) for column in zip(*rows, strict=True)]


def _apply_eagerly(invocation: Invocation, *tensors: Tensor) -> Any:
    values = [tensor.value for tensor in tensors]
    unwrapped = [
        wrap(innermost(x) if tape_of(x) is None else new_leaf(innermost(x), BASE_TAPE))
        for x in values
    ]
    residuals = invocation.forward(unwrapped)
    return residuals.returned(_eager_pylayer(*values, residuals=residuals))
