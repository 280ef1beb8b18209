"""The command line that the engine's benchmarks share."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

Figures = dict[str, Any]


def make_parser(
    name: str, description: str | None, suites: Sequence[str], runs: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m kvferry.{name}", description=description)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)} (all)")
    parser.add_argument("--shrink", type=int, default=1, help="divides every count of tokens")
    parser.add_argument("--runs", type=int, default=runs, help="of each time (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def show(figures: Figures, indent: str = "") -> None:
    for name, value in figures.items():
        label = indent + name.replace("_", " ")
        if isinstance(value, dict):
            print(label)
            show(value, indent + "  ")
        else:
            shown = round(value, 3) if isinstance(value, float) else value
            print(f"{label:<36}{shown}", flush=True)


def run_suites(
    parser: argparse.ArgumentParser,
    suites: Sequence[str],
    make_bench: Callable[[argparse.Namespace, Path], object],
) -> None:
    """Each suite is a method of the bench, which gets a folder to work in."""
    options = parser.parse_args()
    if options.shrink < 1 or options.runs < 1:
        parser.error("--shrink and --runs must be at least 1")
    if unknown := set(options.suites) - set(suites):
        parser.error(f"there is no suite {unknown.pop()!r}")
    result: Figures = {}
    with tempfile.TemporaryDirectory(prefix="kvferry-bench-") as folder:
        bench = make_bench(options, Path(folder))
        for name in options.suites or suites:
            try:
                result[name] = getattr(bench, name)()
            except (OSError, subprocess.CalledProcessError) as error:
                sys.exit(f"the benchmark failed: {error}")
            torch.cuda.empty_cache()
            if not options.json:
                show({name: result[name]})
    if options.json:
        print(json.dumps(result))
