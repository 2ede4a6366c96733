"""Random programs in every engine on a GPU, against eager code on the CPU."""

import pytest

from tests.fuzz.edges import generate_edge_case
from tests.fuzz.judge import AGREED, FAILED, judge, shrink
from tests.fuzz.native import generate_native_case
from tests.fuzz.programs import generate
from tests.fuzz.scripts import check_script

pytestmark = pytest.mark.filterwarnings("ignore:.* has no GPU kernel")


@pytest.mark.parametrize("generator", [generate, generate_edge_case, generate_native_case])
def test_the_engines_agree_with_the_cpu(generator):
    outcomes = []
    for program in map(generator, range(12)):
        outcomes.append(judge(program, place="gpu").outcome)
        if outcomes[-1] == FAILED:
            smallest, verdict = shrink(program, "gpu")
            pytest.fail(f"{smallest}\n{verdict.detail}")
    assert outcomes.count(AGREED) >= 10


@pytest.mark.parametrize(
    ("generator", "seed"),
    [
        pytest.param(generate_edge_case, 7175, id="a function of constants rounds as of data"),
        pytest.param(generate, 7212, id="a mask on the host meets a deferred one"),
    ],
)
def test_a_program_that_once_failed(generator, seed):
    assert judge(generator(seed), place="gpu") == (AGREED, "")


@pytest.mark.parametrize("seed", range(8))
def test_a_training_script_under_auto_compile(seed):
    assert check_script(seed, "gpu") is None
