"""docs/ops.md lists what the library holds."""

import re
import subprocess
import sys

import framework as fw
from tests.ops_page import PAGE, VARIANTS


def test_the_page_is_current(pytestconfig):
    # A fresh interpreter, because other tests register ops of their own.
    script = (
        "from tests.ops_page import PAGE, render; "
        "assert render() == PAGE.read_text(encoding='utf-8')"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert run.returncode == 0, f"Run `python -m tests.ops_page`.\n{run.stderr}"


def test_the_page_leaves_out_no_function():
    listed = set(re.findall(r"^\| `(\w+)", PAGE.read_text(encoding="utf-8"), re.MULTILINE))
    assert {getattr(fw, name).__name__ for name in fw.ops.__all__} <= {*listed, *VARIANTS}
