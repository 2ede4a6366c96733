"""`python -m framework run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import framework as fw

ROOT = Path(fw.__file__).parents[1]
SCRIPT = """
import sys
import paddle
from neighbour import WIDTH

net = paddle.nn.Linear(WIDTH, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
for _ in range(30):
    paddle.tanh(net(paddle.ones([5000, WIDTH]))).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
print(__name__, sys.argv[1:])
sys.exit(3)
"""


def run(*arguments, cwd):
    return subprocess.run(
        [sys.executable, "-m", "framework", "run", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"},
        cwd=cwd,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("flags", [[], ["--eager"]])
def test_a_script_gets_its_arguments_its_folder_and_its_exit_status(flags, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "neighbour.py").write_text("WIDTH = 4")
    (folder / "train.py").write_text(SCRIPT)
    finished = run("--report", *flags, "project/train.py", "--eager", "--", "-h", cwd=tmp_path)
    assert finished.stdout == "__main__ ['--eager', '--', '-h']\n", finished.stderr
    assert finished.returncode == 3
    assert ("ran compiled" in finished.stderr) == (not flags)


def test_a_missing_script_is_named(tmp_path):
    finished = run("absent.py", cwd=tmp_path)
    assert finished.returncode == 2 and "no file absent.py" in finished.stderr


@pytest.mark.parametrize("problem", ["beam", "inverse_lorenz"])
def test_a_deepxde_script_is_compiled_and_gives_eager_s_losses(problem, tmp_path):
    script = [ROOT / "benchmarks/deepxde_scripts.py", "paddle", problem, "--seconds=0"]
    eager, compiled = (run(flag, *script, cwd=tmp_path) for flag in ("--eager", "--report"))
    assert compiled.returncode == 0, compiled.stderr
    losses = [json.loads(x.stdout.splitlines()[-1])["losses"] for x in (eager, compiled)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert "Taylor mode carries" in compiled.stderr and "ran eagerly" not in compiled.stderr
