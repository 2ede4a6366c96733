"""Runs a graph for one set of types, with the precautions that each call's values need."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np

from framework.compiler.backend import Backend, Executable
from framework.compiler.conditions import NO_PRECAUTIONS, Precautions, Risk
from framework.compiler.decisions import Decision
from framework.compiler.effects import is_observable, split_at_effects
from framework.compiler.options import Options
from framework.compiler.passes.units import Survey
from framework.compiler.pipeline import optimise, optimise_survey
from framework.compiler.resizing import PlannedGraph, Planner
from framework.core.collector import collector_paused
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from framework.core.placement import Array, on_host
from framework.core.places import Place
from prim.errors import user_line
from prim.shapes import Type

Facts = TypeVar("Facts")

_VARIANTS_KEPT = 8


class _Trial(NamedTuple):
    """The values of a run that has had no effect yet, and the risks whose conditions failed."""

    values: list[Array]
    failed: set[Risk]


class _Facts(NamedTuple):
    """What the passes say of a variant. The conditions of the late risks follow an effect."""

    decisions: Sequence[Decision]
    risks: Sequence[Risk]
    late_risks: Sequence[Risk] = ()


def _variant_graphs(
    place: Place, options: Options, taken: Precautions, graph: Graph, types: Sequence[Type]
) -> tuple[list[Graph], _Facts]:
    """Run the passes. Effects that must wait for a condition go into a second graph."""
    graph, decisions, risks = optimise(graph, types, options, taken, place)
    if not risks or not any(map(is_observable, graph.nodes)):
        return [graph], _Facts(decisions, risks)
    head, tail, is_early = split_at_effects(graph, len(risks))
    late_risks = [risk for risk, early in zip(risks, is_early, strict=True) if not early]
    return [head, tail], _Facts(decisions, list(compress(risks, is_early)), late_risks)


def _survey_graphs(
    place: Place, options: Options, graph: Graph, types: Sequence[Type]
) -> tuple[list[Graph], Survey]:
    graph, survey = optimise_survey(graph, types, options, place)
    return [graph], survey


class _Variant:
    """The code for some precautions. Its effects wait until its conditions have been read."""

    def __init__(self, executables: Sequence[Executable], facts: _Facts) -> None:
        self._decisions, self.risks, self._late_risks = facts
        self._head = executables[0]
        self._tail = executables[1] if len(executables) > 1 else None
        self.nbytes = sum(executable.nbytes for executable in executables)

    def start(self, arrays: Sequence[Array], is_checked: bool = False) -> _Trial:
        results = self._head.run(arrays) if is_checked else self._head(arrays)
        return _read_conditions(results, self.risks)

    def finish(self, values: list[Array]) -> list[Array]:
        if self._tail is None:
            return values
        results, failed = _read_conditions(self._tail(values), self._late_risks)
        for risk in failed:
            warnings.warn(
                f"The derivatives in this compiled call (at {user_line()}) may have left the "
                "range of their dtype. They follow a collective or a callback, so it cannot be "
                "repeated. Rescale the inputs, or use "
                f"fw.jit.compiler_options(disable=[{risk.value!r}]).",
                RuntimeWarning,
                stacklevel=1,
            )
        return results

    def decisions(self) -> list[Decision]:
        after = self._tail.decisions() if self._tail else []
        return [*self._decisions, *self._head.decisions(), *after]


def _read_conditions(results: list[Array], risks: Sequence[Risk]) -> _Trial:
    count = len(results) - len(risks)
    pairs = zip(risks, results[count:], strict=True)
    return _Trial(results[:count], {risk for risk, holds in pairs if not holds})


class Specialisation:
    """A graph compiled for one set of types and options.

    A call starts with the precautions that the last one ended with, but which results it gives does
    not depend on that. Threads may share one.
    """

    def __init__(
        self, planner: Planner, types: Sequence[Type], options: Options, backend: Backend
    ) -> None:
        self._planner = planner
        self._types = types
        self._options = options
        self._backend = backend
        self._variants: LRUCache[Precautions, _Variant] = LRUCache(_VARIANTS_KEPT)
        self._start_with(NO_PRECAUTIONS)

    @property
    def nbytes(self) -> int:
        """Roughly how much memory the code that the next call starts with holds."""
        return self._first[1].nbytes

    def __call__(self, arrays: Sequence[Array], is_checked: bool = False) -> list[Array]:
        """Run. `is_checked` says that an earlier call has accepted arrays of these types."""
        taken, variant = self._first
        trial = variant.start(arrays, is_checked)
        if trial.failed or taken.coefficients_stay:
            variant, trial = self._settle(taken, trial, arrays)
        return variant.finish(trial.values)

    def decisions(self) -> list[Decision]:
        """List what was decided for the code that the next call starts with."""
        return self._first[1].decisions()

    def _start_with(self, taken: Precautions) -> None:
        self._first = (taken, self._variant(taken))

    def _variant(self, taken: Precautions) -> _Variant:
        if (variant := self._variants.get(taken)) is None:
            with collector_paused():
                graphs, facts = self._plan(_variant_graphs, taken)
                conditions = len(facts.risks), len(facts.late_risks)
                executables = list(map(self._backend.compile, graphs, conditions))
            variant = self._variants.put(taken, _Variant(executables, facts))
        return variant

    def _plan(
        self, passes: Callable[..., tuple[list[Graph], Facts]], *settings: Hashable
    ) -> tuple[Sequence[Graph | PlannedGraph], Facts]:
        settings = (self._backend.place, self._options, *settings)
        key = (passes, *settings, self._backend.target)
        return self._planner.run(partial(passes, *settings), self._types, key)

    def _settle(
        self, taken: Precautions, trial: _Trial, arrays: Sequence[Array]
    ) -> tuple[_Variant, _Trial]:
        """Try other variants until one calls for no further change."""
        trials = {taken: trial}
        while (taken := self._revised(taken, trials[taken], arrays)) not in trials:
            trials[taken] = self._variant(taken).start(arrays)
        # Code without a pass has no condition that would tell when to use it again.
        self._start_with(taken._replace(avoided=frozenset()))
        return self._variant(taken), trials[taken]

    def _revised(self, taken: Precautions, trial: _Trial, arrays: Sequence[Array]) -> Precautions:
        """Take the cheapest precaution that a trial calls for, or drop one that it did not need."""
        # The other conditions may then have been computed from wrong values.
        for risk in (Risk.KERNEL, Risk.ORDER):
            if risk in trial.failed:
                return taken.avoiding(risk)
        must_stay = Risk.COEFFICIENT in trial.failed
        if must_stay != taken.coefficients_stay and Risk.COEFFICIENT in self._variant(taken).risks:
            return taken._replace(coefficients_stay=must_stay)
        needs_reverse_mode = False
        if Risk.STREAM in trial.failed:
            executable, survey = self._surveyor
            *readings, values_are_finite = map(on_host, executable(arrays))
            rates = survey.rates(readings)
            if (units := survey.units_for(rates, taken.units)) != taken.units:
                return taken._replace(units=units)
            # The condition also fails for a stream of true zeros, or a NaN that is masked later.
            overflowed = bool(values_are_finite) and not all(map(_is_finite, trial.values))
            needs_reverse_mode = overflowed or survey.is_too_wide(rates)
        if Risk.LATE_FACTOR in trial.failed:
            return taken.avoiding(Risk.LATE_FACTOR)
        return taken.avoiding(Risk.STREAM) if needs_reverse_mode else taken

    @cached_property
    def _surveyor(self) -> tuple[Executable, Survey]:
        with collector_paused():
            (graph,), survey = self._plan(_survey_graphs)
            return self._backend.compile(graph), survey


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(on_host(array)).all())
