"""The planner that lays out the values of fused loops and of tiles."""

import itertools

import numpy as np
import pytest

from framework.compiler.fusion.liveness import Footprint, plan_scratch


@pytest.mark.parametrize("seed", range(5))
def test_values_that_are_alive_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([64, 128, 640], 60).tolist()
    uses = [rng.integers(max(0, step - 8), step + 1, 3).tolist() for step in range(60)]
    starts, size = plan_scratch(uses, lambda item: Footprint(sizes[item]))

    steps = {item: [k for k, items in enumerate(uses) if item in items] for item in starts}
    for x, y in itertools.combinations(starts, 2):
        if steps[x][0] <= steps[y][-1] and steps[y][0] <= steps[x][-1]:
            assert starts[x] + sizes[x] <= starts[y] or starts[y] + sizes[y] <= starts[x]
    assert size == max(start + sizes[item] for item, start in starts.items())
    assert size < sum(sizes[item] for item in starts) / 2


def test_room_passes_only_between_values_of_one_layout():
    layouts = {"a": "wide", "b": "narrow", "c": "wide"}
    starts, size = plan_scratch([["a"], ["b"], ["c"]], lambda item: Footprint(64, layouts[item]))
    assert (starts, size) == ({"a": 0, "b": 64, "c": 0}, 128)
