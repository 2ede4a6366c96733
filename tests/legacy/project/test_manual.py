"""The manual's code runs, and prints what the manual shows. `make docs` checks its links."""

import re
import tomllib

import pytest

from tests import manual


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [page for page in manual.PAGES if "```" in text_of(page)],
    ids=lambda page: str(page.relative_to(manual.ROOT)),
)
def test_code_prints_what_the_page_shows(page, tmp_path):
    text = text_of(page)
    assert text.count("```") == 2 * len(manual.FENCE.findall(text)), "An indented block cannot run."
    outdated = manual.outdated(text, manual.run(text, tmp_path))
    assert not outdated, "\n".join(f"{block.code[0]}prints\n{output}" for block, output in outdated)
    assert all((tmp_path / name).exists() for name in manual.PLOT.findall(text))


def test_install_commands_name_extras_that_exist():
    project = tomllib.loads(text_of(manual.ROOT / "pyproject.toml"))["project"]
    lists = re.findall(r'pip install "[\w.]+\[([\w,-]+)\]', "".join(map(text_of, manual.PAGES)))
    named = {extra for extras in lists for extra in extras.split(",")}
    assert "plot" in named
    assert named <= project["optional-dependencies"].keys()


def test_every_example_is_in_the_index():
    linked = re.findall(r"\]\((\w+\.py)\)", text_of(manual.ROOT / "examples" / "README.md"))
    assert set(linked) == {path.name for path in manual.ROOT.glob("examples/*.py")}


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("[1.0, 2.0]\n", "[1.0, 2.5]\n", False),
        ("", "a line that the page leaves out\n", False),
        ("first\n...\nlast\n", "first\nsecond\nlast\n", True),
        ("sort (at train.py:4)\n", "sort (at train.py:40)\n", True),
        ("error 2e-08\n", "error 9e-08\n", True),
        ("error 2e-08\n", "error 3e-07\n", False),
        ("error 2e-08\n", "error nan\n", False),
        ("...\nerror 2e-08\n", "loss 5e-01\nerror 1e-08\n", True),
        ("slope 2e-08\n", "slope 1e-08\n", False),
    ],
)
def test_how_outputs_are_compared(shown, printed, expected):
    assert manual.agrees(shown, printed) == expected


@pytest.mark.parametrize("block", ["python\n1 / 0", "sh\nfalse\ntrue", "sh\nmake no-such-target"])
def test_a_block_that_fails_is_noticed(block, tmp_path):
    with pytest.raises(AssertionError):
        manual.run(f"```{block}\n```\n", tmp_path)
