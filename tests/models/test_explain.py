import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig
from pyfact.calls import OPS, Backend
from tests import architectures, zoo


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
    hooks = [(len(module._forward_pre_hooks), len(module._forward_hooks)) for module in model.modules()]
    assert all(block.fused for block in pyfact.explain(model, ids, past_key_values=cache).blocks)
    assert cache.get_seq_length() == 0 and not norm.running_mean.any() and torch.equal(torch.get_rng_state(), state)
    assert hooks == [(len(module._forward_pre_hooks), len(module._forward_hooks)) for module in model.modules()]


def parts_of(model, **given):
    return {part.name: (part.backend, part.reason) for part in pyfact.explain(model, **given).blocks[0].parts}


def test_each_part_says_where_it_ran():
    model = zoo.adapted("vit", FacTConfig(rank=2))
    pixels = zoo.inputs()[0]
    block = model.vit.layers[0]
    ran = {path for path, module in block.named_modules() if isinstance(module, torch.nn.Linear | torch.nn.LayerNorm)}
    parts = parts_of(model, pixel_values=pixels)
    assert set(parts) == ran | {"attention", "mlp.activation_fn"}
    assert set(parts.values()) == {("cpp", None)}
    with pyfact.use_backend("reference"):
        assert set(parts_of(model, pixel_values=pixels).values()) == {
            ("reference", "the reference back end has no kernel for it")
        }

    block.mlp.activation_fn = torch.nn.Softplus()
    parts = parts_of(model, pixel_values=pixels)
    assert parts.pop("mlp.activation_fn") == ("torch", "the kernels do not know it")
    assert set(parts.values()) == {("cpp", None)}
    assert "  mlp.activation_fn on torch: the kernels do not know it" in str(pyfact.explain(model, pixels)).splitlines()

    block.mlp.register_forward_hook(lambda *_: None)
    parts = parts_of(model, pixel_values=pixels)
    assert parts.pop("the rest") == ("torch", "mlp has a hook")
    assert len(parts) == 6 and set(parts.values()) == {("cpp", None)}


def test_a_hooked_attention_is_the_models_own_but_for_the_projections():
    model = pyfact.apply(hf.LlamaForCausalLM(hf.LlamaConfig(**architectures.GROUPED)), FacTConfig(rank=2))
    assert parts_of(model, **architectures.inputs("llama"))["attention"] == ("cpp", None)
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    parts = parts_of(model, **architectures.inputs("llama"))
    assert parts.pop("attention") == ("torch", "the model's own runs, as self_attn has a hook")
    assert parts["self_attn.k_proj"] == parts["mlp.down_proj"] == ("cpp", None)


@pytest.mark.parametrize("family", ["cpp", "triton"])
def test_the_table_of_kernels_is_what_the_back_ends_override(family):
    backend = pyfact.backends.load(family)
    own = type(getattr(backend, "backend", backend))  # Triton's is wrapped by the self-check
    methods = {op: "gathered_linear" if op == "gathered" else op for op in OPS}
    overridden = {op for op, method in methods.items() if getattr(own, method) is not getattr(Backend, method)}
    assert overridden == {op for op, where in pyfact.backends.what_runs_where(family).items() if where == family}
    assert 0 < len(overridden) < len(OPS)
