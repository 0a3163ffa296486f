import copy
import functools

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import UniAdapterConfig
from tests import oracle, zoo
from tests.oracle import assert_near

SERVED = [name for name in zoo.BUILDERS if "swin" not in name]


def branch(model, group, depth, x, *ups):
    adapter = model.pyfact.get_submodule(f"{group}.layer{depth}")
    return 0.1 * sum((x @ adapter.down.weight.T).relu() @ adapter.up[name].weight.T for name in ups)


@pytest.mark.parametrize("name", SERVED)
def test_starts_as_the_original_and_can_be_switched_off(name):
    model = zoo.build(name)
    before, exact = zoo.run(model), zoo.build(name).double()
    # The kernels sum in another order than torch, which only float64 tells apart from a fault.
    expected = zoo.run(exact)
    assert_near(zoo.run(pyfact.apply(exact, UniAdapterConfig(4))), expected, oracle.TOLERANCE[torch.float64])
    assert_near(zoo.run(pyfact.apply(model, UniAdapterConfig(4))), expected, oracle.TOLERANCE[torch.float32])
    output = zoo.run(zoo.randomize(model))
    assert not torch.allclose(output, before, rtol=1e-4)
    assert all(grad is not None and grad.any() for grad in zoo.gradients(model, output).values())
    with pyfact.disable_adapter(model):
        assert_near(zoo.run(model), before, 1e-6)
    assert torch.equal(zoo.run(pyfact.remove_adapter(model)), before)


@pytest.mark.parametrize("name", ["vit", "dinov2", "timm_vit_scaled", "torchvision_vit", "bert"])
def test_on_one_encoder_it_is_the_classic_adapter(name):
    model, plain = zoo.adapted(name, UniAdapterConfig(4)), zoo.build(name)
    for block in pyfact.models.discovery.family.find_blocks(plain):
        tap, seen = "intermediate" if name == "bert" else block.family.layout.norm2, []
        block.module.get_submodule(tap).register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0]))
        block.module.register_forward_hook(
            lambda _, args, out, seen=seen, depth=block.layer: (
                out + branch(model, "shared", depth, seen.pop(), "text" if name == "bert" else "visual")
            )
        )
    assert_near(zoo.run(model), zoo.run(plain), 1e-5)


@pytest.mark.parametrize("share, query_residual", [(True, True), (True, False), (False, True)])
def test_blip_layers_follow_the_paper(share, query_residual):
    model = zoo.adapted("blip_vqa", UniAdapterConfig(4, share=share, query_residual=query_residual))
    plain, x, image = zoo.build("blip_vqa"), torch.randn(2, 5, 32), torch.randn(2, 7, 32)
    for path in ("text_encoder.encoder.layer.1", "text_decoder.bert.encoder.layer.1"):
        layer, stock = model.get_submodule(path), plain.get_submodule(path)
        a = stock.attention(x)[0]
        c = stock.crossattention(a, encoder_hidden_states=image)[0]
        text = branch(model, "shared" if share else "text", 1, a, "text")
        cross = branch(model, "shared", 1, c, "text", "cross") if share else branch(model, "cross", 1, c, "cross")
        assert_near(layer(x), stock(x) + text, 1e-5)
        assert_near(layer(x, image), stock(x, image) + cross + query_residual * text, 1e-5)


@pytest.mark.parametrize("share, count", [(True, 18_874_368), (False, 28_311_552)])
def test_blip_base_weight_count(share, count):
    with torch.device("meta"):
        model = pyfact.apply(hf.BlipForQuestionAnswering(hf.BlipConfig()), UniAdapterConfig(share=share))
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == count


@pytest.mark.parametrize("name", ["blip_vqa", "blip_captioning"])
def test_generate_with_and_without_a_cache(name):
    model, (pixels, ids, _) = zoo.adapted(name, UniAdapterConfig(4, scale=1.0, kv_rank=2)), zoo.inputs()
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    cached, plain = (
        torch.stack(model.generate(pixel_values=pixels, input_ids=ids.clone(), use_cache=cache, **options).logits)
        for cache in (True, False)
    )
    assert_near(cached, plain, 1e-5)


def test_padding_is_masked():
    model, (pixels, ids, mask) = zoo.adapted("blip_retrieval", UniAdapterConfig(4)), zoo.inputs()
    padded = model(ids, pixels, attention_mask=mask).itm_score[:1]
    assert_near(padded, model(ids[:1, :4], pixels[:1]).itm_score, 1e-5)


def test_it_cannot_be_folded(tmp_path):
    model = zoo.adapted("vit", UniAdapterConfig(4))
    for fold in (pyfact.merge, lambda model: pyfact.export_lora(model, tmp_path)):
        with pytest.raises(ValueError, match="non-linear"):
            fold(model)


def test_a_block_without_a_place_is_refused_by_name():
    config = hf.BertConfig(**zoo.SIZE, **zoo.TEXT, is_decoder=True, add_cross_attention=True)
    with pytest.raises(ValueError, match=r"no place in .*BertLayer"):
        pyfact.apply(hf.BertModel(config), UniAdapterConfig(4))


def test_the_layers_on_their_own():
    layer, x = pyfact.nn.UniAdapter(12, 5), torch.randn(2, 3, 12)
    assert torch.equal(layer(x, "cross"), x)
    ups = {name: torch.nn.init.normal_(up.weight) for name, up in layer.up.items()}
    assert_near(layer(x, "cross"), oracle.adapter(x, layer.down.weight, up0=ups["text"], up1=ups["cross"]), 1e-5)
    with pytest.raises(ValueError, match="modality must be one of 'visual', 'text', 'cross'; got 'audio'"):
        layer(x, "audio")
    frames, text = torch.randn(2, 3, 4, 6), torch.randn(2, 6)
    expected = oracle.pfa(frames, text, temperature=2.0, normalize="mean")[0]
    assert_near(pyfact.nn.FrameAwareAttention(2.0, "mean")(frames, text), expected, 1e-5)


def _convnext(size):
    config = hf.ConvNextConfig(num_stages=1, hidden_sizes=[8], depths=[2], patch_size=2)
    return hf.ConvNextModel(config), torch.randn(2, 3, size, size), "encoder.stages.0.layers", "layernorm"


def _vitdet(size):
    config = hf.VitDetConfig(**zoo.DINOV2 | {"image_size": size, "patch_size": 2, "hidden_size": 8})
    return hf.VitDetModel(config), torch.randn(2, 3, size, size), "encoder.layer", "norm2"


@pytest.mark.parametrize("size", [12, 16], ids=["other sizes", "as high and wide as it has channels"])
@pytest.mark.parametrize("build", [_convnext, _vitdet])
def test_a_block_that_gives_its_channels_first(build, size):
    plain, pixels, blocks, norm = build(size)
    model, seen = zoo.randomize(pyfact.apply(copy.deepcopy(zoo.redraw(plain)), UniAdapterConfig(4))), []

    def add(depth, block, args, output):
        term = branch(model, "shared", depth, seen.pop(), "visual").permute(0, 3, 1, 2)
        return (output[0] + term,) if isinstance(output, tuple) else output + term

    for depth, block in enumerate(plain.get_submodule(blocks)):
        block.get_submodule(norm).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        block.register_forward_hook(functools.partial(add, depth))
    assert_near(model(pixels).last_hidden_state, plain(pixels).last_hidden_state, 1e-5)


def test_a_block_that_gives_a_list():
    plain = zoo.redraw(hf.OpenAIGPTModel(hf.OpenAIGPTConfig(n_embd=32, n_layer=2, n_head=2, vocab_size=50)))
    model, x = zoo.randomize(pyfact.apply(copy.deepcopy(plain), UniAdapterConfig(4))), torch.randn(2, 5, 32)
    stock = plain.h[0]
    expected = stock(x)[0] + branch(model, "shared", 0, stock.ln_1(x + stock.attn(x)[0]), "text")
    assert_near(model.h[0](x)[0], expected, 1e-5)


@pytest.mark.parametrize(
    "kind, options", [("mobilebert", {}), ("mobilebert", {"num_feedforward_networks": 1}), ("deepseek_v4", {})]
)
def test_a_block_whose_mlp_reads_another_stream_is_refused(kind, options):
    with torch.device("meta"):
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, num_hidden_layers=2, **options))
    with pytest.raises(ValueError, match="UniAdapter has no place in"):
        pyfact.apply(model, UniAdapterConfig(4))


def test_a_block_that_widens_the_stream_is_named_and_the_others_train():
    config = hf.HieraConfig(embed_dim=8, depths=[2, 2, 2, 2], num_heads=[1] * 4, image_size=[64, 64])
    with pytest.warns(UserWarning, match=r"no place in encoder.stages.1.layers.0 \(HieraLayer\) and 2 more"):
        model = zoo.randomize(pyfact.apply(zoo.redraw(hf.HieraModel(config)), UniAdapterConfig(4)))
    assert all(grad.any() for grad in zoo.gradients(model, model(torch.randn(1, 3, 64, 64))[0]).values())
