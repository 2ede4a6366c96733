"""Values that need a gradient. Applying an op to one leaves a node on the tape."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from operator import attrgetter
from typing import Any

import prim
from framework.core.cuda_driver import DEVICES
from framework.core.lazy import DEFERRER, Lazy, computed
from framework.core.levels import BASE_TAPE, Wrapper, layers
from framework.core.node import SERIALS, Node, Source, Sources
from framework.core.placement import DeviceType, place_of
from framework.core.places import CUDAPlace
from framework.core.symbol import Symbol
from prim.dtypes import INEXACT_KINDS
from prim.families import Composite
from prim.op import Op
from prim.operand import LITERALS, RECORDER, Attrs
from prim.shapes import Type, type_of
from prim.value import HasType, Value

# Tapes up to this level record nothing. `no_grad` raises it; a transform begun inside is above it.
PAUSED_UP_TO: ContextVar[int] = ContextVar("paused_up_to", default=0)
# The tape that `stop_gradient = False` puts a tensor on. A function transform opens its own.
CURRENT_TAPE: ContextVar[int] = ContextVar("current_tape", default=BASE_TAPE)

_new_tuple = tuple.__new__  # Skips NamedTuple's Python-level constructor, on the hottest path.
_new_object = object.__new__


def _of_inner(name: str) -> Any:
    return property(attrgetter(f"inner.{name}"))


class Taped(Wrapper):
    """`inner`, and the place on the tape that it came from.

    A node keeps only inner values, never a `Taped`, so there are no cycles.
    """

    __slots__ = ("operand", "source")
    # What stands for it in pending graphs, once a deferred op has made it or used it.
    operand: Any
    is_tape = True
    shape = _of_inner("shape")
    dtype = _of_inner("dtype")

    def __init__(self, inner: Value, source: Source, level: int) -> None:
        self.inner = inner
        self.source = source
        self.level = level
        self.operand = None

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        deferrer = DEFERRER.get()
        if deferrer is not None:
            result: Any = None
            if len(operands) == 1:
                result = deferrer.repeat_unary(op, self, attrs)
            elif len(operands) == 2 and not attrs:
                result = deferrer.repeat_binary(op, *operands)
            if result is not None:
                return result
        level = self.level
        recorded = RECORDER.get() is not None
        if deferrer is not None and level == BASE_TAPE and not recorded:
            result = deferrer.defer(op, operands, attrs)
            if result is not None:
                return result
        # In a Program the tape only says what depends on what; gradients are expanded later.
        symbolic = recorded and level == BASE_TAPE
        paused = level <= PAUSED_UP_TO.get()
        if isinstance(op, Composite) and not (symbolic or paused or _stays_whole(op)):
            return op.decompose(operands, attrs)

        inners: list[Any] = []
        sources: list[Source | None] = []
        wanted = []
        # Whether only arrays lie underneath, so that a second dispatch would find no engine.
        on_arrays = level == BASE_TAPE and not recorded
        has_lazy = False
        for operand in operands:
            if type(operand) is Taped and operand.level == level:
                sources.append(operand.source)
                wanted.append(True)
                operand = operand.inner
            else:
                sources.append(None)
                wanted.append(False)
            inners.append(operand)
            if type(operand) is Symbol:
                on_arrays = False
            elif type(operand) is Lazy:
                has_lazy = True
        if has_lazy and on_arrays:
            inners = computed(inners)
        if paused:
            return op(*map(_cut, inners, wanted), **attrs)

        result = op.run(inners, attrs) if on_arrays else op(*inners, **attrs)
        multiple = op.multiple
        if not op.differentiable or not (multiple or result.dtype.kind in INEXACT_KINDS):
            return result

        # The node keeps only the type of each value that its rule does not read. While a graph is
        # recorded values cost nothing, and a pending derivative needs them all.
        outputs = result if multiple else (result,)
        if not recorded:
            unread, reads_result = unread_by(op, *wanted)
            for k in unread:
                if type(x := inners[k]) not in LITERALS:
                    inners[k] = _new_tuple(Type, (x.shape, x.dtype))
            if not reads_result and multiple:
                outputs = list(map(type_of, result))
            elif not reads_result:
                outputs = (_new_tuple(Type, (result.shape, result.dtype)),)
        return record(op, inners, attrs, outputs, tuple(sources), result, level)


def record(
    op: Op | None,
    inputs: Any,
    attrs: Attrs,
    outputs: Sequence[HasType],
    sources: Sources,
    result: Any,
    level: int,
) -> Any:
    """Leave a node on the tape of `level`, and return `result` as coming from that node.

    Every tape node is made here. The first five arguments are those of `Node`. For an op with
    several results, `result` is a sequence. Any that cannot carry a gradient stays off the tape.
    """
    # Both objects are filled in here: calls of `__init__` are slow, and this is the hottest path.
    node = _new_object(Node)
    node.op = op
    node.inputs = inputs
    node.attrs = attrs
    node.outputs = outputs
    node.sources = sources
    node.serial = next(SERIALS)
    node.slots = None
    if op is not None and op.multiple:
        return _all_taped(result, node, level)
    taped = _new_object(Taped)
    taped.inner = result
    taped.source = node, 0
    taped.level = level
    taped.operand = None
    return taped


def _all_taped(results: Sequence[Value], node: Node, level: int) -> tuple[Value, ...]:
    taped = [
        Taped(result, (node, k), level) if result.dtype.kind in INEXACT_KINDS else result
        for k, result in enumerate(results)
    ]
    return tuple(taped)


@cache
def unread_by(op: Op, *wanted: bool) -> tuple[list[int], bool]:
    """List the operands that the op's rule does not read, and say whether it reads the result."""
    reads, reads_result = op.saves(wanted)
    return [k for k, is_read in enumerate(reads) if not is_read], reads_result


def _cut(inner: Value, is_taped: bool) -> Value:
    """Take an operand off a paused tape. A graph must hold the cut as an op."""
    return prim.stop_gradient(inner) if is_taped and type(inner) is Symbol else inner


def _stays_whole(op: Composite) -> bool:
    """Tell whether a composite is one node on the tape, and not its decomposition."""
    if op.is_pending and RECORDER.get() is not None:
        return True
    # With no fused derivative, one node would only mean computing the decomposition twice.
    return op.fused_vjp is not None and not prim.is_eager_enabled()


def new_leaf(value: Value, level: int) -> Taped:
    """Make `value` a variable of its own on the tape of `level`. A symbol must be a fresh one."""
    kept: HasType = value if type(value) is Symbol else Type(value.shape, value.dtype)
    if DEVICES and type(value) is not Symbol and isinstance(place := place_of(value), CUDAPlace):
        kept = DeviceType(value.shape, value.dtype, place)
    return record(None, (), {}, (kept,), (), value, level)


def tape_of(value: Value) -> Taped | None:
    """Return the outermost tape wrapper around `value`, if there is one."""
    if type(value) is Taped:
        return value
    return next((layer for layer in layers(value) if type(layer) is Taped), None)
