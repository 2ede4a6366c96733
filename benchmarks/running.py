"""Runs the processes of a case, in turn, and keeps what they print."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks.cases import Case, Run
from benchmarks.results import Measured

FOLDER = Path(__file__).parent
# After the first round, a peer's form that is this many times slower than the fastest is dropped.
_OUT_OF_THE_RACE = 2


def run_case(name: str, case: Case, rounds: int, timeout: float) -> Measured:
    """Run every engine once in each round, so that a slow spell of the machine falls on all."""
    measured = Measured(
        {label: [] for label in case}, [label for label, run in case.items() if run.peer]
    )
    with tqdm(total=rounds * len(case), desc=name, leave=False, disable=None) as progress:
        for _ in range(rounds):
            for label, run in case.items():
                progress.set_postfix_str(label)
                if _is_worth_running(label, measured):
                    measured.runs[label].append(run_process(run, timeout))
                progress.update()
    measured.disagreements = measured.compare(
        [label for label, run in case.items() if run.compared]
    )
    return measured


def _is_worth_running(label: str, measured: Measured) -> bool:
    if not measured.runs[label]:
        return True
    if measured.failure(label):
        return False
    # Some targets are ratios to torch, whichever peer is fastest.
    if label not in measured.peers or label == "torch":
        return True
    return measured.value(label) <= _OUT_OF_THE_RACE * measured.value(
        measured.fastest(measured.peers)
    )


def run_process(run: Run, timeout: float) -> dict[str, Any]:
    """The JSON line that the process printed last, or `{"failed": why}`."""
    script, *arguments = run.command
    paths = [str(FOLDER.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "JAX_PLATFORMS": "cpu",
    }
    if run.threads is not None:
        environment |= dict.fromkeys(
            ("THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
            str(run.threads),
        )
    command = [sys.executable, *run.prefix, str(FOLDER / script), *arguments]
    if run.ranks is not None:
        launcher = shutil.which("mpiexec", path=environment["PATH"])
        if launcher is None:
            return {"failed": "mpiexec is not installed"}
        command = [launcher, "-n", str(run.ranks), *command]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, text=True, env=environment, process_group=0
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"failed": f"timed out after {timeout:g} s"}
        finally:
            if process.poll() is None:
                os.killpg(
                    process.pid, signal.SIGKILL
                )  # Its own group, which holds any ranks that it launched.
    lines = [line for line in output.splitlines() if line.startswith("{")]
    if process.returncode or not lines:
        return {
            "failed": (errors.strip().splitlines() or [f"exit status {process.returncode}"])[-1][
                :200
            ]
        }
    return json.loads(lines[-1])
