"""Where the layers go in a model."""

from . import known  # noqa: F401  (fills the list of families)
