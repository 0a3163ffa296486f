"""What a command tells its user without stopping."""

import os
import sys
from collections.abc import Sequence


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: object) -> str:
    """A file's name may hold bytes that are no characters."""
    return str(text).encode(errors="backslashreplace").decode()


def note(text: str) -> None:
    if is_main_process():
        print(f"note: {printable(text)}", file=sys.stderr, flush=True)


def some(names: Sequence[object], most: int = 5, between: str = ", ") -> str:
    return between.join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def excerpt(text: str, length: int = 120) -> str:
    return repr(text[:length]) + "..." * (len(text) > length)


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
