"""Records ops as a pending graph. A repeated op costs one look-up, and infers no type."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter
from threading import get_ident
from typing import Any

import numpy as np
from numpy import ndarray

from framework.core.lazy import Lazy, computed, concrete
from framework.core.levels import BASE_TAPE
from framework.core.node import SERIALS, Node, Source
from framework.core.taped import PAUSED_UP_TO, Taped, record
from framework.deferred.applications import Application, History, Recipe, Variable, operand_for
from framework.deferred.gathering import gather
from framework.deferred.runner import SIGNATURES, Runner
from framework.deferred.signatures import Signature, Timing, check_indices
from prim.errors import source_line
from prim.kernel_context import KERNEL_CONTEXT
from prim.observers import OBSERVERS
from prim.op import Flags, Op
from prim.operand import LITERALS, Attrs

# So many ops off the tape are run even if nothing reads them.
_MOST_PENDING = 128

_new_object = object.__new__  # These skip Python-level constructors, on the hottest path.
_new_tuple = tuple.__new__
_shape = attrgetter("shape")
_dtype = attrgetter("dtype")
_LATER = Timing.LATER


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
        # The number of ops since the last run, and their cost.
        self._count = 0
        self._cost = 0.0

    def defer(self, op: Op, operands: Sequence[Any], attrs: Attrs, waits: bool = False) -> Any:
        """Record an op and return its result, or return None to leave it to the eager engine.

        No operand has a wrapper other than the base tape's, and no array is written to later. A
        small op that is off the tape, and whose operands are ready, is left unless it `waits`.
        """
        if self._budget.rest > 0:
            self._budget.rest -= 1
            return None
        if OBSERVERS or self._thread != get_ident():
            return None
        is_taping = op.differentiable and not PAUSED_UP_TO.get()
        key: list[Any] = [op, *attrs.items()] if attrs else [op]
        inputs: list[Any] = []
        sources: list[Source | None] = []
        for x in operands:
            if type(x) is Taped:
                if is_taping:
                    source = x.source
                    inner: Any = x.inner
                    if type(inner) is not Lazy or inner.application.serial != source[0].serial:
                        inner = operand_for(x)
                        if inner is None:
                            return None
                    key += inner.shape, inner.dtype, True
                    inputs.append(inner)
                    sources.append(source)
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
                key += x.shape, x.dtype
            elif kind in LITERALS:
                key.append(kind)
            elif kind is ndarray or isinstance(x, np.generic):
                x = np.asarray(x)
                key += x.shape, x.dtype
            else:
                return None
            inputs.append(x)
            sources.append(None)

        try:
            signature = SIGNATURES.get(tuple(key))
        except TypeError:  # An attribute is a list or an array.
            return None
        if signature is None:
            wanted = tuple([source is not None for source in sources])
            signature = self.runner.new_signature(tuple(key), op, inputs, attrs, wanted)
        if signature.timing is not _LATER:
            return self._defer_with_care(signature, inputs, tuple(sources), waits)
        if not (waits or signature.is_heavy):
            return None
        for k, dtype in signature.numbers:
            inputs[k] = KERNEL_CONTEXT.copy().run(np.asarray, inputs[k], dtype)
        if not signature.is_taped or op.multiple:
            return self.append(signature, inputs, tuple(sources))
        # What `append` would do, without its loops, for most of the ops of a training step.
        application = self._new_application(signature, inputs, None)
        lazy = _new_object(Lazy)
        lazy.application = application
        lazy.index = 0
        lazy.shape, lazy.dtype = signature.types[0]
        origins = tuple(sources)
        recipe = _new_tuple(Recipe, (application, inputs, origins, None, None))
        taped = record(op, recipe, attrs, (lazy,), origins, lazy, BASE_TAPE)
        application.serial = taped.source[0].serial
        return taped

    def signature(self, op: Op, inputs: Sequence[Any], attrs: Attrs, wanted: Flags) -> Signature:
        """Look up the signature of an `EngineOp`."""
        key = op, *attrs.values(), wanted, *map(_shape, inputs), *map(_dtype, inputs)
        return SIGNATURES.get(key) or self.runner.new_signature(key, op, inputs, attrs, wanted)

    def append(
        self,
        signature: Signature,
        inputs: list[Any],
        sources: tuple[Source | None, ...] | None,
        history: History | None = None,
        path: Mapping[Node, Recipe] | None = None,
        joins_next_run: bool = True,
    ) -> Any:
        """Add an application, and return its result or its results.

        With None for `sources` they are off the tape. `history` and `path` are a gradient's.
        """
        is_taped = signature.is_taped and sources is not None
        if not is_taped and len(self._untaped) >= _MOST_PENDING:
            self._run_if_due(signature, inputs)
        application = self._new_application(signature, inputs, history)
        results: list[Lazy] = []
        for shape, dtype in signature.types:
            lazy = _new_object(Lazy)
            lazy.application = application
            lazy.index = len(results)
            lazy.shape = shape
            lazy.dtype = dtype
            results.append(lazy)
        op = signature.op
        result = tuple(results) if op.multiple else lazy
        if is_taped:
            assert sources is not None
            recipe = _new_tuple(Recipe, (application, inputs, sources, history, path))
            taped = record(op, recipe, signature.attrs, results, sources, result, BASE_TAPE)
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
        batch = gather(needed, self._begin_run())
        if batch.applications:
            self.runner.run(batch)
            if early:
                self.runner.journal.ran_early()

    def run_step(self, op: Op, values: Sequence[Any], attrs: Attrs) -> list[ndarray]:
        """Apply an optimizer's step in one graph with its gradients, and return the results."""
        inputs = [x if type(x) is ndarray or type(x) is Lazy else np.asarray(x) for x in values]
        signature = self.signature(op, inputs, attrs, (False,) * len(inputs))
        application = self._new_application(signature, inputs, None)
        application.serial = next(SERIALS)
        self.runner.run(gather([], self._begin_run(), application))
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
        self._count = 0
        self._cost = 0.0
        return [lazy for ref in reversed(untaped) if (lazy := ref()) is not None]

    def _new_application(
        self, signature: Signature, inputs: list[Any], history: History | None
    ) -> Application:
        self._count += 1
        self._cost += signature.cost
        if self._count > self._budget.longest:
            self._budget.outgrown(self._cost)
        application = _new_object(Application)
        application.deferrer = self
        application.signature = signature
        application.operands = inputs
        application.history = history
        application.results = [None] * len(signature.types)
        application.plan = None
        application.line = source_line() if self.runner.wants_lines else None
        return application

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
