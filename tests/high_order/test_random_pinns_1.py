"""The first half of the seeds. Each half stays well inside the time limit of a file."""

import pytest

from tests.random_pinns import assert_modes_agree


@pytest.mark.parametrize("seed", range(24))
def test_random_networks_agree(seed):
    assert_modes_agree(seed)
