"""Models that no family describes, against a plain float64 copy whose weights get their updates by hand."""

import copy
import re
import warnings

import pytest
import torch
import transformers as hf
from torch import nn

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.models.discovery.family import find_blocks
from tests import architectures, oracle, zoo
from tests.architectures import ALL, adapted, build, run
from tests.oracle import assert_near

TT, LORA = FacTConfig(rank=4), FacTConfig("lora", 3, scale=0.5)
DECODERS = ["llama", "qwen3", "phi3", "gemma2", "gpt_neox", "gpt2"]
# These lie in lists too, but in no block.
NOT_IN_BLOCKS = re.compile(r"head|predictor|merger|hypernetworks|downsample")


def is_conv1d(layer):
    return isinstance(layer, hf.pytorch_utils.Conv1D)


def block_linears(model):
    layers = {path: m for path, m in model.named_modules() if isinstance(m, nn.Linear) or is_conv1d(m)}
    return {path: m for path, m in layers.items() if re.search(r"\.\d+\.", path) and not NOT_IN_BLOCKS.search(path)}


def by_hand(name, model, call=run):
    """The output, and a twin of the model in float64 whose parameters it depends on."""
    twin, plain = copy.deepcopy(model).double(), build(name).double().train(model.training)
    weights = {path: p for path, p in twin.named_parameters() if p.requires_grad and not path.startswith("pyfact.")}
    for path, layer in twin.named_modules():
        if binding := vars(layer).get("binding"):
            weight, bands = plain.get_parameter(f"{path}.weight").detach(), []
            rows = (weight.T if is_conv1d(layer) else weight).split(binding.widths)
            for band, slot in zip(rows, binding.slots, strict=True):
                factors = {} if slot is None else dict((*binding.shared.named_parameters(), *slot.named_parameters()))
                if "a" in factors:
                    band = band + binding.config.scale * factors["b"] @ factors["a"]
                elif factors:
                    band = oracle.dense_weight(band, **factors, scale=binding.config.scale)
                bands.append(band)
            weights[f"{path}.weight"] = torch.cat(bands).T if is_conv1d(layer) else torch.cat(bands)
    with nn.utils.stateless._reparametrize_module(plain, weights):
        return call(name, plain), twin


def assert_as_by_hand(name, model):
    output, (expected, twin) = run(name, model), by_hand(name, model)
    assert_near(output, expected, 5e-5)
    actual, wanted = (
        {key: grad for key, grad in zoo.gradients(*pair).items() if grad is not None}
        for pair in ((model, output), (twin, expected))
    )
    assert actual.keys() == wanted.keys()
    # Softmax ignores what is added to all keys, so some gradients are zero but for rounding.
    assert_near(*(torch.cat([grad.flatten() for grad in grads.values()]) for grads in (actual, wanted)), 1e-4)


@pytest.mark.slow_unless(config=[TT])
@pytest.mark.slow_unless(name=["llama", "phi3", "gpt2", "t5", "timm_beit"])
@pytest.mark.parametrize("config", [TT, LORA], ids=["tt", "lora"])
@pytest.mark.parametrize("name", ALL)
def test_outputs_and_gradients(name, config):
    assert_as_by_hand(name, adapted(name, config))


@pytest.mark.parametrize("kind", ["tucker", "matrix_batch"])
@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2", "timm_beit"])
def test_the_other_formats(name, kind):
    assert_as_by_hand(name, adapted(name, FacTConfig(kind, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2"])
def test_language_models_on_triton(name):
    if torch.cuda.is_available():
        pytest.skip("the inputs are on the CPU, for the interpreter")
    with pyfact.use_backend("triton"):
        assert_as_by_hand(name, adapted(name, TT))


@pytest.mark.slow_unless(name=["qwen3", "gpt2", "t5", "distilbert", "llava", "timm_beit", "upernet"])
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ALL)
def test_training_saving_loading_and_merging(name, tmp_path):
    model, plain = pyfact.apply(build(name), TT), build(name)
    assert tuple(dict(model.pyfact.named_children())) == ALL[name].towers
    trained = {path.partition(".")[0] for path, p in model.named_parameters() if p.requires_grad}
    assert trained == {"pyfact", *ALL[name].heads}
    assert_near(run(name, model), run(name, plain), 1e-5)

    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(2):
        zoo.gradients(model, run(name, model.train()))
        optimizer.step()
    expected = run(name, model.eval())
    assert not torch.allclose(expected, run(name, plain), atol=1e-3)
    pyfact.save_adapter(model, tmp_path)
    assert torch.equal(run(name, pyfact.load_adapter(build(name), tmp_path)), expected)

    pyfact.merge(zoo.randomize(loaded := pyfact.load_adapter(build(name), tmp_path)))
    assert_near(run(name, loaded), run(name, zoo.randomize(model)), 5e-5)
    assert loaded.state_dict().keys() == plain.state_dict().keys()
    for path, layer in block_linears(plain).items():
        assert not torch.equal(loaded.get_submodule(path).weight, layer.weight), path


@pytest.mark.parametrize("name", ALL)
def test_keys_name_roles_and_no_paths(name):
    key = r"(vision|text|audio|decoder)\.(stage\d\.[uv]|layer\d+\.(cross_)?(q|k|v|o|qkv|gate|up|down)(_\d)?\.core)"
    assert [own for own in pyfact.apply(build(name), TT).pyfact.state_dict() if not re.fullmatch(key, own)] == []


def test_an_adapter_survives_a_renaming(tmp_path):
    def model_named(attention, mlp):
        torch.manual_seed(0)

        class Layer(nn.Module):
            def __init__(self):
                super().__init__()
                self.attn = nn.ModuleDict({name: nn.Linear(8, 8) for name in attention})
                self.mlp = nn.ModuleDict({mlp[0]: nn.Linear(8, 24), mlp[1]: nn.Linear(24, 8)})

            def forward(self, x):
                (q, k, v, o), (up, down) = self.attn.values(), self.mlp.values()
                return x + down(up(o((q(x) @ k(x).mT).softmax(-1) @ v(x))).relu())

        return nn.Sequential(Layer(), Layer())

    old = zoo.randomize(pyfact.apply(model_named(("query", "key", "value", "out"), ("lin1", "lin2")), TT))
    pyfact.save_adapter(old, tmp_path)
    new = pyfact.load_adapter(model_named(("q_proj", "k_proj", "v_proj", "o_proj"), ("fc1", "fc2")), tmp_path)
    assert torch.equal(new(x := torch.randn(2, 5, 8)), old(x))


@pytest.mark.parametrize(
    "name, path, changed",
    [
        ("phi3", "model.layers.0.self_attn.qkv_proj", range(48, 64)),  # 32 queries, 16 keys, 16 values
        ("gpt2", "transformer.h.0.attn.c_attn", range(64, 96)),
        ("timm_beit", "blocks.0.attn.qkv", range(64, 96)),
    ],
)
def test_a_role_takes_its_own_rows_of_a_fused_linear(name, path, changed):
    model = adapted(name, FacTConfig(rank=4, roles=["v"]))
    assert_as_by_hand(name, model)
    update = pyfact.merge(model).get_submodule(path).weight - build(name).get_submodule(path).weight
    assert update.any(0 if name == "gpt2" else 1).nonzero().flatten().tolist() == list(changed)


@pytest.mark.parametrize("kind", ["lxmert", "levit", "longcat_flash", "xlstm", "vjepa2", "xlm", "convnext", "mamba"])
def test_blocks_of_unusual_structure_are_found_whole(kind):
    with torch.device("meta"):
        depth = {"num_layers": 2, "num_hidden_layers": 4} if kind == "longcat_flash" else {}
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **depth))
    with warnings.catch_warnings(record=True) as named:
        warnings.simplefilter("always")
        pyfact.apply(model, TT)
    left = [path for path, layer in block_linears(model).items() if layer not in model.pyfact.bindings]
    assert len(model.pyfact.bindings) > 8
    assert left == [] or all("router" in path for path in left) and "router" in str(named[-1].message)


def test_interleaved_rows_are_not_cut():
    with pytest.raises(ValueError, match="query_key_value holds q, k, v in rows that cannot be told apart"):
        pyfact.apply(build("gpt_neox"), FacTConfig(roles=["v"]))


def test_towers_narrow_the_choice():
    model = pyfact.apply(build("llava"), FacTConfig(towers=["text"]))
    assert {path.split(".")[1] for path, m in model.named_modules() if "binding" in vars(m)} == {"language_model"}
    with pytest.raises(ValueError, match="towers names audio, but this model has only text, vision"):
        pyfact.apply(build("llava"), FacTConfig(towers=["audio"]))


def test_several_models_in_one_wrapper(tmp_path):
    def pair():
        return nn.ModuleDict({"left": build("distilbert"), "right": build("distilbert", 1), "writer": build("llama")})

    def outputs(models):
        return torch.cat([run("llama", member).flatten() for member in list(models.values())[:3]])

    model = pyfact.apply(pair(), TT)
    assert len(model.pyfact.bindings) == len(block_linears(model)) == 2 * (6 + 6 + 7)
    assert all(model[side].pre_classifier.weight.requires_grad for side in ("left", "right"))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    pyfact.save_adapter(model, tmp_path)
    assert torch.equal(outputs(pyfact.load_adapter(pair(), tmp_path)), outputs(model))


def test_what_cannot_be_adapted_is_named():
    experts = {"ffn_hidden_size": 32, "moe_num_experts": 2}
    attention = {"kv_n_heads": 2, "rope_theta": 1e4}
    config = hf.DbrxConfig(d_model=32, n_heads=2, n_layers=2, vocab_size=50, ffn_config=experts, attn_config=attention)
    model = hf.DbrxForCausalLM(config)
    with pytest.warns(UserWarning, match=r"blocks\.0\.ffn\.experts\.mlp\.w1 and 1 like it \(it is a bare param"):
        pyfact.apply(model, TT)


def test_a_model_without_blocks_is_refused():
    with pytest.raises(ValueError, match="ResNetModel .* has no transformer blocks"):
        pyfact.apply(hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[8, 16], depths=[2, 2])), TT)


@pytest.mark.parametrize("config", [TT, LORA, UniAdapterConfig(4)], ids=["tt", "lora", "uniadapter"])
@pytest.mark.parametrize("name", DECODERS)
def test_language_models_run_fused_and_decode_with_their_cache(name, config):
    model, ids = adapted(name, config), architectures.inputs(name)["input_ids"]
    if isinstance(config, FacTConfig) or name not in ("gpt2", "gpt_neox"):
        assert all(block.fused for block in pyfact.explain(model, input_ids=ids).blocks)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    with zoo.unfused():
        whole = model(input_ids=generated.sequences[:, :-1]).logits
    assert_near(torch.stack(generated.logits, 1), whole[:, -4:], 2e-5)


@pytest.mark.parametrize("own_gemm", [False, True])
@pytest.mark.parametrize("kind", ["tt", "tucker", "matrix_batch", "lora"])
@pytest.mark.parametrize("name", ["phi3", "gpt2"])
def test_a_few_rows_without_gradients(name, kind, own_gemm, monkeypatch):
    cpp, model = pyfact.backends.load("cpp"), adapted(name, FacTConfig(kind, 2, fuse_blocks=False))
    monkeypatch.setattr(cpp, "own_gemm_on_few_rows", own_gemm)
    monkeypatch.setitem(cpp.own_gemm, torch.float32, own_gemm)
    monkeypatch.setattr(cpp, "linear", None)  # the executor's way
    with torch.no_grad(), pyfact.use_backend("cpp"):
        assert_near(run(name, model), by_hand(name, model)[0], 2e-5)


def test_a_copy_of_a_known_block_is_fused_as_that_is():
    def layouts(model):
        return {block.family.layout for block in find_blocks(model)}

    assert layouts(hf.IJepaModel(hf.IJepaConfig(**zoo.SIZE, **zoo.IMAGE))) == layouts(zoo.build("vit"))
    assert layouts(hf.RobertaPreLayerNormModel(hf.RobertaPreLayerNormConfig(**zoo.SIZE, **zoo.TEXT))) == {None}
    model, (_, ids, mask) = adapted("xlm_roberta", TT), zoo.inputs()
    assert layouts(model) == {"bert"}
    assert all(block.fused for block in pyfact.explain(model, ids, mask).blocks)
    assert_near(
        model(ids, mask).logits, by_hand("xlm_roberta", model, lambda _, plain: plain(ids, mask).logits)[0], 1e-5
    )


def test_a_hook_on_the_models_own_attention_fires_in_a_fused_block():
    model, seen = adapted("llama", TT), []
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: seen.append(1))
    assert all(block.fused for block in pyfact.explain(model, **architectures.inputs("llama")).blocks)
    assert seen == [1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("config", [FacTConfig(rank=4, dropout=0.3), UniAdapterConfig(4)], ids=["tt", "uniadapter"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "whisper", "beit"])
def test_gradient_checkpointing(name, config, reentrant):
    def gradients():
        torch.manual_seed(0)
        return zoo.gradients(model, run(name, model))

    model = adapted(name, config).train()
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    zoo.assert_same_gradients(gradients(), expected)


def with_branches_by_hand(plain, model, blocks, norm, modality):
    """Adds the branch of what each block's `norm` reads to that block's output."""
    seen = []
    for block, adapter in zip(blocks(plain), next(model.pyfact.children()).children(), strict=True):

        def add(block, args, output, adapter=adapter):
            first = output[0] if isinstance(output, tuple) else output
            weights = adapter.down.weight.double(), adapter.up[modality].weight.double()
            total = first + 0.1 * (seen.pop() @ weights[0].T).relu().matmul(weights[1].T).view_as(first)
            return (total, *output[1:]) if isinstance(output, tuple) else total

        block.get_submodule(norm).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        block.register_forward_hook(add)
    return plain.double()


@pytest.mark.parametrize(
    "name, blocks, norm",
    [
        ("llama", lambda m: m.model.layers, "post_attention_layernorm"),
        ("gemma2", lambda m: m.model.layers, "pre_feedforward_layernorm"),
        ("gpt2", lambda m: m.transformer.h, "ln_2"),
        ("swin", lambda m: [b for stage in m.swin.encoder.layers for b in stage.blocks], "layernorm_after"),
        ("timm_swin", lambda m: [b for stage in m.layers for b in stage.blocks], "norm2"),
    ],
)
def test_uniadapter_on_decoders_and_swin(name, blocks, norm, tmp_path):
    source, call = (zoo, zoo.run) if "swin" in name else (architectures, lambda model: run(name, model))
    model = source.adapted(name, UniAdapterConfig(4))
    plain = with_branches_by_hand(source.build(name), model, blocks, norm, "visual" if "swin" in name else "text")
    output, expected = call(model), call(plain)
    assert_near(output, expected, 1e-5)
    factors = list(model.pyfact.parameters())
    grads = (torch.autograd.grad(y.square().sum(), factors) for y in (output, expected))
    for actual, wanted in zip(*grads, strict=True):
        assert_near(actual, wanted, 1e-4)
    pyfact.save_adapter(model, tmp_path)
    assert torch.equal(call(pyfact.load_adapter(source.build(name), tmp_path)), output)
    assert torch.equal(call(pyfact.remove_adapter(model)), call(source.build(name)))
