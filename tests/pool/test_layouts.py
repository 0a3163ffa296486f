"""Rows that are not [batch, tokens], and weights that the kernels cannot read."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import pyfact
from tests import architectures, zoo
from tests.pool.mixes import KINDS, assert_rows, expected_rows, pool_of, save, save_kinds

NAMES = ["tt", None, "lora"]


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
    assert_rows(pool_of(plain, folders)(x, adapter_names=names), expected_rows(plain, folders, names, lambda m: m(x)))


def test_interleaved_samples_are_refused_by_name(tmp_path):
    """Two views of the batch, one after the other, as in contrastive learning."""
    plain = zoo.redraw(Encoder(lambda x: torch.cat([x, -x]), lambda y: sum(y.chunk(2)), True))
    folders, x = save_kinds(plain, tmp_path, ("tt", "lora")), torch.randn(3, 4, 16)
    pool = pool_of(plain, folders)
    for _ in range(2):
        with pytest.raises(pyfact.MixError, match=r"encoder\.layers\.0.*not in the samples' order"):
            pool(x, adapter_names=NAMES)
    assert_rows(pool(x, adapter_names="tt"), expected_rows(plain, folders, ["tt"] * 3, lambda model: model(x)))


def test_positions_that_the_batch_shares_are_refused_by_name(tmp_path):
    options = {"relative_attention": True, "pos_att_type": ["c2p"], "share_att_key": True, "max_relative_positions": 3}
    plain = zoo.redraw(hf.DebertaV2ForSequenceClassification(hf.DebertaV2Config(**zoo.SIZE, **zoo.TEXT, **options)))
    folders, inputs = save_kinds(plain, tmp_path, ("tt", "lora", "tucker")), architectures.text(3)
    pool, names = pool_of(plain, folders), ["tucker", None, "tucker"]  # which leaves q and k alone
    with pytest.raises(pyfact.MixError, match="deberta.encoder.layer.0"):
        pool(**inputs, adapter_names=NAMES)
    expected = expected_rows(plain, folders, names, lambda model: model(**inputs).logits)
    assert_rows(pool(**inputs, adapter_names=names).logits, expected)


def test_routed_experts_are_refused_by_name(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 2, "num_sparse_encoder_layers": 1}
    plain = zoo.redraw(
        hf.SwitchTransformersEncoderModel(hf.SwitchTransformersConfig(vocab_size=50, **sizes, num_experts=2))
    )
    pool = pool_of(plain, save_kinds(plain, tmp_path, ("tt", "lora")))
    with pytest.raises(pyfact.MixError, match="experts.*a router picks"):
        pool(**architectures.text(3), adapter_names=NAMES)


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
    assert_rows(pool_of(plain, folders)(pixels, adapter_names=names).logits, expected)


def test_the_frames_of_a_clip(tmp_path):
    blip, (_, ids, mask) = zoo.build("blip_retrieval"), zoo.inputs(3)
    folders, names = save_kinds(blip, tmp_path, ("tt", "uniadapter")), ["uniadapter", None, "tt"]
    inputs = torch.randn(3, 2, 3, 16, 16), ids, mask, torch.tensor([[True, True], [True, False], [True, True]])
    expected = expected_rows(blip, folders, names, lambda model: pyfact.VideoBlip(model)(*inputs).logits)
    assert_rows(pool_of(pyfact.VideoBlip(blip), folders)(*inputs, adapter_names=names).logits, expected)
