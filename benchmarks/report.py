"""The tables and the chart of docs/performance.md."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.cases import PINNS
from benchmarks.results import Results
from benchmarks.targets import Bound, Speed, bounds, pinn_row, speeds

END = "<!-- benchmarks:end -->"
# The chart's two columns, with a panel for each table.
_PANELS = (
    {"derivatives": "High-order derivatives", "recipes": "Published models", "general": "Other"},
    {"scripts": "Unedited scripts", "eager": "Eager mode"},
)


def sections(results: Results) -> dict[str, str]:
    """Markdown for each named section of the page."""
    compared = speeds(results)
    figures = bounds(results)
    slower = [row for rows in compared.values() for row in rows if row.ratio < 1]
    return {
        "machine": _machine(results),
        "means": _figure_table(["Workloads", "Speed ratio, geometric mean"], figures["means"]),
        "slower": _speed_table(slower)
        if slower
        else "No workload is slower than its fastest peer.",
        **{name: _speed_table(rows) for name, rows in compared.items()},
        "pinns": _pinn_table(results),
        "compiling": _figure_table(["Time of", "Measured"], figures["compiling"]),
        "scaling": _figure_table(["Figure", "Measured"], figures["scaling"]),
    }


def _machine(results: Results) -> str:
    machine = results.machine
    rate = results["matmul_rate"].value("probe", "gflops")
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    sentence = (
        f"Measured on {machine['cores']} cores of an {machine['cpu']} ({machine['vectors']}), "
        f"where a large float32 matmul runs at {number(rate)} GFLOP/s. {versions}."
    )
    return "\n".join([sentence, *(f"- {problem}" for problem in problems(results))])


def _speed_table(rows: Iterable[Speed]) -> str:
    def cells(row: Speed) -> list[str]:
        ratio = number(row.ratio, "x")
        if row.ratio < 1:
            ratio = f"**{ratio}, slower**"
        peer = f"{number(row.peer_ms)} ({row.peer})" if row.peer else "-"
        return [row.work, number(row.ms), peer, ratio if row.agrees else "**results differ**"]

    return table(["Workload", "primgrad, ms", "Fastest peer, ms", "Speed ratio"], map(cells, rows))


def _figure_table(header: Sequence[str], rows: Iterable[Bound]) -> str:
    return table(header, ([row.what, number(row.value, row.unit)] for row in rows))


def _pinn_table(results: Results) -> str:
    rows = [pinn_row(results, problem) for problem in PINNS]
    figures = {
        "First call": [number(row.first_s, " s") for row in rows],
        "JAX's quickest first call": [number(row.jax_first_s, " s") for row in rows],
        "Peak memory of the process": [number(row.peak_mb, " MB") for row in rows],
        "With 100 times the points": [number(row.many_points_mb, " MB") for row in rows],
        "Speed of all threads, over one": [number(row.thread_gain, "x") for row in rows],
        "Share of the matmul rate": [number(100 * row.matmul_share, "%") for row in rows],
    }
    return table(["Figure", *PINNS], ([what, *cells] for what, cells in figures.items()))


def problems(results: Results) -> list[str]:
    """The processes that gave no figure, and those that did not agree."""
    found = []
    for name, measured in results.cases.items():
        found += [
            f"{name}, {label}: {why}" for label in measured.runs if (why := measured.failure(label))
        ]
        found += [f"{name}: {disagreement}" for disagreement in measured.disagreements]
    return found


def write_page(results: Results, page: Path) -> None:
    """Write the tables into the page."""
    for name, section in sections(results).items():
        replace_section(page, section, name)


def begin_marker(name: str = "") -> str:
    return f"<!-- benchmarks:begin {name}".rstrip() + " -->"


def replace_section(page: Path, section: str, name: str = "") -> None:
    """Replace what stands between a pair of markers, or add the pair. The prose is left alone."""
    begin = begin_marker(name)
    text = page.read_text() if page.exists() else "# Performance\n"
    if begin not in text:
        text = f"{text}\n{begin}\n{END}\n"
    before, _, rest = text.partition(begin)
    old, end, after = rest.partition(END)
    if not end or "<!-- benchmarks:begin" in old:
        raise ValueError(f"{page} must hold {END} after {begin}.")
    page.write_text(f"{before}{begin}\n\n{section}\n\n{END}{after}")


def draw_chart(results: Results, path: Path) -> None:
    """Draw each speed ratio as a bar from 1x on a log axis, so that losses point the other way."""
    from matplotlib.figure import Figure

    measured = {
        name: [row for row in rows if not math.isnan(row.ratio)]
        for name, rows in speeds(results).items()
    }
    ratios = [row.ratio for rows in measured.values() for row in rows]
    if not ratios:
        return
    limits = (min(*ratios, 1) / 1.3, max(*ratios, 5) * 2.5)
    figure = Figure(figsize=(10, 8), layout="constrained")
    for column, panels in zip(figure.subfigures(1, 2), _PANELS, strict=True):
        heights = [len(measured[name]) + 1 for name in panels]
        for axes, name in zip(
            column.subplots(len(panels), height_ratios=heights), panels, strict=True
        ):
            axes.set(title=panels[name], xscale="log", xlim=limits)
            _draw_bars(axes, measured[name])
        column.supxlabel("Speed over the fastest peer's", fontsize=10)
    save_chart(figure, path)


def _draw_bars(axes: Any, rows: Sequence[Speed]) -> None:
    colours = ["#dd8452" if row.ratio < 1 else "#2b6cb0" for row in rows]
    axes.barh([row.work for row in rows], [row.ratio - 1 for row in rows], left=1, color=colours)
    for k, row in enumerate(rows):
        axes.text(1.08 * max(row.ratio, 1), k, number(row.ratio, "x"), va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(labelsize=8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)


def save_chart(figure: Any, path: Path) -> None:
    """Write an SVG whose bytes depend on the figure alone."""
    from matplotlib import rc_context

    with rc_context({"svg.hashsalt": "primgrad", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def number(value: float, unit: str = "") -> str:
    return (
        "-" if math.isnan(value) else f"{value:.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
