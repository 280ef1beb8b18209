"""Draws the --json output of `kvferry bench` or `kvferry.bench_serve`, with its baselines."""

import argparse
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, OTHERS, BASELINE = "#1f6fb2", "#d98c3f", "#d5d8dc"
WIDTH_INCHES, ROW_INCHES, PANEL_INCHES = 9, 0.3, 0.7

FIRST, STEP, RATE = "first token, ms", "decode step, ms", "output tokens a second"
RATE_KEYS = ("output_tokens_per_s", "output_tokens_per_s_without", "no store")

# By their place in the report: the name and unit; the keys of figure and baseline; what that is.
SERVE_ROWS = {
    "prefill": ("prefill of 8,192 tokens", FIRST, "ms", "transformers_ms", "transformers"),
    "overlap": ("32,768 in RAM, 1,024 new", FIRST, "first_token_ms", "load_ms", "the load alone"),
    "handoff": ("8,192, handed off", FIRST, "first_token_ms", "prefill_ms", "the prefill alone"),
    "decode.batch_1": ("batch 1", STEP, "step_ms", "bound_ms", "memory's bound"),
    "decode.batch_64": ("batch 64", STEP, "step_ms", "bound_ms", "memory's bound"),
    "no_reuse": ("no reuse", RATE, *RATE_KEYS),
    "multi_turn.all_turns": ("all turns", RATE, *RATE_KEYS),
    "multi_turn.later_turns": ("later turns", RATE, *RATE_KEYS),
}


class Row(NamedTuple):
    name: str  # indented, if it is another way to do what the row above does
    unit: str
    value: float
    baseline: float
    baseline_name: str


def read_rows(report: dict[str, Any]) -> list[Row]:
    if "figures" in report:
        compared = [figure for figure in report["figures"] if "baseline" in figure]
        return [Row(*(figure[field] for field in Row._fields)) for figure in compared]
    rows = []
    for path, (name, unit, key, baseline_key, baseline_name) in SERVE_ROWS.items():
        figures = report
        for part in path.split("."):
            figures = figures.get(part, {})
        if figures:
            rows.append(Row(name, unit, figures[key], figures[baseline_key], baseline_name))
    return rows


def draw_panel(axes: Axes, rows: list[Row]) -> None:
    places = range(len(rows))
    colours = [OTHERS if row.name.startswith(" ") else OURS for row in rows]
    axes.barh(places, [row.baseline for row in rows], height=0.8, color=BASELINE)
    axes.barh(places, [row.value for row in rows], height=0.4, color=colours)
    for place, row in enumerate(rows):
        note = f" {row.value / row.baseline:.2f} of {row.baseline_name}"
        axes.text(max(row.value, row.baseline), place, note, va="center", color="#555")
    axes.set_yticks(places, [row.name.strip() for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.4, y=0.02)
    axes.set_xlabel(rows[0].unit)
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows: list[Row], title: str, path: Path) -> None:
    """Each unit has a panel."""
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(row.unit, []).append(row)
    height = len(rows) * ROW_INCHES + len(panels) * PANEL_INCHES
    figure = Figure((WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(title)
    grid = figure.add_gridspec(len(panels), height_ratios=[len(each) for each in panels.values()])
    for i, panel in enumerate(panels.values()):
        draw_panel(figure.add_subplot(grid[i]), panel)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    parser.add_argument("--only", default="", help="a pattern that a figure's name must contain")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    # Text stays text, and one report always gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    try:
        rows = read_rows(json.loads(options.report.read_text()))
        rows = [row for row in rows if re.search(options.only, row.name)]
        if not rows:
            raise ValueError("there is no such figure with a baseline")
        draw(rows, options.title, options.picture)
    except (OSError, ValueError, re.error) as error:
        parser.exit(1, f"cannot draw {options.report}: {error}\n")


if __name__ == "__main__":
    main()
