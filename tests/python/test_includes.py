"""Each folder includes only what the table in docs/architecture.md allows."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TABLE = re.findall(
    r"^\| `(\w+)/` \| .* \|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.M
)


def allowed_for(place):
    rule = TABLE[place][1]
    above = {folder for folder, _ in TABLE[:place]}
    if "anything" in rule:
        return {folder for folder, _ in TABLE}
    if "only through `kvferry.h`" in rule:
        return above - {"kvstore", "connectors"}
    return above if "the above" in rule else set(re.findall(r"`(\w+)`", rule))


def test_no_folder_includes_what_it_may_not():
    folders = [folder for folder, _ in TABLE]
    assert folders == [
        "include",
        "base",
        "kernels",
        "transport",
        "kvstore",
        "connectors",
        "engine",
        "tools",
    ]
    wrong = [
        f"{path.relative_to(ROOT)} includes {other}/"
        for place, folder in enumerate(folders)
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".h", ".cu", ".cuh")
        for other in re.findall(r'^\s*#\s*include "([\w.]+)/', path.read_text(), re.M)
        if other not in {folder, *allowed_for(place)}
    ]
    assert wrong == []
