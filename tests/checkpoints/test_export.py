import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig
from tests import zoo

peft = pytest.importorskip("peft")


@pytest.mark.parametrize(
    "name, config",
    [
        *((name, FacTConfig("tt", (2, 3), scale=0.5)) for name in zoo.BUILDERS),
        *((name, FacTConfig("tucker", (2, 3, 4), scale=0.5)) for name in ("vit", "timm_vit")),
        *((name, FacTConfig("matrix_batch", 2, scale=0.5)) for name in ("vit", "timm_vit", "blip_captioning")),
        *((name, FacTConfig("matrix_batch", 2, roles=("q", "v"))) for name in ("timm_vit", "torchvision_vit")),
        ("torchvision_vit", FacTConfig(roles=("o",))),
    ],
)
def test_peft_gives_the_same_logits(name, config, tmp_path):
    model = zoo.trained(name, config)
    pyfact.export_lora(model, tmp_path)
    loaded = peft.PeftModel.from_pretrained(zoo.build(name), tmp_path).eval()
    torch.testing.assert_close(zoo.run(loaded), zoo.run(model), rtol=0, atol=1e-4)


def test_a_merged_model_is_plain(tmp_path):
    model, pixels = zoo.trained("vit", FacTConfig()), zoo.inputs()[0]
    expected = model(pixels).logits
    pyfact.merge(model).save_pretrained(tmp_path)
    plain, report = hf.AutoModelForImageClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(plain(pixels).logits, expected, rtol=0, atol=1e-4)
    program = torch.export.export(model, (pixels,))
    assert "pyfact" not in str(program.graph)
    torch.testing.assert_close(program.module()(pixels).logits, expected, rtol=0, atol=1e-4)
