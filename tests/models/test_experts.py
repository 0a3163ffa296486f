"""The experts of a mixture are adapted in every format, under each of transformers' ways to multiply them."""

import copy
import json
import pickle
import types

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import pyfact
from pyfact import FacTConfig
from pyfact.formats import FORMATS
from pyfact.nn.overlaid import LowRankSum, Overlaid
from tests import mixtures, zoo
from tests.mixtures import EXPERTS, IDS, adapted, build, by_hand, run
from tests.oracle import ROOT, TOLERANCE, assert_near

TT = FacTConfig(rank=(3, 5), scale=0.5)


def config_for(kind, **options):
    return FacTConfig(kind, 3, scale=0.5, **options)


def assert_right(name, model, tolerance=2e-5):
    expected, leaves = by_hand(name, model)
    logits = run(model)
    assert_near(logits, expected, tolerance)
    wanted = zoo.gradients(types.SimpleNamespace(named_parameters=leaves.items, zero_grad=lambda: None), expected)
    assert all(grad.any() for grad in wanted.values())
    zoo.assert_same_gradients(zoo.gradients(model, logits), wanted, 5 * tolerance)


@pytest.mark.slow_unless(name=["qwen3_moe"])
@pytest.mark.slow_unless(kind=["tt"])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", mixtures.BUILDERS)
def test_outputs_and_gradients(name, kind, recwarn):
    model = pyfact.apply(build(name), config_for(kind))
    assert not [warning for warning in recwarn if "experts" in str(warning.message)]
    assert_near(run(model), run(build(name)), TOLERANCE[torch.float32])
    stacks = {f"{own.path}.{own.parameter}" for own in model.pyfact.placements if own.experts == EXPERTS}
    assert stacks == {path for path, parameter in build(name).named_parameters() if parameter.dim() == 3}
    assert_right(name, zoo.randomize(model))


@pytest.mark.parametrize("kind", ["tt", "dora"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_no_dense_copy_is_built(name, implementation, kind, monkeypatch):
    model = adapted(name, config_for(kind), implementation)
    monkeypatch.delattr("pyfact.nn.overlaid.LowRankSum.dense")
    assert_right(name, model)


def test_a_cast_of_one_expert_builds_no_dense_copy(monkeypatch):
    stack, left, right, x = (
        torch.randn(2, 6, 5).bfloat16(),
        torch.randn(2, 6, 3),
        torch.randn(2, 3, 5),
        torch.randn(4, 6),
    )
    monkeypatch.delattr(LowRankSum, "dense")
    y = x @ Overlaid.of(LowRankSum(stack, left, right, None, 0.0))[1].float()
    assert_near(y, x.double() @ (stack.double() + left.double() @ right.double())[1], TOLERANCE[torch.float32])


def dense_copies_saved(model):
    """For the backward pass: the tensors of a stack's size that are none of the model's own."""
    stacks = [overlay.stored for overlay in model.pyfact.overlays]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
        logits = run(model)
    assert saved and logits.requires_grad
    alike = [t for t in saved if any(sorted(t.shape) == sorted(stack.shape) for stack in stacks)]
    return [t for t in alike if t.data_ptr() not in {stack.data_ptr() for stack in stacks}]


def test_another_packages_kernel_gets_the_dense_weights(monkeypatch):
    from transformers.integrations import moe

    given = []

    def kernel(experts, *args):
        given.append(type(experts.gate_up_proj))
        return moe.grouped_mm_experts_forward(experts, *args)

    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", kernel)
    model = adapted("mixtral", TT)
    model.config._experts_implementation = "mine"
    assert_right("mixtral", model)
    assert set(given) == {torch.Tensor}
    assert not dense_copies_saved(model)


def test_an_expert_that_gets_no_token_gets_no_gradient(poisoned):
    model = adapted("qwen3_moe", config_for("lora"))
    grads = zoo.gradients(model, run(model, IDS[:1, :1]))
    assert grads["pyfact.text.layer0.experts_down.a"].flatten(1).any(1).sum() == 2


def test_all_experts_share_u_and_v():
    shapes = {name: tuple(p.shape) for name, p in pyfact.apply(build("qwen3_moe"), TT).pyfact.named_parameters()}
    assert [name for name in shapes if name.endswith((".u", ".v"))] == ["text.stage0.u", "text.stage0.v"]
    assert shapes["text.layer1.experts_gate.core"] == shapes["text.layer1.experts_up.core"] == (EXPERTS, 2, 1, 3, 5)
    assert shapes["text.layer1.experts_down.core"] == (EXPERTS, 1, 2, 3, 5)


@pytest.mark.parametrize("kind", ["tucker", "dora"])
def test_roles_choose_among_the_experts_rows(kind):
    model = adapted("qwen3_moe", config_for(kind, roles=["up"]))
    assert {(own.role, own.rows) for own in model.pyfact.placements} == {("experts_up", (48, 96))}
    assert_right("qwen3_moe", model)
    assert not pyfact.apply(build("qwen3_moe"), config_for(kind, roles=["q", "v"])).pyfact.overlays


def test_experts_that_are_named_as_a_head_train_whole():
    model = pyfact.apply(build("mixtral"), FacTConfig(head=["model.layers.0.mlp"]))
    assert {own.path for own in model.pyfact.placements if own.experts} == {"model.layers.1.mlp.experts"}
    assert model.model.layers[0].mlp.experts.down_proj.requires_grad


def test_rows_that_alternate_cannot_be_chosen():
    with pytest.raises(ValueError, match="gate_up_proj holds gate, up in rows that cannot be told apart"):
        pyfact.apply(build("gpt_oss"), FacTConfig(roles=["up"]))


def test_quantised_experts_are_named():
    model = build("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data = layer.mlp.experts.down_proj.data.to(torch.float8_e4m3fn)
    with pytest.warns(UserWarning, match=r"experts\.down_proj and 1 like it \(its down_proj is quantised"):
        pyfact.apply(model, TT)


@pytest.mark.parametrize("kind", ["tt", "matrix_batch", "dora"])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_disable_save_load_merge_and_remove(name, kind, tmp_path):
    model = adapted(name, config_for(kind))
    expected = run(model)
    zoo.assert_disables_and_reloads(model, build(name), run, tmp_path)
    assert_near(run(pyfact.merge(model)), expected, 2e-5)
    assert model.state_dict().keys() == build(name).state_dict().keys()


def test_another_number_of_experts_is_refused(tmp_path):
    pyfact.save_adapter(adapted("mixtral", TT), tmp_path)
    config = build("mixtral").config
    config.num_local_experts = 3
    with pytest.raises(pyfact.AdapterError, match=r"experts_gate has shape \[4, 48, 32\], but this model has \[3,"):
        pyfact.load_adapter(hf.MixtralForCausalLM(config), tmp_path, check_base=False)


def test_an_adapter_of_version_2_loads_without_experts():
    folder = ROOT / "tests" / "fixtures" / "mixture"
    assert json.loads((folder / "v2" / "adapter.json").read_bytes())["format_version"] == 2
    model = pyfact.load_adapter(hf.AutoModelForCausalLM.from_pretrained(folder), folder / "v2")
    assert not model.pyfact.overlays
    assert_near(run(model), load_file(folder / "expected.safetensors")["logits"], 2e-5)


def test_save_pretrained_holds_the_update(tmp_path):
    build("mixtral").save_pretrained(tmp_path / "base")
    model = zoo.randomize(pyfact.apply(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), TT))
    model.save_pretrained(tmp_path / "out")
    assert_near(run(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), run(model), 2e-5)


@pytest.mark.parametrize("kind", ["tt", "lora"])
@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "llama4"])
def test_an_export_loads_in_peft_and_here(name, kind, tmp_path):
    peft = pytest.importorskip("peft")
    model = adapted(name, config_for(kind))
    pyfact.export_lora(model, tmp_path)
    for loaded in (peft.PeftModel.from_pretrained(build(name), tmp_path), pyfact.load_adapter(build(name), tmp_path)):
        assert_near(run(loaded), run(model), 2e-5)


def test_dora_on_experts_has_no_export(tmp_path):
    with pytest.raises(ValueError, match="PEFT has no DoRA for model.layers.0.mlp.experts.gate_up_proj"):
        pyfact.export_lora(adapted("mixtral", config_for("dora")), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    def gradients(checkpoints):
        model = adapted("qwen3_moe", FacTConfig(rank=4, dropout=0.3, roles=["gate", "down"])).train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        logits = model(input_ids=IDS, use_cache=False).logits
        grads = zoo.gradients(model, logits)
        assert not torch.allclose(logits, run(model.eval()), atol=1e-2)
        return grads

    zoo.assert_same_gradients(gradients(True), gradients(False))


@pytest.mark.parametrize("kind", ["tt", "dora"])
@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_bf16(how, kind):
    """One layer's experts on given routes, since rounding may send a token to another expert."""
    model = adapted("mixtral", config_for(kind, roles=["gate", "up", "down"]), "eager")
    routes = torch.arange(24).view(12, 2) % EXPERTS, torch.rand(12, 2)
    x = torch.randn(12, 32)
    experts = model.model.layers[0].mlp.experts
    expected = experts(x, *routes)
    wanted = zoo.gradients(model, expected)
    model.set_experts_implementation("grouped_mm")
    if how == "cast":
        model, x = model.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        y = experts(x, *routes)
    assert_near(y, expected, 2 * TOLERANCE[torch.bfloat16])
    grads = zoo.gradients(model, y)
    assert {grad.dtype for grad in grads.values() if grad is not None} == {torch.float32}
    zoo.assert_same_gradients(grads, wanted, 3 * TOLERANCE[torch.bfloat16])


def test_copies_are_independent():
    model = adapted("qwen3_moe", TT)
    expected = run(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    zoo.randomize(model, 2)
    assert all(torch.equal(run(each), expected) for each in copies)


def test_int8_leaves_the_experts_in_floats_and_adapted():
    model = adapted("mixtral", FacTConfig(rank=4, roles=["gate", "up", "down"]))
    with pytest.warns(UserWarning, match="stay in floats: model.layers.0.mlp.experts"):
        pyfact.quantize(model)
    with pytest.warns(UserWarning, match="stay in floats"):
        merged = pyfact.quantize(pyfact.merge(adapted("mixtral", model.pyfact.config)))
    x, routes = torch.randn(12, 32), (torch.arange(24).view(12, 2) % EXPERTS, torch.rand(12, 2))
    assert_near(*(own.model.layers[1].mlp.experts(x, *routes) for own in (model, merged)), 2e-5)
    assert all(grad.any() for grad in zoo.gradients(model, run(model)).values())


def test_explain_says_who_multiplies_them():
    report = pyfact.explain(adapted("mixtral", TT), input_ids=IDS)
    (part,) = [part for part in report.blocks[0].parts if part.name == "mlp.experts"]
    assert part.backend == "torch" and "the model's own code" in part.reason


def test_a_hub_kernel_that_would_skip_the_update_is_refused():
    model = adapted("mixtral", TT)
    mixture = model.model.layers[0].mlp
    mixture.forward = types.MethodType(lambda _, x: x, mixture)
    mixture._kernel_repo = object()
    with pytest.raises(RuntimeError, match="a kernel from the Hub runs MixtralSparseMoeBlock"):
        run(model)


@pytest.mark.slow
def test_compiled(monkeypatch):
    from functorch.compile import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    def inductor_without_kernels(graph, inputs):
        """It chooses what to save as inductor does."""
        return compile_fx(graph, inputs, inner_compile=lambda part, *_, **__: make_boxed_func(part.forward))

    monkeypatch.setattr("torch._functorch.config.enable_autograd_cache", False)
    model = adapted("mixtral", FacTConfig(rank=4, roles=["gate", "up", "down"]), "grouped_mm")
    expected = zoo.gradients(model, run(model))
    compiled = torch.compile(model, fullgraph=True, backend=inductor_without_kernels)
    zoo.assert_same_gradients(zoo.gradients(compiled, run(compiled)), expected)
    assert not dense_copies_saved(compiled)
