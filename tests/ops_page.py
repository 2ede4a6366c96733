"""Writes the tables of docs/ops.md from the source: `python -m tests.ops_page`."""

import inspect
from pathlib import Path

import framework as fw
import prim
from framework.ops import random_fills
from framework.ops.in_place_table import VARIANTS

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
MARKER = "<!-- `python -m tests.ops_page` writes everything below this line. -->\n"

TOPICS = {
    "Making tensors": ["creation", "random", "limits"],
    "Elementwise": ["arithmetic", "maths", "special", "rounding", "floats", "integers", "logic"],
    "Complex numbers": ["complex_numbers"],
    "Reducing, accumulating, sorting and counting": [
        "reductions",
        "running",
        "searching",
        "quantiles",
        "counting",
    ],
    "Rearranging": ["shaping", "joining", "padding", "diagonals"],
    "Reading and writing at indices": ["gathering", "parts"],
    "Products and distances": ["products", "contraction", "distances"],
    "`fw.linalg`": ["linalg"],
}


def render():
    """The page, with its hand-written part as it stands."""
    lines = ["", "## Functions", "", "A † marks those that are also methods of `Tensor`."]
    for topic, modules in TOPICS.items():
        lines += ["", f"### {topic}", "", "| Function | What it does |", "|---|---|"]
        for module in (getattr(fw.ops, name) for name in modules):
            lines += [_function_row(name, getattr(module, name)) for name in module.__all__]
    variants = ", ".join(f"`{name}`" for name in sorted(VARIANTS))
    lines += ["", "### In place", "", f"These are both functions and methods: {variants}."]
    lines += ["", "| Function | What it does |", "|---|---|"]
    lines += [_function_row(name, VARIANTS[name]) for name in random_fills.__all__]
    lines += [
        "",
        "## The registry",
        "",
        "`prim.ops()` holds these. A composite is a function of other ops.",
    ]
    for title, primitive in (("Primitives", True), ("Composites", False)):
        lines += ["", f"### {title}", "", "| Op | What it does |", "|---|---|"]
        lines += [
            f"| `{name}` | {_summary(op)} |"
            for name, op in sorted(prim.ops().items())
            if op.is_primitive == primitive
        ]
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


def _function_row(name, function):
    mark = " †" if callable(getattr(fw.Tensor, name, None)) else ""
    if function.__name__ != name:
        return f"| `{name}`{mark} | `{function.__name__}`. |"
    signature = inspect.signature(function)
    shown = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "name"
    ]
    return f"| `{name}{inspect.Signature(shown)}`{mark} | {_summary(function)} |"


def _summary(documented):
    """The docstring on one line, safe inside a table."""
    return " ".join(documented.__doc__.split()).replace("|", r"\|").replace("*", r"\*")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
