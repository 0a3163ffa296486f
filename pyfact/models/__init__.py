"""Where the layers go in a model."""

from .discovery import known  # noqa: F401  (fills the list of families)
