import copy

import pytest
import torch
import transformers as hf
from torch import nn

import pyfact
from pyfact import FacTConfig
from tests import zoo
from tests.oracle import assert_near


def check_against_dense_update(name, config):
    model = zoo.adapted(name, config)
    by_hand = zoo.ByHand(zoo.build(name), model)
    expected, output = by_hand.output(), zoo.run(model)
    assert not torch.allclose(expected.float(), zoo.run(by_hand.plain), rtol=1e-3)
    assert_near(output, expected, 2e-5)
    zoo.assert_same_gradients(zoo.gradients(model, output), zoo.gradients(by_hand, expected), 5e-4)
    assert_near(zoo.run(pyfact.merge(model)), expected, 2e-5)
    assert [type(m) for m in model.modules()] == [type(m) for m in by_hand.plain.modules()]


@pytest.mark.slow_unless(kind=["tt"])
@pytest.mark.slow_unless(name=["vit", "swin", "blip_captioning", "timm_vit"])
@pytest.mark.parametrize("kind, rank", [("tt", (3, 5)), ("tucker", (2, 3, 4)), ("matrix_batch", 2)])
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_equals_a_dense_update(name, kind, rank):
    check_against_dense_update(name, FacTConfig(kind, rank, scale=0.6))


@pytest.mark.parametrize("roles", [("q", "v"), ("o",), ("up", "down")])
@pytest.mark.parametrize("name", ["vit", "timm_vit", "torchvision_vit", "dinov2_swiglu"])
@pytest.mark.parametrize("kind", ["tt", "matrix_batch"])
def test_roles(kind, name, roles):
    config = FacTConfig(kind, 2, roles=roles)
    check_against_dense_update(name, config)
    stored = {key.split(".")[2] for key in zoo.adapted(name, config).pyfact.state_dict() if ".layer" in key}
    assert stored == set(roles)


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_apply_changes_no_output_and_no_key(name):
    model = zoo.build(name)
    before, keys = zoo.run(model), list(model.state_dict())
    assert pyfact.apply(model, FacTConfig()) is model
    assert_near(zoo.run(model), before, 2e-5)
    assert [key for key in model.state_dict() if not key.startswith("pyfact.")] == keys
    heads = {key.split(".")[0] for key, p in model.named_parameters() if p.requires_grad} - {"pyfact"}
    assert heads <= {"classifier", "cls_classifier", "distillation_classifier", "head", "heads", "itm_head"}
    assert bool(heads) == (name not in ("clip", "siglip", "blip_vqa", "blip_captioning"))


@pytest.mark.parametrize("kind, rank, count", [("tt", 16, 61_440), ("tucker", 32, 86_528)])
def test_vit_b_factor_count(kind, rank, count):
    with torch.device("meta"):
        model = pyfact.apply(hf.ViTModel(hf.ViTConfig()), FacTConfig(kind, rank))
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == count


def test_swin_has_a_factor_pair_per_stage():
    factors = zoo.adapted("swin", FacTConfig(rank=4)).pyfact.vision
    assert (factors.stage0.u.shape, factors.stage1.u.shape) == ((16, 4), (32, 4))


def test_towers_can_be_chosen():
    model = zoo.adapted("clip", FacTConfig(towers="vision"))
    assert [name for name, _ in model.pyfact.named_children()] == ["vision"]


def test_a_unet_has_no_head():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=32, **blocks)
    trained = [path for path, p in pyfact.apply(unet, FacTConfig()).named_parameters() if p.requires_grad]
    assert {path.partition(".")[0] for path in trained} == {"pyfact"}


def test_a_wrappers_own_head_trains():
    model = nn.ModuleDict({"backbone": zoo.build("vit").vit, "head": nn.Linear(32, 2)})
    assert pyfact.apply(model, FacTConfig()).head.weight.requires_grad


@pytest.mark.parametrize(
    "config, message",
    [
        ({"roles": ["gate"]}, "roles names gate, but this model has only"),
        ({"towers": ["text"]}, "towers names text"),
        ({"head": ["nothing"]}, "no such module"),
        ({"head": ["vit"]}, "overlaps"),
    ],
)
def test_a_config_that_does_not_fit_changes_nothing(config, message):
    model = zoo.build("vit")
    with pytest.raises(ValueError, match=message):
        pyfact.apply(model, FacTConfig(**config))
    assert all(p.requires_grad for p in model.parameters()) and not hasattr(model, "pyfact")


def test_a_model_without_blocks_is_refused():
    with pytest.raises(ValueError, match="unknown architecture: it has no transformer blocks"):
        pyfact.apply(nn.Sequential(nn.Linear(4, 4)), FacTConfig())


def test_a_linear_whose_weight_is_computed():
    model, expected = zoo.build("timm_vit"), zoo.run(zoo.adapted("timm_vit", FacTConfig()))
    nn.utils.parametrizations.weight_norm(model.blocks[1].mlp.fc2)
    torch.manual_seed(1)
    assert_near(zoo.run(zoo.randomize(pyfact.apply(model, FacTConfig()))), expected, 1e-5)
    with pytest.raises(ValueError, match="the weight of blocks.1.mlp.fc2 is computed"):
        pyfact.merge(model)


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_transformer(training):
    model = nn.Transformer(8, 2, 2, 2, 16, dropout=0.0, batch_first=True).train(training)
    inputs, plain = (torch.randn(3, 5, 8), torch.randn(3, 4, 8)), copy.deepcopy(model)
    with torch.set_grad_enabled(training):  # without gradients, torch has a fast path that reads every weight
        output = zoo.randomize(pyfact.apply(model, FacTConfig(rank=2)))(*inputs)
    assert_near(output, pyfact.merge(model)(*inputs), 1e-5)
    for (name, merged), before in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert torch.equal(merged, before) == (merged.dim() == 1), name


@pytest.mark.parametrize("first", [FacTConfig(), pyfact.UniAdapterConfig(4)])
def test_applying_twice_is_refused(first):
    model = zoo.adapted("vit", first)
    for target in (model, model.vit, nn.Sequential(model)):
        with pytest.raises(ValueError, match="already has an adapter"):
            pyfact.apply(target, FacTConfig())


class Mixer(nn.Module):
    def __init__(self, reads_weight=False):
        super().__init__()
        self.widen, self.narrow, self.reads_weight = nn.Linear(8, 20), nn.Linear(20, 8), reads_weight

    def forward(self, x):
        return x + self.narrow((x @ self.widen.weight.T if self.reads_weight else self.widen(x)).tanh())


@pytest.fixture
def mixer_family(own_families):
    pyfact.register_family(pyfact.Family("mixer", Mixer, {"widen": "up", "narrow": "down"}))


def test_a_users_family(mixer_family, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(Mixer(), Mixer())

    model, plain, x = zoo.randomize(pyfact.apply(build(), FacTConfig(rank=2))), build(), torch.randn(5, 8)
    shared = model.pyfact.vision.stage0
    for index, block in enumerate(plain):
        for linear, role in ((block.widen, "up"), (block.narrow, "down")):
            core = model.pyfact.get_parameter(f"vision.layer{index}.{role}.core")
            linear.weight.data = zoo.oracle.dense_weight(linear.weight.data, shared.u, shared.v, core)
    assert_near(model(x), plain(x), 1e-5)
    pyfact.save_adapter(model, tmp_path)
    assert_near(pyfact.load_adapter(build(), tmp_path)(x), plain(x), 1e-5)


def test_a_parent_that_only_reads_the_weight(mixer_family):
    def adapted(reads_weight):
        torch.manual_seed(0)
        return zoo.randomize(pyfact.apply(nn.Sequential(Mixer(reads_weight)), FacTConfig()))

    x, reading, calling = torch.randn(2, 8), adapted(True), adapted(False)
    calling[0].widen.bias.data.zero_()
    assert_near(reading(x), calling(x), 1e-5)
    zoo.assert_same_gradients(zoo.gradients(reading, reading(x)), zoo.gradients(calling, calling(x)))


def test_a_linear_that_is_neither_called_nor_read_is_caught(own_families):
    class Bypass(nn.Module):
        def __init__(self):
            super().__init__()
            self.widen = nn.Linear(8, 20)

        def forward(self, x):
            return nn.functional.linear(x, *self.widen.parameters())

    pyfact.register_family(pyfact.Family("bypass", Bypass, {"widen": "up"}))
    with pytest.raises(RuntimeError, match="Bypass never called widen"):
        pyfact.apply(nn.Sequential(Bypass()), FacTConfig())(torch.randn(2, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_merging_into_half_precision_keeps_a_small_update(dtype):
    def weights(model):
        return torch.cat([p.detach().double().flatten() for p in model.vit.parameters()])

    model = zoo.randomize(pyfact.apply(zoo.build("vit").to(dtype), FacTConfig(scale=torch.finfo(dtype).eps / 100)))
    before = weights(model)
    update = weights(pyfact.merge(copy.deepcopy(model).double())) - before
    again = weights(pyfact.merge(copy.deepcopy(model)))
    added = weights(pyfact.merge(model)) - before
    assert added @ update / (update @ update) == pytest.approx(1, abs=0.15)
    assert torch.equal(weights(model), again) and {p.dtype for p in model.parameters()} == {dtype}


@pytest.mark.parametrize("kind", ["tt", "tucker", "matrix_batch"])
def test_a_layer_on_its_own(kind):
    linear, x = nn.Linear(10, 25), torch.randn(4, 10)
    layer = pyfact.nn.FacTLinear.from_linear(linear, FacTConfig(kind, 3))
    assert_near(layer(x), linear(x), 1e-6)
    factors = {name.partition(".")[2]: nn.init.normal_(p) for name, p in layer.named_parameters() if p.requires_grad}
    expected = zoo.oracle.dense_weight(linear.weight, **factors)
    assert_near(layer.merged_weight(), expected, 1e-5)
    assert_near(layer(x), nn.functional.linear(x, expected, linear.bias), 1e-5)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: FacTConfig("cp"), "format must be one of"),
        (lambda: FacTConfig(rank=10**9), "rank must be from 1 to 128"),
        (lambda: FacTConfig(rank=2.5), "whole number"),
        (lambda: FacTConfig("tucker", (2, 3)), "one number or 3"),
        (lambda: FacTConfig(scale=float("nan")), "finite"),
        (lambda: FacTConfig(dropout=1), "below 1"),
        (lambda: FacTConfig(roles=["query"]), "each of roles"),
        (lambda: FacTConfig(roles=[]), "not be empty"),
        (lambda: pyfact.UniAdapterConfig(10**9), "from 1 to 1,024"),
        (lambda: pyfact.UniAdapterConfig(share="no"), "True or False"),
    ],
)
def test_configs_check_themselves(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
