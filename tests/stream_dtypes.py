"""The dtypes that flow through a fused model under autocast, against those of the stock model."""

import torch
from torch import nn

import pyfact
from pyfact.models.discovery.family import find_blocks
from tests import architectures, zoo

IDS = torch.ones(2, 6, dtype=torch.long)
PIXELS = torch.ones(2, 3, 16, 16)


def _llama_with(norm):
    model = architectures.build("llama")
    for block in model.model.layers:
        block.input_layernorm = norm(32, eps=1e-6)
    return model


def _scaled_in_place():
    model = zoo.build("timm_vit_scaled")
    for block in model.blocks:
        block.ls1.inplace = block.ls2.inplace = True
    return model


BUILDERS = {
    "llama": (lambda: architectures.build("llama"), IDS),
    "gemma2": (lambda: architectures.build("gemma2"), IDS),
    "torch's RMSNorm": (lambda: _llama_with(nn.RMSNorm), IDS),
    "LayerNorm in a decoder": (lambda: _llama_with(nn.LayerNorm), IDS),
    "gpt2": (lambda: architectures.build("gpt2"), IDS),
    "bert": (lambda: zoo.build("bert"), IDS),
    "dinov2_swiglu": (lambda: zoo.build("dinov2_swiglu"), PIXELS),
    "LayerScale": (lambda: zoo.build("timm_vit_scaled"), PIXELS),
    "LayerScale in place": (_scaled_in_place, PIXELS),
}
# The dtype of the matrices and embeddings, and that of the norms and LayerScales.
WEIGHTS = {
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "bf16 with fp32 gains": (torch.bfloat16, torch.float32),
}


def seen(model, run):
    """Of each block's output, and of its attention's input where that stays the model's own."""
    dtypes = []
    hooks = []

    def note_input(module, args, kwargs):
        dtypes.append(kwargs["hidden_states"].dtype)

    for block in find_blocks(model):
        hooks.append(block.module.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype)))
        if hasattr(block.module, "self_attn"):
            hooks.append(block.module.self_attn.register_forward_pre_hook(note_input, with_kwargs=True))
    run()
    for hook in hooks:
        hook.remove()
    return dtypes


def assert_as_stock(name, weights, device):
    build, example = BUILDERS[name]
    of_matrices, of_gains = WEIGHTS[weights]
    model = build().to(device, of_matrices)
    for module in model.modules():
        if {parameter.dim() for parameter in module.parameters()} == {1}:
            module.to(of_gains)
    example = example.to(device, of_matrices if example.is_floating_point() else None)
    with torch.autocast(device, torch.bfloat16):
        stock = seen(model, lambda: model(example))
        pyfact.apply(model, pyfact.FacTConfig(rank=4))
        assert [block.reason for block in pyfact.explain(model, example).blocks] == [None, None]
        assert seen(model, lambda: model(example)) == stock
