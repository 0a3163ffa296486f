"""The sweep's counts, for docs/backbones.md."""

import textwrap
from typing import Any

from .page import table


def section(sweep: dict[str, Any]) -> str:
    built = {kind: outcome for kind, outcome in sweep["outcomes"].items() if outcome}
    ours, theirs = ({kind for kind in built if built[kind][name] is None} for name in ("pyfact", "peft"))
    ran = {kind: outcome["run"] for kind, outcome in built.items() if "run" in outcome}
    versions, wrong = sweep["versions"], sorted(kind for kind, failure in ran.items() if failure)
    rows = [
        ["built from their default config", len(built)],
        [f"taken by PEFT {versions['peft']}", len(theirs)],
        ["taken by pyfact", len(ours)],
        ["of those, run on a plain input", len(ran)],
        ["of those, equal to the merged model", len(ran) - len(wrong)],
    ]
    notes = f"PEFT takes these and pyfact does not: {', '.join(sorted(theirs - ours)) or 'none'}."
    notes += f" These fail the comparison: {', '.join(wrong)}." * bool(wrong)
    header = [f"architectures in transformers {versions['transformers']}", "count"]
    return f"{table(header, rows)}\n\n{textwrap.fill(notes, 120)}"
