import math

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import pyfact
from tests import zoo
from tests.oracle import GOLDEN, assert_near, needs_golden


def sine_pixels(*shape):
    return torch.sin(0.37 * torch.arange(math.prod(shape), dtype=torch.float64) + 0.5).float().view(shape)


def assert_within_1e_4(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@needs_golden
@pytest.mark.pretrained
@pytest.mark.parametrize("name, scale", [("fact_tt", 1.0), ("fact_tk", 0.1)])
def test_fact(name, scale):
    expected = load_file(GOLDEN / f"{name}_expected.safetensors")
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224-in21k")
    pyfact.import_checkpoint(model, GOLDEN / f"{name}.pt", scale=scale)
    with pyfact.use_backend("cpp"):
        output = model(sine_pixels(2, 3, 224, 224), labels=torch.tensor([3, 7]))
    output.loss.backward()
    assert_within_1e_4(output.logits, expected["logits"])
    shared, head = model.pyfact.vision.stage0, model.classifier
    grads = {"FacTu.weight": shared.u.grad.T, "FacTv.weight": shared.v.grad, "head.weight": head.weight.grad}
    for key, grad in (grads | {"head.bias": head.bias.grad}).items():
        assert_near(grad, expected[f"grad.{key}"], 1e-4, key)


@needs_golden
@pytest.mark.pretrained
@torch.no_grad()
def test_uniadapter(tmp_path):
    expected = load_file(GOLDEN / "uniadapter_expected.safetensors")
    with_kv = torch.load(GOLDEN / "uniadapter.pt", weights_only=True)
    with_kv["model"] |= torch.load(GOLDEN / "uniadapter_kv.pt", weights_only=True)["model"]
    torch.save(with_kv, tmp_path / "kv.pt")
    model, ids = hf.BlipForQuestionAnswering.from_pretrained("Salesforce/blip-vqa-base"), expected["input_ids"]
    pyfact.import_checkpoint(model, GOLDEN / "uniadapter.pt", scale=0.1)
    image = model.vision_model(sine_pixels(1, 3, 384, 384))[0]
    assert_within_1e_4(image[:, :4], expected["vision"])
    assert_within_1e_4(model.text_encoder(ids)[0], expected["text"])

    def check(suffix):
        states = model.text_encoder(ids, encoder_hidden_states=image)[0]
        assert_within_1e_4(states, expected[f"multimodal{suffix}"])
        decoded = model.text_decoder.bert(expected["decoder_input_ids"], encoder_hidden_states=states, is_decoder=True)
        assert_within_1e_4(decoded[0], expected[f"decoder{suffix}"])

    check("")
    pyfact.save_adapter(pyfact.import_checkpoint(model, tmp_path / "kv.pt"), tmp_path / "ours")
    pyfact.load_adapter(pyfact.remove_adapter(model), tmp_path / "ours")
    check("_kv")


@needs_golden
@pytest.mark.parametrize("name", ["fact_tt.pt", "uniadapter.pt"])
def test_a_checkpoint_for_another_model_changes_nothing(name):
    model = zoo.build("vit")
    with pytest.raises(pyfact.AdapterError, match=f"cannot load .*{name}"):
        pyfact.import_checkpoint(model, GOLDEN / name, scale=1.0)
    assert not hasattr(model, "pyfact")


@pytest.mark.parametrize(
    "content, message",
    [
        ({"weight": torch.zeros(1)}, "has neither"),
        ({"FacTu.weight": torch.zeros(2, 32)}, "missing 'FacTv.weight'"),
        ([1, 2], "holds a list"),
        (torch.nn.Linear(1, 1), "tensors alone"),
        (b"not a checkpoint", "damaged"),
    ],
)
def test_foreign_files_are_refused(content, message, tmp_path):
    file = tmp_path / "foreign.pt"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(pyfact.AdapterError, match=message):
        pyfact.import_checkpoint(zoo.build("vit"), file, scale=1.0)
