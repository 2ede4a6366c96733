"""Deals the registry out to the sweep's files, so that each stays well inside its time limit."""

import subprocess
import sys
from functools import cache
from pathlib import Path

SWEEP_FILES = sorted(Path(__file__).parent.glob("test_registry_sweep_*.py"))


@cache
def library_ops(root):
    # Asked of a fresh interpreter, because other test files register ops of their own.
    script = "import framework, prim; print(*sorted(prim.ops()))"
    return subprocess.run(
        [sys.executable, "-c", script], cwd=root, check=True, capture_output=True, text=True
    ).stdout.split()


def pytest_generate_tests(metafunc):
    if "op_name" in metafunc.fixturenames and metafunc.definition.path in SWEEP_FILES:
        share = SWEEP_FILES.index(metafunc.definition.path)
        metafunc.parametrize(
            "op_name", library_ops(metafunc.config.rootpath)[share :: len(SWEEP_FILES)]
        )
