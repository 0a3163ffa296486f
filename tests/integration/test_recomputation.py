"""A checkpoint's recomputation sees what its first run saw, and a reentrant one reaches every factor."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.ambient import Switch
from tests import architectures, zoo

FACT, ADAPTER = FacTConfig(rank=4), UniAdapterConfig(4)
each_method = pytest.mark.parametrize("config", [FACT, ADAPTER], ids=["fact", "uniadapter"])
each_kind = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


def reentrantly(function, x):
    return checkpoint(function, x, use_reentrant=True)


def by_hooks(function, x):
    return checkpoint(function, x, use_reentrant=False)


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


def nested(outer, inner):
    return lambda function, x: outer(lambda y: inner(function, y.exp().log()).exp().log(), x)


WRAPPERS = {"reentrant": reentrantly, "hooks": by_hooks, "own": _Recomputed.apply}
WRAPPERS |= {f"{a} around {b}": nested(WRAPPERS[a], WRAPPERS[b]) for a in WRAPPERS for b in WRAPPERS}
WRAPPERS["hooks around offloading"] = nested(by_hooks, offloaded)
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def scaling(switch):
    """Both states save tensors of one shape, so torch cannot notice the wrong one."""
    return lambda x: x * torch.full_like(x, 2.0 if switch.on else 3.0)


@each_wrapper
@pytest.mark.parametrize("finally_on", [True, False])
def test_each_pass_is_recomputed_with_its_own_switch(wrap, finally_on):
    switch, x = Switch(), torch.ones(3, requires_grad=True)
    outputs = []
    for index, on in enumerate([True, False, True]):
        if index:
            switch.on = on
        outputs.append(wrap(scaling(switch), x)[index])
    switch.on = finally_on
    on_another_thread(sum(outputs).backward)
    assert x.grad.tolist() == pytest.approx([2, 3, 2]) and switch.on is finally_on


@each_wrapper
def test_a_checkpointed_function_may_flip_the_switch_itself(wrap):
    switch, x = Switch(), torch.ones(1, requires_grad=True)

    def on_off_on(x):
        x = scaling(switch)(x)
        switch.on = False
        try:
            x = scaling(switch)(x)
        finally:
            switch.on = True
        return scaling(switch)(x)

    y = wrap(on_off_on, x)
    switch.on = False
    y.backward()
    assert x.grad.item() == pytest.approx(12) and not switch.on


@each_wrapper
def test_each_pass_is_recomputed_on_its_own_back_end(wrap, launches):
    layer, x = pyfact.nn.FacTLinear(8, 8), torch.rand(40, 8, requires_grad=True)
    with pyfact.use_backend("reference"):
        pinned = wrap(lambda x: layer(x).sigmoid(), x)
    unpinned = wrap(lambda x: layer(x).sigmoid(), x)
    launches.clear()
    on_another_thread(pinned.sum().backward)
    assert set(launches) == {"reference"}
    launches.clear()
    with pyfact.use_backend("reference"):
        unpinned.sum().backward()
    assert set(launches) == {"cpp"}


def test_a_switch_that_was_used_is_copied_and_pickled():
    switch = Switch()
    switch.on = False
    y = reentrantly(scaling(switch), torch.ones(1, requires_grad=True))
    for twin in (copy.deepcopy(switch), pickle.loads(pickle.dumps(switch))):
        assert not twin.on
        twin.on = True
        assert not switch.on and y.item() == 3


def _llama(config):
    model = architectures.adapted("llama", config)
    return model, lambda: architectures.run("llama", model)


def _from_zoo(name):
    def build(config):
        model = zoo.adapted(name, config)
        return model, lambda: zoo.run(model)

    return build


def _timm_cait(config):
    cait = pytest.importorskip("timm").models.Cait(16, 8, num_classes=3, embed_dim=32, depth=2, num_heads=2)
    model = zoo.randomize(pyfact.apply(zoo.redraw(cait), config))
    return model, lambda: zoo.run(model)


def _pictures(kind, **sizes):
    def build(config):
        own = hf.AutoConfig.for_model(kind, image_size=64, **sizes)
        model = zoo.randomize(pyfact.apply(zoo.redraw(hf.AutoModelForImageClassification.from_config(own)), config))
        pixels = torch.randn(2, 3, 64, 64)
        return model, lambda: model(pixels).logits

    return build


def _git(config):
    own = hf.GitConfig(**zoo.SIZE, **zoo.TEXT, vision_config=zoo.SIZE | zoo.IMAGE, use_cache=False)
    model = zoo.randomize(pyfact.apply(hf.GitForCausalLM(own), config))
    return model, lambda: model(zoo.inputs()[1]).logits


MODELS = {
    "llama": _llama,
    "vit": _from_zoo("vit"),
    "timm_vit": _from_zoo("timm_vit"),
    "timm_cait": _timm_cait,
    "swinv2": _pictures("swinv2", embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4),
    "mobilevit": _pictures("mobilevit", hidden_sizes=[16] * 3, neck_hidden_sizes=[8] * 7, num_attention_heads=2),
    "pvt_v2": _pictures("pvt_v2", hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4),
    "git": _git,
}


@pytest.fixture
def enable_checkpoints(monkeypatch):
    def enable(model, reentrant):
        if isinstance(model, hf.PreTrainedModel):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        else:
            monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
            model.set_grad_checkpointing(True)

    return enable


@pytest.mark.slow_unless(name=["llama", "vit", "timm_vit", "git"])
@each_method
@each_kind
@pytest.mark.parametrize("name", MODELS)
def test_a_policy_and_its_reference_pass_keep_their_gradients(name, reentrant, config, enable_checkpoints):
    model, run = MODELS[name](config)

    def gradients():
        model.train().zero_grad()
        torch.manual_seed(0)
        policy = run()
        with pyfact.disable_adapter(model):
            reference = run()
        loss = (policy - reference).square().sum()
        loss.backward(retain_graph=True)
        with pyfact.disable_adapter(model):
            loss.backward()
        return {name: parameter.grad for name, parameter in model.pyfact.named_parameters()}

    expected = gradients()
    enable_checkpoints(model, reentrant)
    zoo.assert_same_gradients(gradients(), expected)


class _OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(16, 3)

    def forward(self, x, wrap=lambda function, x: function(x)):
        return self.head(wrap(self.blocks, self.embed(x)))


@each_method
def test_a_users_reentrant_checkpoint_around_all_blocks(config):
    model, x = zoo.randomize(pyfact.apply(_OwnModel(), config)), torch.randn(2, 5, 4)
    zoo.assert_same_gradients(zoo.gradients(model, model(x, reentrantly)), zoo.gradients(model, model(x)))


@each_kind
@pytest.mark.parametrize("region", ["model", "head"])
def test_a_swapped_head_is_not_recomputed(region, reentrant):
    model = zoo.adapted("vit", FACT)
    function = functools.partial(_logits, model) if region == "model" else lambda x: model.classifier(x).exp()
    x = zoo.inputs()[0] if region == "model" else torch.randn(2, 32)
    with pyfact.disable_adapter(model):
        reference = checkpoint(function, x.requires_grad_(), use_reentrant=reentrant)
        reference.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="after disable_adapter has swapped the task head"):
        reference.sum().backward()


def _logits(model, pixels):
    return model(pixels).logits
