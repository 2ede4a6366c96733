"""Every example runs in its short form, and the beam demo reaches its accuracy in full."""

import re

import pytest

from tests.manual import ROOT, run_python


def run(directory, *arguments):
    finished = run_python(directory, *arguments, "--out", directory / "new folder")
    # A step that falls back to eager code, or compiles again and again, says so in a warning.
    assert "to_static:" not in finished.stderr
    return finished.stdout


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_short_form_runs(example, tmp_path):
    assert run(tmp_path, example, "--quick")


def test_the_demo_solves_the_beam_to_one_percent(tmp_path):
    printed = run(tmp_path, "-m", "framework", "demo")
    assert float(re.search(r"Relative L2 error.*: ([\d.]+)%", printed)[1]) < 1
    assert (tmp_path / "new folder" / "beam.png").read_bytes().startswith(b"\x89PNG")
