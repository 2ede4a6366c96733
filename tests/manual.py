"""Runs the code in the manual. `python -m tests.manual PAGE...` rewrites what a page shows of it.

A page's blocks run in order, in one process and in an empty folder. CONTRIBUTING.md has the rules.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w/]+\.py)\n")
PLOT = re.compile(r"!\[[^]]*\]\((\w+\.png)\)")
ERROR = re.compile(r"^(.*\b(?:error|loss)\b.* )(\d(?:\.\d+)?e[+-]\d+)$", re.MULTILINE)

# What a page may take from the checkout.
_LINKED = ("CMakeLists.txt", "examples", "tests/conftest.py")
# It stands for the reader's own, where a command names script.py.
_SCRIPT = "import paddle\n\nassert paddle.ones([2]).sum() == 2\n"
# Really run, these would start the tests again or change their environment.
_DRY_RUNS = f"""
make() {{ command make --dry-run --directory "{ROOT}" "$@" > /dev/null; }}
pip() {{ [ "$1" = install ]; }}
"""


class Block(NamedTuple):
    """A fenced block of code, and the `text` block straight after it, which shows its output."""

    code: re.Match
    shown: re.Match | None


def blocks_of(text):
    blocks = []
    for fence in FENCE.finditer(text):
        line = text.count("\n", 0, fence.start()) + 1
        if fence[1] in ("python", "sh"):
            blocks.append(Block(fence, None))
        elif fence[1] == "text" and blocks and blocks[-1].code.end() + 1 == fence.start():
            blocks[-1] = blocks[-1]._replace(shown=fence)
        else:
            raise ValueError(f"The block at line {line} is neither code nor the output of code.")
    return blocks


def _statements(fence):
    language, code = fence.groups()
    if language == "sh":
        command = ["bash", "-e", "-c", _DRY_RUNS + code]
        return f"__import__('subprocess').run({command!r}, check=True)\n"
    if name := FILE_NAME.match(code):
        return f"__import__('pathlib').Path({name[1]!r}).write_text({code!r})\n"
    return code


def _script(text):
    """Join the blocks, each on the lines that it has in the page, so that tracebacks fit it."""
    script = ""
    for block in blocks_of(text):
        script += "\n" * (text.count("\n", 0, block.code.start(2)) - script.count("\n"))
        script += _statements(block.code) + "print(end='\\f', flush=True)\n"
    return script


def run_python(folder, *arguments):
    """Run Python in `folder` as a reader would, on this checkout. It must succeed."""
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "MPLBACKEND": "agg",
        "TQDM_DISABLE": "1",
    }
    finished = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def run(text, folder):
    """Run a page's code in `folder`, and return what each block printed."""
    (folder / "tests" / "high_order").mkdir(parents=True)
    for name in _LINKED:
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "script.py").write_text(_SCRIPT)
    (folder / "train.py").write_text(_script(text), encoding="utf-8")
    finished = run_python(folder, "train.py")
    return finished.stdout.replace(f"{folder.resolve()}/", "").split("\f")[:-1]


def agrees(shown, printed):
    """Compare as doctest does, but for line numbers and the errors that training ends with."""
    shown, limits = _take_errors(shown)
    printed, reached = _take_errors(printed)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    # Training amplifies rounding, so another processor takes another path.
    return doctest.OutputChecker().check_output(shown, printed, flags) and all(
        error <= 10 * limit
        for label in limits
        for error, limit in zip(reached[label], limits[label], strict=True)
    )


def _take_errors(output):
    """Split the output into its text, and a list of the errors that follow each label."""
    errors = defaultdict(list)

    def take(match):
        errors[match[1]].append(float(match[2]))
        return match[1]

    return ERROR.sub(take, re.sub(r"\.py:\d+", ".py", output)), errors


def outdated(text, printed):
    """List each block whose output the page does not show, with that output."""
    found = []
    for block, output in zip(blocks_of(text), printed, strict=True):
        if block.shown is None and block.code[1] == "sh":
            continue
        if not agrees(block.shown[2] if block.shown else "", output):
            found.append((block, output))
    return found


def update(page):
    """Put the present output in place of any that is outdated, and draw the plots again."""
    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        for block, output in reversed(outdated(text, run(text, Path(folder)))):
            end = (block.shown or block.code).end()
            text = f"{text[: block.code.end()]}\n```text\n{output}```\n{text[end:]}"
        for name in PLOT.findall(text):
            shutil.copy(Path(folder, name), page.parent)
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        update(Path(argument))
