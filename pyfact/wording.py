"""What several messages share."""

from collections.abc import Sequence


def some(names: Sequence[object], count: int = 3) -> str:
    """The first few, and how many more there are."""
    return ", ".join(map(str, names[:count])) + (f" and {len(names) - count:,} more" if len(names) > count else "")
