"""DeepXDE, unedited, on its Paddle backend, in a process where `paddle` is primgrad."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import framework as fw

PROBLEMS = ["forward", "inverse", "ode_system", "beam", "elasticity", "deeponet", "fractional"]


@pytest.fixture(scope="module", params=["plain", "prim", "compiled"])
def errors(request, tmp_path_factory):
    uses_prim = request.param == "prim"
    settings = {"DDE_BACKEND": "paddle", "PRIM": str(int(uses_prim)), "MPLBACKEND": "agg"}
    python = [sys.executable, *["-m", "framework", "run"] * (request.param == "compiled")]
    finished = subprocess.run(
        [*python, Path(__file__).with_name("deepxde_problems.py"), *PROBLEMS, "checkpoint"],
        env={**os.environ, **settings, "PYTHONPATH": str(Path(fw.__file__).parents[1])},
        cwd=tmp_path_factory.mktemp("deepxde"),
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    results = json.loads(finished.stdout.splitlines()[-1])
    assert results["prim"] == uses_prim
    return results


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_solution_is_within_three_percent_of_the_exact_one(errors, problem):
    assert errors[problem] < 0.03


def test_a_restored_model_trains_on_as_the_original_does(errors):
    assert errors["checkpoint"] == 0
