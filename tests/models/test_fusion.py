"""Every known block runs fused, and gives what its own forward gives."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import stream_dtypes, zoo
from tests.oracle import assert_near, device_for

FACT, ADAPTER = FacTConfig(rank=4, dropout=0.3), UniAdapterConfig(4, activation="gelu")
EVERY_MODEL = [(name, config) for name in zoo.BUILDERS for config in (FACT, ADAPTER)[: 1 if "swin" in name else 2]]


def blocks_of(model):
    return [block.module for block in pyfact.models.discovery.family.find_blocks(model)]


def reasons(model, call=zoo.run):
    return [block.reason for block in zoo.explain(model, call).blocks]


def assert_as_unfused(model, call=zoo.run, backend="auto", exact=True):
    """Against the same model, run module by module on the same seed, in float64 unless told otherwise."""
    twin = copy.deepcopy(model).to(torch.float64 if exact else torch.float32)
    torch.manual_seed(5)
    with zoo.unfused(), pyfact.use_backend("reference"):
        expected = call(twin)
    expected_state, expected_grads = torch.get_rng_state(), zoo.gradients(twin, expected)
    torch.manual_seed(5)
    with pyfact.use_backend(backend):
        output = call(model)
    assert torch.equal(torch.get_rng_state(), expected_state)
    assert_near(output, expected, 2e-5)
    zoo.assert_same_gradients(zoo.gradients(model, output), expected_grads)


@pytest.mark.parametrize("name, config", EVERY_MODEL)
def test_known_blocks_fuse_on_cpp(name, config):
    model = zoo.adapted(name, config).train()
    assert {(block.fused, block.backend) for block in zoo.explain(model).blocks} == {(True, "cpp")}
    assert_as_unfused(model, backend="cpp")


@pytest.mark.slow_if(backend=["triton"])
@pytest.mark.parametrize("backend", ["reference", "triton", "cpp:library"])
@pytest.mark.parametrize(
    "name, config",
    [
        ("vit", FacTConfig("matrix_batch", 4, dropout=0.3, roles=("q", "v"))),
        ("timm_vit_scaled", FacTConfig("tucker", 4, dropout=0.3)),
        ("dinov2_swiglu", FACT),
        ("bert", FACT),
        ("blip_retrieval", ADAPTER),
    ],
)
def test_on_the_other_back_ends(name, config, backend):
    assert_as_unfused(zoo.adapted(name, config).train().to(device_for(backend)), backend=backend)


@pytest.mark.slow_unless(name=["vit"], config=[ADAPTER])
@pytest.mark.parametrize(
    "name, config", [*((name, FACT) for name in zoo.BUILDERS), *((name, ADAPTER) for name in ("vit", "clip", "bert"))]
)
def test_known_blocks_fuse_on_triton(name, config, kernels_launched):
    model = zoo.adapted(name, config).train().to(device_for("triton"))
    with pyfact.use_backend("reference"):
        assert set(reasons(model, lambda model: zoo.run(model, 2))) == {None}
    assert_as_unfused(model, lambda model: zoo.run(model, 2), "triton")
    assert {"project", "gradients"} <= {kernel for kernel, _ in kernels_launched}


@pytest.mark.parametrize("name", ["vit", "clip", "bert", "timm_vit", "blip_vqa"])
def test_a_block_is_one_node_on_cpp(name, launches):
    model = zoo.adapted(name, FACT)
    launches.clear()
    zoo.run(model).sum().backward()
    nodes = len(blocks_of(model)) + (name == "blip_vqa")  # its head and loss are one more
    assert launches == ["cpp"] * 2 * nodes


HIDDEN_DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3}
RANDOM = {
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**zoo.SIZE, **zoo.IMAGE, **HIDDEN_DROPOUT)),
    "dinov2": lambda: hf.Dinov2ForImageClassification(
        hf.Dinov2Config(**zoo.DINOV2, **HIDDEN_DROPOUT, layerscale_value=0.7, drop_path_rate=0.4)
    ),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**zoo.SIZE, **zoo.TEXT, **HIDDEN_DROPOUT)),
    "timm": lambda: zoo.timm_vit(proj_drop_rate=0.2, attn_drop_rate=0.3, drop_path_rate=0.4, init_values=0.5),
}


@pytest.mark.slow_if(backend=["triton"])
@pytest.mark.parametrize("config, backend", [(FACT, "cpp"), (ADAPTER, "cpp"), (FACT, "triton")])
@pytest.mark.parametrize("name", RANDOM)
def test_a_seed_drops_the_same_entries(name, config, backend):
    model = zoo.randomize(pyfact.apply(zoo.redraw(RANDOM[name]()), config)).train().to(device_for(backend))
    assert reasons(model) == [None, None]
    assert_as_unfused(model, lambda model: zoo.run(model, 8), backend, exact=False)


class KeyFirstAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))
        self.heads = 1

    def forward(self, x):
        k, v, q = self.k(x), self.v(x), self.q(x)
        return self.o(nn.functional.scaled_dot_product_attention(q, k, v))


class KeyFirstBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(16), KeyFirstAttention(), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


@pytest.fixture
def key_first_family(own_families):
    linears = {f"attention.{role}": role for role in "qkvo"} | {"mlp.0": "up", "mlp.2": "down"}
    layout = pyfact.PreNorm(
        "norm1", "attention", "norm2", heads="attention.heads", activation="mlp.1", projection_order="kvq"
    )
    pyfact.register_family(pyfact.Family("key_first", KeyFirstBlock, linears, layout=layout))


@pytest.mark.parametrize("kind", ["tt", "matrix_batch"])
def test_masks_are_drawn_in_the_order_of_the_layout(kind, key_first_family):
    model = zoo.randomize(pyfact.apply(nn.Sequential(KeyFirstBlock()), FacTConfig(kind, 4, dropout=0.3))).train()
    x = torch.randn(2, 5, 16)
    assert [block.reason for block in pyfact.explain(model, x).blocks] == [None]
    assert_as_unfused(model, lambda model: model[0](x), exact=False)


def test_a_bert_decoder_with_cross_attention_and_a_cache():
    config = hf.BertConfig(**zoo.SIZE, **zoo.TEXT, **zoo.NO_DROPOUT, is_decoder=True, add_cross_attention=True)
    model = zoo.randomize(pyfact.apply(zoo.redraw(hf.BertLMHeadModel(config)), FACT))
    (_, ids, mask), states = zoo.inputs(), torch.randn(3, 6, 32)

    def logits(model, ids=ids, **options):
        given = {"encoder_hidden_states": states.to(model.dtype), "encoder_attention_mask": mask}
        return model(ids, **given, **options).logits

    for options in ({"use_cache": False}, {"use_cache": False, "attention_mask": mask}, {"use_cache": True}):
        assert reasons(model, lambda model, options=options: logits(model, **options)) == [None, None]
        assert_as_unfused(model, lambda model, options=options: logits(model, **options))
    cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
    stepwise = [logits(model, token, past_key_values=cache) for token in ids.split(1, 1)]
    assert_near(torch.cat(stepwise, 1), logits(model, use_cache=False), 1e-5)


@pytest.mark.parametrize("before_apply", [False, True])
@pytest.mark.parametrize("path", ["norm1", "attn", "attn.qkv", "mlp.act"])
def test_a_hook_fires(path, before_apply):
    model, seen = zoo.build("timm_vit"), []
    if not before_apply:
        pyfact.apply(model, FACT)
    hook = model.blocks[0].get_submodule(path).register_forward_hook(lambda *_: seen.append(path))
    if before_apply:
        pyfact.apply(model, FACT)
    assert reasons(model) == [f"{path} has a hook", None] and seen == [path]
    hook.remove()
    assert reasons(model) == [None, None]


CHANGES = {
    "another activation": lambda block: setattr(block.mlp, "act", nn.Tanh()),
    "an activation in place": lambda block: setattr(block.mlp, "act", nn.ELU(inplace=True)),
    "another norm": lambda block: setattr(block, "norm2", nn.RMSNorm(32, 1e-5).requires_grad_(False)),
    "a wrapped linear": lambda block: setattr(block.mlp, "fc2", nn.Sequential(block.mlp.fc2, nn.Tanh())),
    "a larger eps": lambda block: setattr(block.norm1, "eps", 0.5),
    "a trained norm": lambda block: block.norm1.requires_grad_(True),
    "a trained linear": lambda block: block.mlp.fc2.requires_grad_(True),
    "a trained LayerScale": lambda block: block.ls1.requires_grad_(True),
    "a write to weight.data": lambda block: block.attn.qkv.weight.data.mul_(2),
    "explicit attention": lambda block: vars(block.attn).update(fused_attn=False, scale=2.0),
}


@pytest.mark.parametrize("config", [FACT, ADAPTER])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_counts(change, config):
    model = zoo.adapted("timm_vit_scaled", config)
    zoo.run(model)
    CHANGES[change](model.blocks[0])
    assert_as_unfused(model)


@pytest.mark.parametrize("config", [FACT, ADAPTER])
def test_a_later_attention_scale_counts(config):
    model = zoo.adapted("vit", config)
    before = zoo.run(model)
    blocks_of(model)[0].attention.scaling = 2.0
    assert reasons(model) == [None, None] and not torch.allclose(zoo.run(model), before, atol=1e-2)
    assert_as_unfused(model)


@pytest.mark.parametrize("before_apply", [False, True])
@pytest.mark.parametrize("path", ["", "mlp", "layernorm_after"])
def test_a_patched_class_counts_until_it_is_restored(path, before_apply, monkeypatch):
    model = zoo.build("vit") if before_apply else zoo.adapted("vit", FACT)
    cls = type(blocks_of(model)[0].get_submodule(path))
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args, **kwargs: forward(*args, **kwargs).tanh())
    if before_apply:
        zoo.randomize(pyfact.apply(model, FACT))
    assert all(f"{cls.__name__}.forward has been patched" in reason for reason in reasons(model))
    assert_near(zoo.run(model), zoo.ByHand(zoo.build("vit"), model).output(), 2e-5)
    monkeypatch.undo()
    assert reasons(model) == [None, None]


def test_a_layout_that_misdescribes_its_block_is_not_trusted(own_families):
    class Halving(type(zoo.timm_vit().blocks[0])):
        def forward(self, x):
            return super().forward(x) / 2

    Halving.forward.__code__ = Halving.forward.__code__.replace(co_qualname=f"{Halving.__qualname__}.forward")
    known = pyfact.models.discovery.known.TIMM_VIT
    pyfact.register_family(pyfact.Family("halving", Halving, known.linears, layout=known.layout))
    model = zoo.randomize(pyfact.apply(zoo.timm_vit(block_fn=Halving), FACT))
    assert reasons(model) == ["its forward does not compute what its layout describes"] * 2


@pytest.mark.parametrize("name", ["vit", "clip", "bert"])
def test_eager_attention_fuses_and_has_second_derivatives(name):
    def penalty(model):
        trained = [parameter for parameter in model.pyfact.parameters()]
        first = torch.autograd.grad(zoo.run(model).square().sum(), trained, create_graph=True)
        return sum(grad.square().sum() for grad in first)[None]

    model = zoo.adapted(name, FacTConfig(rank=2))
    model.set_attn_implementation("eager")
    assert not any(reasons(model))
    assert_as_unfused(model, penalty)


def test_attentions_and_hidden_states_are_returned_and_fusion_comes_back():
    model, pixels = zoo.adapted("vit", FACT), zoo.inputs()[0]
    model.set_attn_implementation("eager")
    output = model(pixels, output_attentions=True, output_hidden_states=True)
    assert [tuple(maps.shape) for maps in output.attentions] == [(3, 2, 5, 5)] * 2
    assert reasons(model) == [None, None]
    for fused, unfused in zip(
        model(pixels, output_hidden_states=True).hidden_states, output.hidden_states, strict=True
    ):
        assert_near(fused, unfused, 1e-5)


@pytest.mark.parametrize("name", ["dinov2_swiglu", "bert", "clip", "blip_retrieval"])
@pytest.mark.parametrize("config", [FacTConfig(rank=4), ADAPTER])
def test_autocast_on_cpp_is_as_exact_as_torchs(config, name):
    def error(model):
        with torch.autocast("cpu", torch.bfloat16):
            output = zoo.run(model, 16)
        grads = zoo.gradients(model, output)
        return torch.cat([(grads[key] - grad).flatten() for key, grad in exact.items()]).norm()

    model = zoo.adapted(name, config)
    twin = copy.deepcopy(model).double()
    exact = zoo.gradients(twin, zoo.run(twin, 16))
    with torch.autocast("cpu", torch.bfloat16):
        assert {(block.fused, block.backend) for block in zoo.explain(model).blocks} == {(True, "cpp")}
    with zoo.unfused(), pyfact.use_backend("reference"):
        torchs = error(model)
    assert error(model) <= 2 * torchs


@pytest.mark.parametrize("weights", stream_dtypes.WEIGHTS)
@pytest.mark.parametrize("name", stream_dtypes.BUILDERS)
def test_under_autocast_the_stream_has_the_stock_models_dtypes(name, weights):
    stream_dtypes.assert_as_stock(name, weights, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION], ids=["flash", "cudnn"])
@pytest.mark.parametrize("name", ["vit", "clip", "timm_vit"])
def test_each_attention_kernel_inside_a_node_is_as_exact_as_outside(name, kernel):
    def error(model):
        with sdpa_kernel([kernel, SDPBackend.MATH], set_priority=True), torch.autocast("cuda", torch.bfloat16):
            grads = zoo.gradients(model, zoo.run(model, 16))
        return torch.cat([(grads[key] - grad).flatten() for key, grad in exact.items()]).norm()

    model = zoo.adapted(name, FacTConfig(rank=4)).cuda()
    twin = copy.deepcopy(model).double()
    exact = zoo.gradients(twin, zoo.run(twin, 16))
    with zoo.unfused(), pyfact.use_backend("reference"):
        torchs = error(model)
    assert error(model) <= 2 * torchs
