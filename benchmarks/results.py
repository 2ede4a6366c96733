"""What was measured, and the file that keeps it."""

from __future__ import annotations

import json
import math
import os
import platform
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

_TOLERANCES = {"losses": 0.002, "moves": 0.01, "moved": 0.01}
_PACKAGES = ("numpy", "llvmlite", "torch", "jax", "paddlepaddle", "torchjd", "deepxde")


@dataclass
class Measured:
    """One case: what each process printed in each round, by label."""

    runs: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    peers: list[str] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)

    def failure(self, label: str) -> str | None:
        return next(
            (result["failed"] for result in self.runs.get(label, ()) if "failed" in result), None
        )

    def value(self, label: str, key: str = "ms") -> float:
        """The median over the rounds, or NaN if there is none."""
        values = [result[key] for result in self.runs.get(label, ()) if key in result]
        return statistics.median(values) if values and not self.failure(label) else math.nan

    def fastest(self, labels: Iterable[str], key: str = "ms") -> str:
        """The label with the least value, or "" if none has one."""
        timed = [label for label in labels if not math.isnan(self.value(label, key))]
        return min(timed, key=lambda label: self.value(label, key), default="")

    def compare(self, labels: Iterable[str]) -> list[str]:
        """Where a process's losses or parameter moves are not those of the first one."""
        found = []
        for key, tolerance in _TOLERANCES.items():
            seen = [
                (label, result[key])
                for label in labels
                for result in self.runs[label]
                if key in result
            ]
            for label, values in seen:
                first, expected = seen[0]
                if np.shape(values) != np.shape(expected) or not np.allclose(
                    values, expected, rtol=tolerance, atol=0
                ):
                    found.append(
                        f"the {key} of {label} are not within {tolerance:.1%} of those of {first}"
                    )
        return list(dict.fromkeys(found))


@dataclass
class Results:
    machine: dict[str, Any]
    cases: dict[str, Measured] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Measured:
        return self.cases.get(name, Measured())

    @staticmethod
    def load(path: Path) -> Results:
        stored = json.loads(path.read_text())
        return Results(
            stored["machine"], {name: Measured(**case) for name, case in stored["cases"].items()}
        )

    def save(self, path: Path) -> None:
        """A line for each case, so that a diff shows which were run again."""
        cases = ",\n".join(
            f"{json.dumps(name)}: {json.dumps(asdict(case))}" for name, case in self.cases.items()
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(
            f'{{"machine": {json.dumps(self.machine)},\n"cases": {{\n{cases}\n}}}}\n'
        )
        partial.replace(path)


def this_machine() -> dict[str, Any]:
    """The hardware and the versions, which all the cases of one results file share."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    flags = facts.get("flags", "").split()
    installed = {
        distribution.name.lower(): distribution.version for distribution in metadata.distributions()
    }
    return {
        "cpu": facts.get("model name", platform.processor()),
        "vectors": "AVX-512"
        if "avx512f" in flags
        else "AVX2"
        if "avx2" in flags
        else platform.machine(),
        "cores": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        "versions": {"Python": platform.python_version()}
        | {p: installed[p] for p in _PACKAGES if p in installed},
    }
