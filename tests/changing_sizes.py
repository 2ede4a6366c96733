"""Counts runs of the compiler's passes, and checks reused plans against fresh ones."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from framework.compiler import CompiledGraph, specialisation
from framework.compiler.cpu import routine
from framework.compiler.resizing import planner
from framework.core.lru_cache import LRUCache
from tests.pinn_cases import Step, assert_agree


class Runs:
    """How often the passes have run, and how often a graph was scheduled."""

    passes = 0
    schedules = 0

    def counting(self, name, function):
        def counted(*args, **kwargs):
            setattr(self, name, getattr(self, name) + 1)
            return function(*args, **kwargs)

        return counted


@contextmanager
def without_plans():
    """Run a block as if nothing had been compiled before, and count what it compiles."""
    runs = Runs()
    with (
        mock.patch.multiple(
            planner,
            _histories=LRUCache(planner._STRUCTURES_NOTED),
            _plans=LRUCache(planner._STRUCTURES_PLANNED),
        ),
        mock.patch.multiple(
            specialisation,
            optimise=runs.counting("passes", specialisation.optimise),
            optimise_survey=runs.counting("passes", specialisation.optimise_survey),
        ),
        mock.patch.object(routine, "Schedule", runs.counting("schedules", routine.Schedule)),
    ):
        yield runs


def with_rows(step, rows):
    """Trace a step again, for points with another number of rows."""
    *params, points = step.arrays
    new = np.random.default_rng(rows).uniform(-1, 1, (rows, *points.shape[1:]))
    return Step(step.loss, params, [new.astype(points.dtype)])


def assert_same_as_fresh(step):
    """Whatever was compiled before, the bits and the passes' decisions must be a first call's."""
    results = step.compiled()
    with without_plans():
        fresh = CompiledGraph(step.graph)
        for result, expected in zip(results, fresh(step.arrays), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
        assert passes_in(step.explain()) == passes_in(fresh.explain(step.arrays))


def passes_in(explanation):
    # Buffers whose sizes only happen to be alike share room in one plan, and not in another.
    return [line for line in explanation.splitlines() if not line.startswith("native code")]


def check_row_counts(step, seed):
    """Check ordinary row counts, a small one, and those that equal some width."""
    rng = np.random.default_rng(seed)
    widths = sorted({size for param in step.arrays[:-1] for size in param.shape if size > 3})
    *ordinary, last = rng.choice(np.arange(100, 200), 4, replace=False).tolist()
    with without_plans():
        for rows in [*ordinary, *widths, int(rng.integers(4, 20)), last]:
            resized = with_rows(step, rows)
            assert_agree(resized.compiled(), resized.eager())
        assert_same_as_fresh(resized)
