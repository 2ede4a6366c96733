"""The names of the ops that the library itself registers."""

import subprocess
import sys
from functools import cache
from pathlib import Path


@cache
def library_ops():
    # Asked of a fresh interpreter, because test files register ops of their own.
    script = "import framework, prim; print(*sorted(prim.ops()))"
    root = Path(__file__).parents[1]
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=root, check=True, capture_output=True, text=True
    )
    return run.stdout.split()
