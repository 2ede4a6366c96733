"""The fuzzer's programs give the same bits, or the same error, from a plan as from a first call."""

import numpy as np
import pytest

import framework as fw
from tests.changing_sizes import without_plans
from tests.fuzz import engines
from tests.fuzz.programs import generate


def resized(program, old, new):
    """Give each axis of the inputs that has the size `old` the size `new`."""
    steps = list(program.steps)
    for k, array in program.inputs().items():
        shape = [new if size == old else size for size in array.shape]
        steps[k] = steps[k]._replace(array=np.resize(array, shape))
    return program._replace(steps=steps)


def outcome(program):
    try:
        return fw.tree.flatten(engines.compiled(program))[0]
    except (ValueError, IndexError, TypeError, NotImplementedError) as error:
        return [np.array(repr(error))]


def count_reuses(seed):
    """Check one program at several sizes, and count those for which no pass ran."""
    program = generate(seed)
    sizes = {size for array in program.inputs().values() for size in array.shape}
    longest = max(sizes, default=0)
    others = np.random.default_rng(seed).permutation([*sizes, 1, 2, 16, 20, 21, 24, 64])
    reuses = 0
    with without_plans() as runs:
        for size in [longest, 22, 23, *others[:5].tolist()]:
            variant = resized(program, longest, size)
            before = runs.passes
            found = outcome(variant)
            if runs.passes > before:
                continue
            with without_plans() as fresh_runs:
                expected = outcome(variant)
            reuses += bool(fresh_runs.passes)
            for result, reference in zip(found, expected, strict=True):
                np.testing.assert_array_equal(result, reference, f"{size}: {variant}", strict=True)
    return reuses


@pytest.mark.parametrize("start", range(0, 60, 20))
def test_plans_change_no_result(start):
    assert sum(map(count_reuses, range(start, start + 20))) >= 20
