"""Records ops as a pending graph. A repeated op costs one look-up, and infers no type."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter
from threading import get_ident
from typing import Any

import numpy as np
from numpy import ndarray

import prim
from framework.core.cuda_driver import DEVICES
from framework.core.device_array import DeviceArray
from framework.core.lazy import Lazy, computed, concrete
from framework.core.levels import BASE_TAPE
from framework.core.node import SERIALS, Source, Sources
from framework.core.placement import device_among
from framework.core.places import CPU, Place
from framework.core.taped import PAUSED_UP_TO, Taped, record
from framework.deferred.applications import (
    Ancestry,
    Application,
    Operands,
    Recipe,
    Variable,
    operand_for,
)
from framework.deferred.gathering import gather
from framework.deferred.runner import SIGNATURES, Runner
from framework.deferred.signatures import Signature, Timing, check_indices
from prim.errors import source_line
from prim.families import Composite
from prim.kernel_context import KERNEL_CONTEXT
from prim.observers import OBSERVERS
from prim.op import Flags, Op
from prim.operand import LITERALS, RECORDER, Attrs

# So many ops off the tape are run even if nothing reads them.
_MOST_PENDING = 128

_ARRAYS = frozenset({ndarray, DeviceArray})
_shape = attrgetter("shape")
_dtype = attrgetter("dtype")


class Deferrer:
    """Takes the ops of one thread, for as long as it is inside one `auto_compile` block.

    The tape works as in eager code, above `Lazy` values. A tensor on it waits until it is read. One
    off the tape joins the next run, so that it does not keep all that led to it alive.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._budget = runner.budget
        # None once the block has ended. Other threads may inherit the block's context.
        self._thread: int | None = get_ident()
        # The results off the tape since the last run, and the signature of the first.
        self._untaped: list[weakref.ref[Lazy]] = []
        self._first: Signature | None = None
        # The numbers on the tape since the last run, and those that it left, if it was early.
        self._numbers: list[weakref.ref[Lazy]] = []
        self._passed_over: list[weakref.ref[Lazy]] = []
        # The cost of each op since the last run.
        self._costs: list[float] = []

    def repeat_unary(self, op: Op, x: Taped, attrs: Attrs) -> Taped | None:
        """Do as `defer` would for a plain op that it has seen, and return None for any other."""
        operand = x.operand
        if operand is None or self._is_held_up():
            return None
        try:
            signature = SIGNATURES.get((op, *attrs.items(), operand.shape, operand.dtype, True))
        except TypeError:  # An attribute is a list or an array.
            return None
        if signature is None or not signature.is_plain:
            return None
        return self._append_plain(signature, (operand,), (x.source,))

    def repeat_binary(self, op: Op, x: Any, y: Any) -> Taped | None:
        """Like `repeat_unary`, for two operands of one dtype. One may be an array."""
        if self._is_held_up():
            return None
        x_source = y_source = None
        if type(x) is Taped:
            x_source = x.source
            x = operand_for(x) if x.operand is None else x.operand
        elif type(x) not in _ARRAYS:
            return None
        if type(y) is Taped:
            y_source = y.source
            y = operand_for(y) if y.operand is None else y.operand
        elif type(y) not in _ARRAYS:
            return None
        if x is None or y is None or (dtype := x.dtype) is not y.dtype:
            return None
        key = op, x.shape, dtype, x_source is not None, y.shape, dtype, y_source is not None
        signature = SIGNATURES.get(key)
        if signature is None or not signature.is_plain:
            return None
        return self._append_plain(signature, (x, y), (x_source, y_source))

    def repeat_with_number(self, op: Op, x: Taped, number: float) -> Taped | None:
        """Like `repeat_unary`, with a Python number as a second operand."""
        operand = x.operand
        if operand is None or self._is_held_up():
            return None
        key: tuple[Any, ...] = op, operand.shape, operand.dtype, True, type(number)
        signature = SIGNATURES.get(key)
        if signature is None or not signature.is_plain:
            return None
        array = KERNEL_CONTEXT.copy().run(np.asarray, number, operand.dtype)
        return self._append_plain(signature, (operand, array), (x.source, None))

    def defer(self, op: Op, operands: Sequence[Any], attrs: Attrs, waits: bool = False) -> Any:
        """Record an op and return its result, or return None to leave it to the eager engine.

        No array may be written to later. A small op that is off the tape, and whose operands are
        ready, is left unless it `waits`.
        """
        if self._budget.rest > 0:
            self._budget.rest -= 1
            return None
        if OBSERVERS or self._thread != get_ident():
            return None
        is_taping = op.differentiable and not PAUSED_UP_TO.get()
        key: tuple[Any, ...] = (op, *attrs.items()) if attrs else (op,)
        inputs: list[Any] = []
        sources: list[Source | None] = []
        for x in operands:
            if type(x) is Taped and x.level == BASE_TAPE:
                if is_taping:
                    operand = x.operand
                    if operand is None and (operand := operand_for(x)) is None:
                        return None
                    key += operand.shape, operand.dtype, True
                    inputs.append(operand)
                    sources.append(x.source)
                    waits = True
                    continue
                x = x.inner
            kind = type(x)
            if kind is Lazy:
                # What an earlier run left out is computed now, so that no chain of runs builds up.
                if x.application.plan is None and x.application.operands is not None:
                    waits = True
                else:
                    x = x.array()
                key += x.shape, x.dtype, False
            elif kind in _ARRAYS:
                key += x.shape, x.dtype, False
            elif kind in LITERALS:
                key += (kind,)
            elif isinstance(x, np.generic):
                x = np.asarray(x)
                key += x.shape, x.dtype, False
            else:
                return None
            inputs.append(x)
            sources.append(None)

        try:
            signature = SIGNATURES.get(key)
        except TypeError:  # An attribute is a list or an array.
            return None
        if signature is None:
            if waits and _can_spell_out(op, attrs) and self._budget.keeps_changing(op, attrs):
                return self._spell_out(op, operands, attrs)
            wanted = tuple([source is not None for source in sources])
            signature = self.runner.new_signature(key, op, inputs, attrs, wanted)
        if not signature.is_plain:
            if signature.timing is not Timing.LATER:
                return self._defer_with_care(signature, inputs, tuple(sources), waits)
            if not (waits or signature.is_heavy):
                return None
        for k, dtype in signature.numbers:
            inputs[k] = KERNEL_CONTEXT.copy().run(np.asarray, inputs[k], dtype)
        append = self._append_plain if signature.is_plain else self.append
        return append(signature, inputs, tuple(sources))

    def signature(self, op: Op, inputs: Sequence[Any], attrs: Attrs, wanted: Flags) -> Signature:
        """Look up the signature of an `EngineOp`."""
        key = op, *attrs.values(), wanted, *map(_shape, inputs), *map(_dtype, inputs)
        return SIGNATURES.get(key) or self.runner.new_signature(key, op, inputs, attrs, wanted)

    def append(
        self,
        signature: Signature,
        inputs: list[Any],
        sources: Sources | None,
        ancestry: Ancestry | None = None,
        joins_next_run: bool = True,
    ) -> Any:
        """Add an application, and return its result or its results.

        With None for `sources` they are off the tape. A gradient has an `ancestry`.
        """
        is_taped = signature.is_taped and sources is not None
        if not is_taped and len(self._untaped) >= _MOST_PENDING:
            self._run_if_due(signature, inputs)
        application = self._new_application(signature, inputs)
        application.history = ancestry and ancestry.history
        op = signature.op
        results = list(map(application.result, range(len(signature.types))))
        result = results if op.multiple else results[0]
        if is_taped:
            assert sources is not None
            recipe = Recipe()
            recipe.application = application
            recipe.operands = inputs
            recipe.sources = sources
            recipe.nested = ancestry
            taped = record(op, recipe, signature.attrs, signature.types, sources, result, BASE_TAPE)
            application.serial = (taped[0] if op.multiple else taped).source[0].serial
            return taped
        application.serial = next(SERIALS)
        if joins_next_run and self._thread is not None:
            if not self._untaped:
                self._first = signature
            self._untaped += map(weakref.ref, results)
        return result

    def compute(self, needed: Sequence[Lazy], *, early: bool = True) -> None:
        """Run what gives these values their elements, and with it what is off the tape."""
        numbers = self._numbers
        read_next = self._read_next(needed) if early else []
        others = [*read_next, *self._begin_run()]
        self._passed_over = numbers if early else []
        for place in dict.fromkeys(x.place for x in (*needed, *others)) if DEVICES else (CPU,):
            batch = gather(_on(place, needed), _on(place, others))
            if batch.applications:
                self.runner.run(batch)
                if early:
                    self.runner.journal.ran_early()

    def run_step(self, op: Op, inputs: list[Any], attrs: Attrs) -> Sequence[ndarray]:
        """Apply an optimizer's step in one graph with its gradients, and return the results."""
        signature = self.signature(op, inputs, attrs, (False,) * len(inputs))
        application = self._new_application(signature, inputs)
        application.serial = next(SERIALS)
        others = self._begin_run()
        self._passed_over = []
        self.runner.run(gather([], _on(application.place, others), application))
        if DEVICES:
            self.compute([x for x in others if x.place != application.place], early=False)
        return application.results

    def close(self, *, finish: bool) -> None:
        """Take no more ops. With `finish`, run those that are off the tape."""
        self._thread = None
        if finish and self._untaped:
            self.compute([], early=False)

    def _begin_run(self) -> list[Lazy]:
        """Begin a run. Return the results off the tape that are still alive, newest first."""
        untaped = self._untaped
        self._untaped = []
        self._numbers = []
        self._costs = []
        return _alive(untaped)

    def _read_next(self, needed: Sequence[Lazy]) -> list[Lazy]:
        """Predict the numbers whose reads will follow this one, as those of a loss's terms do.

        They share most of their work, which each run of its own would repeat.
        """
        if len(needed) != 1 or not needed[0].application.signature.is_number:
            return []
        ops = self._budget.read_in_a_row
        if any(ref() is needed[0] for ref in self._passed_over):
            ops.add(needed[0].application.signature.op)
        return [x for x in _alive(self._numbers) if x.application.signature.op in ops]

    def _spell_out(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Apply `op` as others that take its attributes as operands, and so as inputs."""
        if isinstance(op, Composite):
            return op.decompose(operands, attrs)
        return self.defer(prim.pow, (*operands, attrs["exponent"]), {}, waits=True)

    def _is_held_up(self) -> Any:
        """Tell whether anything but the operands keeps an op from being deferred on the tape."""
        return (
            self._budget.rest
            or OBSERVERS
            or PAUSED_UP_TO.get()
            or RECORDER.get() is not None
            or self._thread != get_ident()
        )

    def _append_plain(self, signature: Signature, inputs: Operands, sources: Sources) -> Taped:
        """Do as `append` would, without its choices, for most of the ops of a step."""
        lazy = Lazy()
        recipe = Recipe()
        application = self._new_application(signature, inputs)
        lazy.application = recipe.application = application
        lazy.index = 0
        types = signature.types
        lazy.shape, lazy.dtype = types[0]
        recipe.operands = inputs
        recipe.sources = sources
        recipe.nested = None
        taped = record(signature.op, recipe, signature.attrs, types, sources, lazy, BASE_TAPE)
        taped.operand = lazy
        application.serial = taped.source[0].serial
        if signature.is_number:
            self._numbers.append(weakref.ref(lazy))
        return taped

    def _new_application(self, signature: Signature, inputs: Operands) -> Application:
        costs = self._costs
        costs.append(signature.cost)
        if len(costs) > self._budget.longest:
            self._budget.outgrown(sum(costs))
        application = Application()
        application.deferrer = self
        application.signature = signature
        application.place = self._settle(inputs) if DEVICES else CPU
        application.operands = inputs
        application.results = signature.unknown
        application.history = application.plan = None
        application.line = source_line() if self.runner.wants_lines else None
        return application

    def _settle(self, inputs: Operands) -> Place:
        """Find where an op runs. A graph has one place, so operands on the host run now."""
        place = device_among("auto_compile", inputs)
        if place != CPU:
            computed(x for x in inputs if type(x) is Lazy and x.place == CPU)
        return place

    def _run_if_due(self, signature: Signature, inputs: Sequence[Any]) -> None:
        # Cut before an op like the first, so that a loop is cut into graphs that repeat.
        if signature is self._first or len(self._untaped) >= 4 * _MOST_PENDING:
            self.compute([x for x in inputs if type(x) is Lazy and x.is_pending], early=False)

    def _defer_with_care(
        self, signature: Signature, inputs: list[Any], sources: tuple[Any, ...], waits: bool
    ) -> Any:
        """Record an op that may raise, after doing as much of it as shows that it will not."""
        if signature.timing is Timing.EAGERLY or not waits:
            return None
        inputs = signature.op.typed(inputs)
        if signature.timing is Timing.LATER_IF_IN_RANGE:
            inputs = [concrete(x) if x.dtype.kind in "iu" else x for x in inputs]
            if not signature.is_taped and Lazy not in map(type, inputs):
                return None
            check_indices(signature, inputs)
            return self.append(signature, inputs, sources)
        if not signature.is_taped:
            return None
        op = signature.op
        arrays = computed(x.array if type(x) is Variable else x for x in inputs)
        results = op.run(arrays, signature.attrs)
        taped = self.append(signature, inputs, sources)
        first = taped[0] if op.multiple else taped
        first.inner.application.fill(results if op.multiple else [results])
        return taped


def _alive(references: Sequence[weakref.ref[Lazy]]) -> list[Lazy]:
    """List the values that something still refers to, newest first."""
    return [lazy for ref in reversed(references) if (lazy := ref()) is not None]


def _on(place: Place, values: Sequence[Lazy]) -> Sequence[Lazy]:
    return [x for x in values if x.place == place] if DEVICES else values


def _can_spell_out(op: Op, attrs: Attrs) -> bool:
    # Whole and half exponents have kernels and derivatives of their own, which treat zero apart.
    return 2 * attrs["exponent"] % 1 > 0 if op is prim.power else isinstance(op, Composite)
