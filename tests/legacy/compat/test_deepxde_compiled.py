"""DeepXDE's training step, wrapped in `to_static` by hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

from numpy.testing import assert_allclose

import framework as fw


def test_it_trains_as_eager_code_does_and_skips_its_python(tmp_path):
    settings = {"DDE_BACKEND": "paddle", "MPLBACKEND": "agg"}
    finished = subprocess.run(
        [sys.executable, Path(__file__).with_name("deepxde_compiled.py")],
        env={**os.environ, **settings, "PYTHONPATH": str(Path(fw.__file__).parents[1])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    for eager, compiled in json.loads(finished.stdout.splitlines()[-1]):
        assert_allclose(compiled["losses"], eager["losses"], rtol=1e-8)
        # One trace for each of three sets of points, and a deferred call for each new set.
        assert compiled["traced"] and compiled["runs"] == 5
