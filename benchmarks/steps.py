"""The rivals that every whole-model case is made of."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

import pyfact
from pyfact import reference
from pyfact.config import Config
from pyfact.models.blocks.fused import FusedBlock
from pyfact.models.discovery.family import find_blocks

from .checks import Results
from .measure import Rival, Setup

Loss = Callable[[nn.Module], Tensor]
INT8_COSINE = 0.98  # the least with fp32, on any backbone in 8 bits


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
    """A copy on the same frozen memory. Plain parameters are new ones, since a cast changes a parameter in place."""
    shared = {
        id(p): nn.Parameter(p.data, requires_grad=False) if type(p) is nn.Parameter else p
        for p in model.parameters()
        if not p.requires_grad
    }
    return copy.deepcopy(model, shared)


def in_int8(base: nn.Module) -> nn.Module:
    return pyfact.quantize(twin(base))


def _bytes(tensor: Tensor) -> int:
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def weighed(backbone: nn.Module, rival: Rival) -> Rival:
    """With the size of all that the blocks of its backbone hold, scales and norms included."""
    held = [value for block in find_blocks(backbone) for value in block.module.state_dict().values()]
    return replace(rival, weight_bytes=sum(_bytes(value) for value in held if isinstance(value, Tensor)))


def adapted(base: nn.Module, config: Config, eager: bool = False) -> nn.Module:
    torch.manual_seed(0)
    model = pyfact.apply(twin(base), config)
    for parameter in model.pyfact.parameters():
        parameter.data = parameter.data + 0.01 * torch.randn_like(parameter)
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


def step(
    model: nn.Module,
    loss: Loss,
    expected: Results | None = None,
    yardstick: Results | None = None,
    least_cosine: float | None = None,
) -> Rival:
    """Forward, backward and AdamW, at a learning rate of zero so that every round does the same.

    A cosine leaves out a classifier's gradient, which would outweigh the factors'.
    """
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    factors = [parameter for name, parameter in named.items() if "classifier" not in name]
    trained = factors + [parameter for name, parameter in named.items() if "classifier" in name]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True, capturable=trained[0].is_cuda)

    def update(grads: Sequence[Tensor]) -> None:
        for parameter, grad in zip(trained, grads, strict=True):
            parameter.grad = grad.contiguous()
        optimizer.step()
        optimizer.zero_grad()

    judged = expected if least_cosine is None else lambda: expected()[: 1 + len(factors)]
    return Rival(lambda: loss(model), trained, judged, update, yardstick=yardstick, least_cosine=least_cosine)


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
    return functools.cache(lambda: step(twin(eager).float(), loss)()), same_dtype
