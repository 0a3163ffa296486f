"""A whole block in bf16 on Triton. On a GPU it has the size of a real run, which alone reaches the real tiles."""

import copy

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig, UniAdapterConfig, processor
from tests import zoo
from tests.oracle import GPU

BATCH, TOKENS, WIDTH, REPEATS = (64, 197, 768, 50) if GPU == "cuda" else (2, 5, 32, 2)


@pytest.fixture
def deterministic():
    """Flash attention's backward pass would otherwise sum in any order."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "config, backend",
    [
        (FacTConfig(rank=16, dropout=0.1), "triton:cublas"),
        (FacTConfig(rank=16, dropout=0.1), "triton:fused"),
        (UniAdapterConfig(128, activation="gelu"), "triton"),
    ],
)
def test_a_block_on_triton_is_right_and_repeats(config, backend, deterministic, monkeypatch):
    monkeypatch.setattr(processor, "is_native", lambda dtype: True)  # or the yardstick would be in fp32 on AVX2
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": max(2, WIDTH // 64)}
    model = hf.ViTModel(hf.ViTConfig(**sizes, num_hidden_layers=1), add_pooling_layer=False).to(GPU, torch.bfloat16)
    pyfact.apply(model, config).train()
    with torch.no_grad():
        for parameter in model.pyfact.parameters():
            parameter.normal_(std=parameter.numel() ** -0.3)
    x, dy = torch.randn(2, BATCH, TOKENS, WIDTH, device=GPU).bfloat16()

    def results(model, backend):
        block, hidden = pyfact.models.discovery.family.find_blocks(model)[0].module, x.to(model.dtype).requires_grad_()
        torch.manual_seed(1)
        with pyfact.use_backend(backend):
            y = block(hidden)
        return y, *torch.autograd.grad(y, [hidden, *model.pyfact.parameters()], dy.to(y.dtype))

    pixels = torch.zeros(1, 3, 224, 224, device=GPU, dtype=torch.bfloat16)
    with pyfact.use_backend("reference"):
        assert pyfact.explain(model, pixels).blocks[0].fused
    with zoo.unfused():
        exact, eager = results(copy.deepcopy(model).double(), "reference"), results(model, "reference")
    first = results(model, backend)
    for index, (ours, theirs, wanted) in enumerate(zip(first, eager, exact, strict=True)):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm(), index
    for _ in range(REPEATS):
        assert all(map(torch.equal, results(model, backend), first))
