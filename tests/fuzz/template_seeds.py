"""Adds the templates that are held against transformers to the corpus in a folder."""

import json
import runpy
import sys
from pathlib import Path

cases = runpy.run_path(str(Path(__file__).parents[1] / "python" / "template_cases.py"))
templates = [
    *cases["LAYOUTS"],
    *cases["STATEMENTS"],
    *("{{ (" + expression + ",) }}" for expression in cases["EXPRESSIONS"]),
    *(template for template, _ in cases["FAILURES"]),
]
seeds = [(template, cases["VARIABLES"]) for template in templates]
seeds += [(cases["ASSISTANT"], variables) for variables in cases["CONVERSATIONS"]]
for number, (template, variables) in enumerate(seeds):
    parts = template.encode(), json.dumps(variables).encode()
    Path(sys.argv[1], f"case-{number}").write_bytes(b"\xff".join(parts))
