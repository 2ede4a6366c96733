"""PaddleScience, unedited, in processes where `paddle` is primgrad.

The expected numbers are those that the same scripts give on Paddle 3.3.1.
"""

import importlib.util
import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from benchmarks.cases import Run
from benchmarks.running import run_process
from tests.legacy.parallel.test_mpi import launch

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("ppsci") is None, reason="`make test` installs PaddleScience"
)

SOLVER = str(Path(__file__).with_name("paddlescience_solver.py"))
ERROR = 0.1908194894853939
PREDICTIONS = [
    0.9813094999737543,
    0.9647315225101161,
    0.9553707605044091,
    0.9508379262402753,
    0.9513476321563169,
]


@pytest.mark.parametrize(("ranks", "options"), [(1, ["--eager"]), (2, [])])
def test_the_solver_trains_evaluates_predicts_and_resumes(ranks, options, tmp_path):
    finished = launch(ranks, "-m", "framework", "run", *options, SOLVER, tmp_path)
    assert finished.returncode == 0, finished.stderr
    for rank in range(ranks):
        found = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert_allclose(found["whole"], [ERROR, *PREDICTIONS], rtol=1e-10)
        assert_allclose(found["resumed"], [ERROR, *PREDICTIONS], rtol=1e-10)
        if ranks == 1:
            assert_allclose(found["exported"], PREDICTIONS, rtol=1e-10)


@pytest.mark.parametrize(
    ("problem", "losses"),
    [
        ("cavity", [2.8326869, 0.6728040, 0.2791476, 0.3319206]),
        ("plate", [4.8111339, 3.0298896, 1.7280416, 0.9155784]),
    ],
)
def test_compiled_training_gives_paddles_losses(problem, losses):
    result = run_process(Run(("paddlescience.py", "fw-auto", problem)), timeout=240)
    assert "failed" not in result, result
    assert_allclose(result["losses"][::3], losses, rtol=1e-4)
