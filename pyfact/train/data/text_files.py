"""What the readers of users' lists and tables share."""

import os
import re
import unicodedata
from pathlib import Path

import ftfy
from bs4 import UnicodeDammit

from ..notes import excerpt, note

MAX_FILE_BYTES = 2**31
MAX_LINE_BYTES = 2**25
_UNMARKED = ["utf-8", "windows-1252"]  # the encodings of a file without a byte-order mark
_NO_CHARACTER = re.compile("[\ud800-\udfff]")
_WHOLLY_UTF_8 = ftfy.TextFixerConfig(decode_inconsistent_utf8=False, restore_byte_a0=False)  # no guesses at parts


class TextFile:
    """UTF-8, UTF-16 with a byte-order mark, or Windows-1252, with any line ends."""

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a table")
        data = path.read_bytes()
        for number, line in enumerate(data.splitlines(), 1):
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"{path}, line {number}: longer than {MAX_LINE_BYTES >> 20} MiB, the limit for a line")
        self.path = path
        self._noted = False
        decoded = UnicodeDammit(data or b"\n", user_encodings=_UNMARKED)
        # It would go on to guess, and how depends on what else is installed.
        is_unknown = decoded.original_encoding not in (*_UNMARKED, decoded.detector.sniffed_encoding)
        self._is_lossy = is_unknown or decoded.contains_replacement_characters
        self._is_legacy = decoded.original_encoding == "windows-1252"
        text = data.decode(errors="replace") if is_unknown else decoded.unicode_markup or ""
        # Joining files leaves their byte-order marks in the middle.
        text = text.replace("\ufeff", "").rstrip("\x1a")
        self.lines = re.split("\r\n|\r|\n", text)

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def checked(self, text: str, line: int) -> str:
        """Text that is about to be used. What is garbled in a column that nobody reads does no harm."""
        if text.isascii():
            return text
        if _NO_CHARACTER.search(text):
            raise ValueError(f"{self.place(line)}: {excerpt(text)} holds half a character")
        lost = self._is_lossy and "\ufffd" in text
        if lost or (self._is_legacy and ftfy.fix_encoding(text, _WHOLLY_UTF_8) != text):
            raise ValueError(
                f"{self.place(line)}: {excerpt(text)} is garbled, since the file mixes encodings or has an unknown "
                "one; save all of it as UTF-8"
            )
        if self._is_legacy and not self._noted:
            self._noted = True
            note(f"{self.place(line)}: read {excerpt(text)} as Windows-1252; if that is wrong, save the file as UTF-8")
        return text

    def locate(self, name: str) -> Path:
        """The file that a line names, relative to this one. It may not exist."""
        spellings = (name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")))
        paths = [self.path.parent / spelling for spelling in spellings]
        return next(filter(os.path.exists, paths), paths[0])


def composed(text: str) -> str:
    """macOS spells an accent as a character of its own."""
    return unicodedata.normalize("NFC", text)
