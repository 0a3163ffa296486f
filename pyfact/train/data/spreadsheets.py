"""Cells that stay text when a spreadsheet opens them."""

import re

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_OR_DATE = re.compile(r"\.?\d[\d.,:/%eE+\- ]*")
_SHOWN_AS_WRITTEN = re.compile(r"0|[1-9]\d{0,10}")


def _is_rewritten(text: str) -> bool:
    return bool(_FORMULA.match(text) or (_NUMBER_OR_DATE.fullmatch(text) and not _SHOWN_AS_WRITTEN.fullmatch(text)))


def guarded(text: str) -> str:
    """With an apostrophe before what would be run as a formula, or rewritten as 007 and 1-2 are."""
    return f"'{text}" if _is_rewritten(text) else text


def unguarded(text: str) -> str:
    """So that corrected predictions can be trained on."""
    return text[1:] if text.startswith("'") and _is_rewritten(text[1:]) else text
