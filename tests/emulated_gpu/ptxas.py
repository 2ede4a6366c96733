"""Assembles PTX with NVIDIA's own `ptxas`, which needs no GPU."""

import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

ARCHITECTURES = ("sm_80", "sm_90")


def _ptxas():
    if found := shutil.which("ptxas"):
        return found
    return next(x.locate() for x in metadata.files("nvidia-cuda-nvcc") if x.name == "ptxas")


def assemble(modules, optimise=False):
    """Assemble some modules for each architecture. Returns the bytes that each kernel spills."""
    # As one file, since starting `ptxas` takes longer than a small kernel does.
    header, bodies = "", []
    for number, ptx in enumerate(modules):
        header, body = re.split(r"(?<=\.address_size 64)", ptx)
        bodies.append(re.sub(r"\b(?=kernel\d|table_)", f"module{number}_", body))
    if not bodies:
        return []
    spills = []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernels.ptx")
        source.write_text(header + "".join(bodies))
        for architecture in ARCHITECTURES:
            options = ["-v", "-O3" if optimise else "-O0", "-arch", architecture]
            command = [_ptxas(), *options, source, "-o", Path(folder, "out")]
            run = subprocess.run(command, capture_output=True, text=True)
            assert run.returncode == 0, run.stderr[-2000:]
            spills += map(int, re.findall(r"(\d+) bytes spill stores", run.stderr))
    return spills
