"""What the readers of users' lists and tables share."""

import unicodedata
from pathlib import Path

from bs4 import UnicodeDammit


def read_text(file: Path) -> str:
    """UTF-8 or UTF-16 with or without a byte-order mark, or Windows-1252, with any line ends."""
    data = file.read_bytes()
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup if data else ""
    return (text or "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def composed(text: str) -> str:
    """macOS spells an accent as a character of its own."""
    return unicodedata.normalize("NFC", text)


def locate(name: str, beside: Path, line: int) -> Path:
    """The file that a line of `beside` names, relative to it."""
    spellings = (name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")))
    for spelling in spellings:
        if len(spelling) < 4096 and (beside.parent / spelling).exists():
            return beside.parent / spelling
    raise ValueError(f"{beside}, line {line}: {name!r} does not exist")
