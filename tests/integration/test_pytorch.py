import copy
import functools
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import zoo
from tests.oracle import BACKENDS, GPU, assert_near, device_for

FACT, ADAPTER = FacTConfig(rank=4), UniAdapterConfig(4)
DROPPING = FacTConfig("tucker", 4, dropout=0.3)
CASES = [("vit", FACT), ("timm_vit", FacTConfig("matrix_batch", 2)), ("vit", ADAPTER), ("blip_retrieval", ADAPTER)]


def step(model, batch=3, seed=0):
    torch.manual_seed(seed)
    output = zoo.run(model, batch)
    return output, zoo.gradients(model, output)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, config, compiler",
    [
        ("vit", FacTConfig("tucker", 4), "inductor"),
        ("timm_vit", ADAPTER, "inductor"),
        ("timm_vit", FacTConfig("matrix_batch", 2, roles=("q", "v"), fuse_blocks=False), "aot_eager"),
        ("torchvision_vit", FACT, "aot_eager"),
        ("dinov2", FACT, "aot_eager"),
        ("blip_retrieval", UniAdapterConfig(4, kv_rank=2, bias=True), "aot_eager"),
    ],
)
def test_compiles_whole_with_changing_batch_sizes(name, config, compiler):
    model = zoo.adapted(name, config).train().to(GPU)
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for batch in (3, 5, 7):
        expected = step(model, batch)
        with torch.compiler.set_stance("fail_on_recompile" if batch == 7 else "default"):
            actual = step(compiled, batch)
        assert_near(actual[0], expected[0], 1e-4)
        zoo.assert_same_gradients(actual[1], expected[1], 1e-3)


@pytest.mark.slow
def test_compiles_with_dropout_and_follows_the_switch():
    model = zoo.adapted("vit", DROPPING).train()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    zoo.assert_same_gradients(step(compiled)[1], step(model)[1])
    with pyfact.disable_adapter(compiled):
        assert_near(zoo.run(compiled), zoo.run(zoo.build("vit")), 1e-5)


@pytest.mark.slow_if(backend=["triton"])
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("config", [FacTConfig("tucker", 4), UniAdapterConfig(4, activation="gelu")])
@pytest.mark.parametrize(
    "weights, autocast",
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.bfloat16, None),
    ],
)
def test_mixed_precision(weights, autocast, config, backend):
    model = zoo.randomize(pyfact.apply(zoo.build("vit").to(GPU, weights), config))
    expected = step(copy.deepcopy(model).double())
    with torch.autocast(GPU, autocast, enabled=autocast is not None), pyfact.use_backend(backend):
        output = zoo.run(model)
    grads = zoo.gradients(model, output)
    assert output.dtype == (autocast or weights)
    assert all(grad.dtype == torch.float32 for name, grad in grads.items() if name.startswith("pyfact"))
    rounding = torch.finfo(output.dtype).eps
    assert_near(output, expected[0], 4 * rounding)
    assert_near(*(torch.cat([g.flatten() for g in given.values()]) for given in (grads, expected[1])), 8 * rounding)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "name, config",
    [(name, config) for name in ("vit", "bert", "blip_retrieval", "timm_vit") for config in (DROPPING, ADAPTER)]
    + [("swin", DROPPING), ("torchvision_vit", DROPPING)],
)
def test_gradient_checkpointing(name, config, reentrant):
    model = zoo.adapted(name, config).train()
    expected = step(model)[1]
    if hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        for block in pyfact.models.discovery.family.find_blocks(model):
            block.module.forward = functools.partial(checkpoint, block.module.forward, use_reentrant=reentrant)
    actual = step(model)[1]
    assert all(grad is not None for grad in actual.values())
    zoo.assert_same_gradients(actual, expected)


@pytest.mark.slow_if(backend=["triton"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("config", [DROPPING, ADAPTER])
def test_recomputation_outside_use_backend(config, backend):
    model = zoo.adapted("vit", config).train().to(device_for(backend))
    expected = step(model)[1]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    with pyfact.use_backend(backend):
        output = zoo.run(model)
    zoo.assert_same_gradients(zoo.gradients(model, output), expected)


@pytest.mark.parametrize("config", [FACT, ADAPTER])
def test_gradient_accumulation(config):
    model, pixels = zoo.adapted("vit", config), zoo.inputs(6)[0]
    grads = []
    for parts in (1, 3):
        model.zero_grad()
        for part in pixels.chunk(parts):
            model(part).logits.square().sum().backward()
        grads.append({name: p.grad for name, p in model.named_parameters()})
    zoo.assert_same_gradients(*grads)


def pickled(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize(
    "name, config", [*CASES, ("torchvision_vit", FACT), ("blip_vqa", UniAdapterConfig(4, kv_rank=2))]
)
def test_copies_are_independent(name, config, duplicate):
    model = zoo.adapted(name, config)
    twin, before = duplicate(model), zoo.run(model)
    assert torch.equal(zoo.run(twin), before)
    assert not torch.equal(zoo.run(zoo.randomize(twin, 5)), before)
    assert torch.equal(zoo.run(pyfact.remove_adapter(twin)), zoo.run(zoo.build(name)))
    assert torch.equal(zoo.run(model), before)


@pytest.mark.parametrize("name, config", CASES)
def test_moving_and_reassigning_parameters(name, config):
    model = zoo.adapted(name, config)
    before, state = zoo.run(model), copy.deepcopy(model.state_dict())
    assert_near(zoo.run(model.to(GPU, torch.float64)).cpu(), before, 1e-5)
    zoo.randomize(model.to("cpu", torch.float32), 5).load_state_dict(state, assign=True)
    assert torch.equal(zoo.run(model), before)


@pytest.mark.slow_if(backend=["triton"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("config", [DROPPING, ADAPTER])
def test_a_seed_repeats_a_run_bit_for_bit(config, backend):
    def train(seed):
        model = zoo.adapted("vit", config, seed).train().to(device_for(backend))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        for _ in range(1 if backend == "triton" else 3):
            with pyfact.use_backend(backend):
                zoo.run(model).square().sum().backward()
            optimizer.step()
        return torch.cat([p.grad.flatten() for p in model.pyfact.parameters()])

    assert torch.equal(train(1), train(1))


@pytest.mark.parametrize("config", [FacTConfig("tucker", 3), FacTConfig("matrix_batch", 2)])
def test_second_derivatives_of_a_model(config):
    def penalty_gradients(model, output):
        trained = [p for name, p in sorted(model.named_parameters()) if p.requires_grad]
        first = torch.autograd.grad(output.sum(), trained, create_graph=True)
        return zoo.gradients(model, sum(grad.square().sum() for grad in first)[None])

    model = zoo.adapted("vit", config)
    by_hand = zoo.ByHand(zoo.build("vit"), model)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        actual, expected = penalty_gradients(model, zoo.run(model)), penalty_gradients(by_hand, by_hand.output())
    zoo.assert_same_gradients(actual, expected, 5e-4)


def test_second_derivatives_drop_what_the_forward_pass_dropped():
    def penalty_gradients(model):
        torch.manual_seed(0)
        first = torch.autograd.grad(zoo.run(model).sum(), list(model.pyfact.parameters()), create_graph=True)
        return zoo.gradients(model, sum(grad.square().sum() for grad in first)[None])

    model = zoo.adapted("vit", DROPPING).train()
    actual = penalty_gradients(model)
    for layer in model.modules():
        if isinstance(layer, pyfact.nn.FacTLinear):
            layer.forward = functools.partial(_eager_linear, layer)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        zoo.assert_same_gradients(actual, penalty_gradients(model), 5e-4)


def _eager_linear(layer, x):
    factors, config = layer.binding.shared.tensors() | layer.binding.slots[0].tensors(), layer.binding.config
    linear = getattr(pyfact.reference, f"{config.format}_linear")
    return linear(x, layer.weight, layer.bias, **factors, scale=config.scale, dropout=config.dropout, training=True)
