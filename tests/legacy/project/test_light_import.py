"""Tensors and their methods are ready without the packages that are slow to load."""

import subprocess
import sys


def test_import_leaves_the_heavy_packages_unloaded(pytestconfig):
    script = "import sys, framework as fw; (fw.ones([2]) * 2).sum(); print(*sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        check=True,
    )
    own = {f"framework.{name}" for name in ("compiler", "nn", "sparse", "static")}
    heavy = own | {"scipy", "llvmlite"}
    assert "framework.ops" in run.stdout.split()
    assert not heavy.intersection(run.stdout.split())
