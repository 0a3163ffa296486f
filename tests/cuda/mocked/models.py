"""The tiny models of the other tests, on the mock's devices."""

import torch
from torch.utils._pytree import tree_map_only

from tests import architectures, zoo


def build(name):
    return (zoo if name in zoo.BUILDERS else architectures).build(name)


def pretrained(name, folder, **options):
    """By way of `from_pretrained`, which turns Hub kernels on and serves `device_map`."""
    model = build(name)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


def run(name, model):
    if name in zoo.BUILDERS:
        return zoo.run(model)
    like = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    inputs = tree_map_only(torch.Tensor, lambda t: t.to(like.device), architectures.inputs(name, 3, like.dtype))
    return architectures.read(name, model(**inputs))


def outcomes(name, model):
    """Each block's back end, or why it did not run fused."""
    return [block.reason or block.backend for block in zoo.explain(model, lambda model: run(name, model)).blocks]


def step(name, model):
    """Forward and backward. Each factor must get a gradient where it lives."""
    model.zero_grad()
    run(name, model).float().sum().backward()
    for key, factor in model.pyfact.named_parameters():
        assert factor.grad is not None and factor.grad.device == factor.device, key


def kernels(launched):
    return {launch.kernel for launch in launched}
