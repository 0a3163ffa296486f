"""Draws a new adapter's factors, as its config asks."""

import math

from torch import nn

from ..config import Config, FacTConfig
from ..formats import starts
from .factors import Factors, initialize


def draw(module: nn.Module, config: Config) -> None:
    if isinstance(config, FacTConfig) and config.format in starts.FORMATS_WITH_INITS and config.init == "authors":
        owners = [owner for owner in module.modules() if isinstance(owner, Factors)]
        slices = sum(math.prod(owner["p"].shape[:-1]) for owner in owners if "p" in owner.starts)
        for owner in owners:
            for name in owner.starts.keys() & {"u", "core", "p"}:
                owner.starts[name] = starts.authors_bound(name, owner[name].shape[-4:], slices)
    initialize(module)
