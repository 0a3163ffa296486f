import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig
from tests import zoo


def test_the_report_on_cpp():
    model = zoo.adapted("vit", FacTConfig(rank=2))
    report = pyfact.explain(model, pixel_values=zoo.inputs()[0])
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert (report.trainable, report.total) == (trained, sum(p.numel() for p in model.parameters()))
    assert [(b.name, b.backend, b.fused, b.reason) for b in report.blocks] == [
        (f"vit.layers.{index}", "cpp", True, None) for index in range(2)
    ]
    assert report.summary() == "2 of 2 blocks fused on cpp"
    assert str(report).splitlines()[2:] == ["vit.layers.0-1  cpp       yes"]


def test_each_block_that_is_not_fused_says_why():
    def reasons(model, **given):
        with pyfact.use_backend("reference"):
            return {(block.backend, block.reason) for block in pyfact.explain(model, **given).blocks if not block.fused}

    pixels, ids, _ = zoo.inputs()
    model, unfused = zoo.adapted("vit", FacTConfig()), zoo.adapted("vit", FacTConfig(fuse_blocks=False))
    assert reasons(unfused, pixel_values=pixels) == {("reference", "fuse_blocks is off")}
    with pyfact.disable_adapter(model):
        assert reasons(model, pixel_values=pixels) == {("torch", "its adapter is switched off")}
    model.set_attn_implementation("eager")
    given = {"pixel_values": pixels, "output_attentions": True}
    assert reasons(model, **given) == {("reference", "the attention maps are asked for")}
    clip = zoo.adapted("clip", FacTConfig(towers=("text",)))
    assert reasons(clip, pixel_values=pixels, input_ids=ids) == {("torch", "it has no adapter")}
    with pytest.raises(ValueError, match="has no adapter"):
        pyfact.explain(zoo.build("vit"), pixels)


def test_it_changes_nothing():
    config = hf.BertConfig(**zoo.SIZE, **zoo.TEXT, is_decoder=True)
    model = pyfact.apply(hf.BertLMHeadModel(config), FacTConfig(dropout=0.5)).train()
    model.cls.predictions.transform.LayerNorm = norm = torch.nn.BatchNorm1d(6)
    cache, ids, state = hf.DynamicCache(), zoo.inputs()[1], torch.get_rng_state()
    assert all(block.fused for block in pyfact.explain(model, ids, past_key_values=cache).blocks)
    assert cache.get_seq_length() == 0 and not norm.running_mean.any() and torch.equal(torch.get_rng_state(), state)
    assert not any(module._forward_pre_hooks for module in model.bert.modules())
