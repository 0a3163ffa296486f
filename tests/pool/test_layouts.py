"""Rows that are not [batch, tokens], and weights that the kernels cannot read."""

import copy

import pytest
import torch
from torch import nn

import pyfact
from pyfact.nn.frozen import weight_of
from tests import zoo
from tests.pool.mixes import KINDS, assert_rows, expected_rows, pool_of, save, save_kinds, why_apart


class Encoder(nn.Module):
    """`arrange` takes [batch, tokens, width] to what the blocks see, and `restore` takes it back."""

    def __init__(self, arrange, restore, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=batch_first)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(16, 3)
        self.arrange, self.restore = arrange, restore

    def forward(self, x):
        return self.head(self.restore(self.encoder(self.arrange(x))).mean(1))


def swap(x):
    return x.transpose(0, 1)


@pytest.mark.parametrize("tokens", [3, 4, 6], ids=["as many as samples", "other", "a multiple"])
def test_tokens_before_the_batch(tokens, tmp_path):
    plain, x = zoo.redraw(Encoder(swap, swap, False)), torch.randn(3, tokens, 16)
    folders, names = save_kinds(plain, tmp_path, ("tt", "lora", "uniadapter")), ["tt", "uniadapter", "lora"]
    pool = pool_of(plain, folders)
    assert_rows(pool(x, adapter_names=names), expected_rows(plain, folders, names, lambda m: m(x)))
    assert not why_apart(pool, x, adapter_names=names)


def with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def with_bitsandbytes(model):
    bnb = pytest.importorskip("bitsandbytes")
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and "layers" in path:
            small = bnb.nn.Linear8bitLt(layer.in_features, layer.out_features, layer.bias is not None, False)
            small.load_state_dict(layer.state_dict())
            model.set_submodule(path, small.to("cpu").eval())
    return model


@pytest.mark.parametrize("quantise", [with_torchao, with_bitsandbytes])
def test_quantised_backbones(quantise, tmp_path):
    dense, pixels = zoo.build("vit"), zoo.inputs(3)[0]
    folders = {kind: save(dense, KINDS[kind], tmp_path / kind) for kind in ("tt", "uniadapter")}
    plain, names = quantise(copy.deepcopy(dense)), ["tt", None, "uniadapter"]
    expected = expected_rows(plain, folders, names, lambda model: model(pixels).logits)
    for path, layer in plain.named_modules():  # the stock LLM.int8 would round the plain row's activations too
        if isinstance(layer, nn.Linear):
            dense.get_submodule(path).weight.data = weight_of(layer).detach()
    expected[1] = dense(pixels).logits[1].detach()
    assert_rows(pool_of(plain, folders)(pixels, adapter_names=names).logits, expected)


def test_the_model_may_repack_its_4_bit_weights():
    bnb, plain, pixels = pytest.importorskip("bitsandbytes"), zoo.build("vit"), zoo.inputs(2)[0]
    path, dense = next((path, layer) for path, layer in plain.named_modules() if isinstance(layer, nn.Linear))
    small = bnb.nn.Linear4bit(dense.in_features, dense.out_features, quant_type="nf4")
    small.load_state_dict(dense.state_dict())
    plain.set_submodule(path, small.to("cpu").eval())
    pool = pyfact.AdapterPool(plain)
    before = pool(pixels, adapter_names=None).logits
    small.weight.data = small.weight.data.flip(0)  # repacking rebinds the data, and edits the state in place
    small.weight.quant_state.absmax = 2 * small.weight.quant_state.absmax
    assert torch.equal(pool(pixels, adapter_names=None).logits, before)


def test_the_frames_of_a_clip(tmp_path):
    blip, (_, ids, mask) = zoo.build("blip_retrieval"), zoo.inputs(3)
    folders, names = save_kinds(blip, tmp_path, ("tt", "uniadapter")), ["uniadapter", None, "tt"]
    inputs = torch.randn(3, 2, 3, 16, 16), ids, mask, torch.tensor([[True, True], [True, False], [True, True]])
    expected = expected_rows(blip, folders, names, lambda model: pyfact.VideoBlip(model)(*inputs).logits)
    assert_rows(pool_of(pyfact.VideoBlip(blip), folders)(*inputs, adapter_names=names).logits, expected)
