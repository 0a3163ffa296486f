"""The rivals that every whole-model case is made of."""

import copy
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import pyfact
from pyfact import reference
from pyfact.config import Config
from pyfact.models.blocks.fused import FusedBlock
from pyfact.models.discovery.family import find_blocks

from .measure import Results, Rival, Setup

Loss = Callable[[nn.Module], Tensor]


class EagerLinear(pyfact.nn.FacTLinear):
    def forward(self, x: Tensor) -> Tensor:
        binding, core = self.binding, torch.cat([slot["core"] for slot in self.binding.adapted])
        options = {"core": core, "dropout": binding.config.dropout, "training": True}
        return reference.tt_linear(x, self.weight, self.bias, **binding.shared.tensors(), **options)


class EagerAdapter(pyfact.nn.UniAdapter):
    def forward(self, x: Tensor, modality: str, residual: Tensor | bool = True) -> Tensor:
        ups = [self.up[name].weight for name in (("text", "cross") if modality == "cross" else (modality,))]
        return reference.uniadapter(x, self.down.weight, ups, residual=residual)


def twin(model: nn.Module) -> nn.Module:
    """A copy on the same frozen blocks. A head is its own, since adapting a model widens that in place."""
    shared = [p for block in find_blocks(model) for p in block.module.parameters() if not p.requires_grad]
    return copy.deepcopy(model, {id(p): p for p in shared})


def adapted(base: nn.Module, config: Config, eager: bool = False) -> nn.Module:
    torch.manual_seed(0)
    model = pyfact.apply(twin(base), config)
    with torch.no_grad():
        for parameter in model.pyfact.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    classes = {pyfact.nn.FacTLinear: EagerLinear, pyfact.nn.UniAdapter: EagerAdapter}
    for module in model.modules() if eager else ():
        module.__class__ = classes.get(type(module), type(module))
        if isinstance(fused := getattr(vars(module).get("forward"), "__self__", None), FusedBlock):
            module.forward = fused.adapters.unfused
    return model


def compiled(setup: Setup, model: nn.Module) -> nn.Module:
    """Block by block, which torch recommends for repeated blocks."""
    for block in [] if setup.tiny else find_blocks(model):
        block.module.compile(dynamic=False)
    return model


def step(model: nn.Module, loss: Loss, expected: Results | None = None, yardstick: Results | None = None) -> Rival:
    """Forward, backward and AdamW, at a learning rate of zero so that every round does the same."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True, capturable=trained[0].is_cuda)

    def update(grads: Sequence[Tensor]) -> None:
        for parameter, grad in zip(trained, grads, strict=True):
            parameter.grad = grad.contiguous()
        optimizer.step()
        optimizer.zero_grad()

    return Rival(lambda: loss(model), trained, expected, update, yardstick=yardstick)


def frozen_step(setup: Setup, base: nn.Module, loss: Loss, embeddings: Sequence[str]) -> Rival:
    """The frozen model, with the gradient taken back to its embeddings."""
    model, probe = twin(base), torch.zeros((), device=setup.device, dtype=setup.dtype, requires_grad=True)
    for path in embeddings:
        model.get_submodule(path).register_forward_hook(lambda _, args, output: output + probe)
    return Rival(lambda: loss(model), [probe])


def frozen(setup: Setup, model: nn.Module) -> nn.Module:
    return model.to(setup.device, setup.dtype).requires_grad_(False).train()


def standard_for(setup: Setup, eager: nn.Module, loss: Loss) -> tuple[Results, Results | None]:
    """What a step must give. In bf16 that is the eager step in fp32, give or take twice eager's own error."""
    same_dtype = functools.cache(step(eager, setup.autocast()(loss)).__call__)
    if setup.precision == "fp32":
        return same_dtype, None
    return functools.cache(lambda: step(copy.deepcopy(eager).float(), loss)()), same_dtype
