"""Real checkpoints, loaded as a user loads them, train fused on Triton."""

import pytest
import torch
import transformers as hf

import pyfact

pytestmark = pytest.mark.pretrained

IDS = torch.ones(2, 24, dtype=torch.long)
CHECKPOINTS = {
    "google/vit-base-patch16-224": (
        hf.AutoModelForImageClassification,
        pyfact.FacTConfig(rank=16),
        {"pixel_values": torch.zeros(2, 3, 224, 224), "labels": IDS[:, 0]},
    ),
    "Salesforce/blip-vqa-base": (
        hf.BlipForQuestionAnswering,
        pyfact.UniAdapterConfig(128),
        {"pixel_values": torch.zeros(2, 3, 384, 384), "input_ids": IDS, "labels": IDS},
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        hf.AutoModelForCausalLM,
        pyfact.FacTConfig("lora", 16),
        {"input_ids": IDS, "labels": IDS},
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("int8", [False, True])
def test_it_trains_fused_on_triton(name, int8, launched):
    cls, config, example = CHECKPOINTS[name]
    backbone = cls.from_pretrained(name)
    model = pyfact.apply(pyfact.quantize(backbone) if int8 else backbone, config).cuda().train()
    inputs = {key: tensor.cuda() for key, tensor in example.items()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.autocast("cuda", torch.bfloat16):
        assert {(block.backend, block.reason) for block in pyfact.explain(model, **inputs).blocks} == {("triton", None)}
        launched.clear()
        loss = model(**inputs).loss
    forward = len(launched)
    loss.backward()
    torch.optim.AdamW(trained).step()
    assert 0 < forward < len(launched)
    assert any(launch.kernel == "int8_gemm" for launch in launched) == int8
    assert all(parameter.grad is not None for parameter in trained)
