"""A linear's neighbours, as the extension takes them."""

from torch import Tensor

from ...calls.neighbours import ACTIVATIONS, Prologue, Scaling
from . import extension as c
from .extension import matrix, maybe


def prologue_of(x: Tensor, prologue: Prologue[Tensor], stats: Tensor | None = None) -> c.Prologue:
    weight, bias, eps, rms, stats = (*prologue.norm, stats) if prologue.norm else (None, None, 0.0, False, None)
    activation = ACTIVATIONS.index(prologue.activation)
    return c.Prologue(matrix(x), maybe(weight), maybe(bias), eps, maybe(stats), activation, prologue.gated, rms)


def written_to(z: Tensor) -> c.GemmInput:
    return c.GemmInput(c.TYPES[z.dtype], matrix(z))


def scaling_of(scaling: Scaling[Tensor] | None) -> c.Scaling | None:
    if scaling is None:
        return None
    per_sample = None if scaling.sample_gain is None else scaling.sample_gain.view(-1, 1)
    return c.Scaling(scaling.factor, maybe(scaling.gain), maybe(scaling.keep), maybe(per_sample))
