"""The command line: `python -m framework {run,check,info,demo}`."""

import argparse
import importlib.metadata
import os
import platform
import runpy
import sys
from collections.abc import Sequence
from contextlib import nullcontext

import framework
import prim
from framework import demo
from framework.testing.registry_check import check_registered

_REPORTED_PACKAGES = (
    "numpy",
    "llvmlite",
    "scipy",
    "networkx",
    "safetensors",
    "tqdm",
    "onnx",
    "mpi4py",
    "matplotlib",
)
_VECTOR_FEATURES = ("sse", "avx", "fma", "f16c", "neon", "sve")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["demo"]:
        return demo.main(arguments[1:])

    parser = argparse.ArgumentParser(prog="python -m framework", description=framework.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser("run", help="run a Paddle script unedited, and compile it")
    runner.add_argument("--eager", action="store_true", help="compile nothing")
    runner.add_argument("--report", action="store_true", help="end by saying what was compiled")
    runner.add_argument("script", help="a Python file")
    runner.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    checker = commands.add_parser("check", help="check ops' derivatives against finite differences")
    checker.add_argument(
        "ops", nargs="*", metavar="OP", help="names from prim.ops(); all of them by default"
    )
    checker.add_argument(
        "--order", type=int, default=2, metavar="N", help="the highest order (default: 2)"
    )
    commands.add_parser("info", help="print versions, CPU features and threads")
    commands.add_parser("demo", help="train a beam on its fourth-order equation")
    options = parser.parse_args(arguments)
    if options.command == "run":
        if not os.path.exists(options.script):
            runner.error(f"there is no file {options.script}")
        # As they were typed, since argparse drops a "--" among them.
        return run(arguments[arguments.index(options.script, 1) :], options.eager, options.report)
    if options.command == "info":
        return info()
    if options.order < 1:
        checker.error(f"--order must be at least 1, not {options.order}")
    if unknown := [name for name in options.ops if name not in prim.ops()]:
        checker.error(f"no op is named {', '.join(unknown)}; prim.ops() lists the names")
    return check(options.ops or sorted(prim.ops()), options.order)


def run(argv: list[str], eager: bool, report: bool) -> int:
    """Do as `python script ...` does, with primgrad for Paddle and inside `auto_compile`."""
    framework.compat.install_as_paddle()
    sys.argv = argv
    sys.path[0] = os.path.dirname(os.path.realpath(argv[0]))
    block = framework.jit.auto_compile()
    try:
        with nullcontext() if eager else block:
            runpy.run_path(argv[0], run_name="__main__")
    finally:
        if report:
            print(block.report(), file=sys.stderr)
    return 0


def check(names: Sequence[str], order: int) -> int:
    """Print a row for each op, and then each failure."""
    from tqdm import tqdm

    rows = [("op", "kind", "samples", "checked", "result")]
    failures = []
    progress = tqdm(names, unit="op", leave=False)
    for name in progress:
        progress.set_description(name)
        try:
            checked = f"orders 0-{order}" if check_registered(name, order) else "values"
            result = "ok"
        except Exception as error:  # One broken op must not hide the others' results.
            checked = "-"
            result = "FAILED"
            failures.append(
                str(error) if isinstance(error, AssertionError) else f"{name}: {error!r}"
            )
        kind = "primitive" if prim.is_primitive(name) else "composite"
        rows.append((name, kind, str(len(prim.ops()[name].samples)), checked, result))
    _print_table(rows)
    print("", *failures, f"{len(names) - len(failures)} passed, {len(failures)} failed", sep="\n")
    return 1 if failures else 0


def info() -> int:
    """Print what a bug report needs."""
    import llvmlite.binding as llvm

    rows = [("primgrad", framework.__version__), ("python", platform.python_version())]
    for package in _REPORTED_PACKAGES:
        try:
            rows.append((package, importlib.metadata.version(package)))
        except importlib.metadata.PackageNotFoundError:
            rows.append((package, "not installed"))
    try:
        present = [name for name, has in llvm.get_host_cpu_features().items() if has]
    except RuntimeError:
        present = []
    vector = [name for name in present if name.startswith(_VECTOR_FEATURES)]
    rows += [
        ("LLVM", ".".join(map(str, llvm.llvm_version_info))),
        ("platform", platform.platform()),
        ("CPU", llvm.get_host_cpu_name()),
        ("CPU features", " ".join(sorted(vector)) or "not reported"),
        ("threads", str(framework.get_num_threads())),
        ("ops", str(len(prim.ops()))),
    ]
    _print_table(rows)
    return 0


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


if __name__ == "__main__":
    sys.exit(main())
