"""The harness, on a stand-in script: nothing here is timed."""

import pytest

from benchmarks import __main__ as command
from benchmarks import time_to_accuracy
from benchmarks.cases import CASES, Run
from benchmarks.report import END, begin_marker, write_page
from benchmarks.results import Results
from benchmarks.running import FOLDER, run_case

SCRIPT = """
import json, sys, time
ms, loss = map(float, sys.argv[1:])
time.sleep(60 * (ms < 0))
print(json.dumps({"ms": ms, "losses": [loss]}))
"""


@pytest.fixture
def engine(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    return lambda ms, loss=1.0, peer=True: Run((str(script), str(ms), str(loss)), peer)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    page = tmp_path / "performance.md"
    page.write_text(f"Before.\n{begin_marker('derivatives')}\nStale.\n{END}\nAfter.\n")

    def run(name, case):
        monkeypatch.setitem(CASES, name, case)
        status = command.main(
            ["--only", name, "--rounds=1", f"--results={tmp_path / 'r.json'}", f"--page={page}"]
        )
        return status, page.read_text()

    return run


def test_every_case_names_a_script_that_exists():
    assert all(
        (FOLDER / run.command[0]).exists() for case in CASES.values() for run in case.values()
    )


def test_later_runs_merge_and_losses_are_shown_like_wins(bench, engine, tmp_path):
    bench("ks", {"fw-jit": engine(2, peer=False), "torch": engine(30), "jax-fwd": engine(10)})
    status, page = bench("tanh6", {"fw-jit": engine(4, peer=False), "jax": engine(2)})
    assert status == 0
    assert page.startswith("Before.") and f"{END}\nAfter.\n" in page and "Stale" not in page
    assert page.count("| ks | 2 | 10 (jax-fwd) | 5x |") == 1
    # In its own table, and in that of the losses.
    assert page.count("| tanh6 | 4 | 2 (jax) | **0.5x, slower** |") == 2
    assert "| plate | - | - | - |" in page
    assert list(Results.load(tmp_path / "r.json").cases) == ["ks", "tanh6"]
    assert "tanh6" in (tmp_path / "performance.svg").read_text()


def test_a_missed_target_is_printed_and_kept_off_the_page(bench, engine, capsys):
    bench("ks", {"fw-jit": engine(2, peer=False), "torch": engine(30)})
    _, page = bench("plate", {"fw-jit": engine(2, peer=False), "torch": engine(4)})
    missed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Missed")]
    assert missed == ["Missed: plate: 2x, where the target is 3x"]
    assert "target" not in page.lower()


def test_the_page_shows_the_stored_results(tmp_path):
    committed = (FOLDER.parent / "docs" / "performance.md").read_text()
    page = tmp_path / "performance.md"
    page.write_text(committed)
    write_page(Results.load(FOLDER / "results.json"), page)
    assert page.read_text() == committed


@pytest.mark.parametrize("loss", [1.01, "nan"])
def test_a_wrong_loss_voids_the_ratio(bench, engine, loss):
    status, page = bench("ks", {"fw-jit": engine(1, loss, peer=False), "torch": engine(30)})
    assert status == 1 and "| ks | 1 | 30 (torch) | **results differ** |" in page


def test_slow_and_failed_peers_are_recorded_and_not_run_again(engine):
    case = {"quick": engine(1), "slow": engine(9), "stuck": engine(-1), "broken": engine("x")}
    measured = run_case("case", case, rounds=2, timeout=2)
    assert [len(results) for results in measured.runs.values()] == [2, 1, 1, 1]
    assert measured.failure("stuck") == "timed out after 2 s" and "ValueError" in measured.failure(
        "broken"
    )


def test_time_to_accuracy_writes_a_table_and_a_chart(tmp_path):
    page, results = tmp_path / "page.md", tmp_path / "results.json"
    flags = [
        "--problems",
        "kovasznay",
        "--engines",
        "fw-lbfgs",
        "fw-lm",
        "--seconds",
        "0.01",
        "--seeds",
        "1",
    ]
    assert time_to_accuracy.main([*flags, "--page", str(page), "--results", str(results)]) == 0
    # No step ends so soon, and the table must not make a figure up.
    assert "| LevenbergMarquardt | - |" in page.read_text()
    stored = Results.load(results)
    stored["kovasznay"].runs["fw-lm"] = [
        {"error": error, "curve": [[0.001, 1.0], [0.01, error]]} for error in (1e-3, 2.5e-6, 1e-7)
    ]
    assert "| LevenbergMarquardt | 2.5e-6 (1.0e-7 to 1.0e-3) |" in time_to_accuracy.section(stored)
    time_to_accuracy.draw_chart(stored, tmp_path / "chart.svg")
    assert "LevenbergMarquardt" in (tmp_path / "chart.svg").read_text()
