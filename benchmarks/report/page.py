"""Markdown, written between a page's `<!-- name -->` and `<!-- end -->` markers."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pyfact import __version__

from ..machine import Machine
from ..results import Recorded

DOCS = Path(__file__).parents[2] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def hardware(machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if name != "pyfact")
    return f"{machine['device']}, {machine['threads']} thread(s); {versions}"


def if_older(measured: Machine | Recorded, heading: Machine) -> str:
    """A mark for a figure that is not of today's pyfact, or not of the set-up that its heading names."""
    current = heading["versions"] | {"pyfact": __version__}
    others = [f"{name} {version}" for name, version in measured["versions"].items() if version != current.get(name)]
    if measured["threads"] != heading["threads"]:
        others.append(f"{measured['threads']} thread(s)")
    return f" *(measured with {', '.join(others)})*" if others else ""


def fill(page: str, name: str, text: str | None) -> None:
    file = DOCS / page
    before, marker, rest = file.read_text("utf-8").partition(f"<!-- {name} -->")
    if not marker:
        raise ValueError(f"{file} has no marker for {name}")
    after = rest.partition("<!-- end -->")[2]
    file.write_text(f"{before}{marker}\n{text or 'Not measured.'}\n<!-- end -->{after}", "utf-8")
