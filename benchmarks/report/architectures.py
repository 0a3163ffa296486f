"""The sweep's counts, for docs/backbones.md."""

import textwrap
from collections.abc import Iterable
from typing import Any

from .page import table

REFUSED = "refused by apply"
LEFT_OUT = "the input reaches only blocks that apply left out"
STOCK = "the stock model fails too"
CHECKS = {
    "run": "equal to the merged model",
    "reentrant": "FacT's gradients unchanged by reentrant checkpointing",
    "uniadapter": "UniAdapter starts as the stock model, and then has an effect",
    "uniadapter_reentrant": "UniAdapter's gradients unchanged by reentrant checkpointing",
}


def section(sweep: dict[str, Any]) -> str:
    versions = sweep["versions"]
    built = {kind: outcome for kind, outcome in sweep["outcomes"].items() if outcome}
    ours, theirs = ({kind for kind in built if built[kind][name] is None} for name in ("pyfact", "peft"))
    rows: list[list[object]] = [
        ["built from their default config", len(built)],
        [f"taken by PEFT {versions['peft']}", len(theirs)],
        ["taken by pyfact", len(ours)],
        ["of those, run on a plain input", sum("run" in outcome for outcome in built.values())],
    ]
    notes = [f"PEFT takes these and pyfact does not: {_listed(theirs - ours)}."]
    for check, label in CHECKS.items():
        tried = {
            kind: own[check] for kind, own in built.items() if own.get(check, STOCK) not in (STOCK, REFUSED, LEFT_OUT)
        }
        wrong = [kind for kind, failure in tried.items() if failure]
        rows.append([label, f"{len(tried) - len(wrong)} of {len(tried)}"])
        if wrong:
            notes.append(f'These fail "{label}": {_listed(wrong)}.')
    refused = [kind for kind, outcome in built.items() if outcome.get("uniadapter") == REFUSED]
    notes.append(f"Of those that run, `apply` refuses UniAdapter for: {_listed(refused)}.")
    left_out = [kind for kind, outcome in built.items() if outcome.get("uniadapter") == LEFT_OUT]
    notes.append(f"It leaves out, with a warning, all blocks that the input reaches in: {_listed(left_out)}.")
    broken = [kind for kind, outcome in built.items() if STOCK in outcome.values()]
    notes.append(
        "The rows on checkpointing leave out the models that do not offer it, and these, which fail the same check "
        f"without an adapter: {_listed(broken)}."
    )
    header = [f"architectures in transformers {versions['transformers']}", "count"]
    return f"{table(header, rows)}\n\n{textwrap.fill(' '.join(notes), 120)}"


def _listed(kinds: Iterable[str]) -> str:
    return ", ".join(sorted(kinds)) or "none"
