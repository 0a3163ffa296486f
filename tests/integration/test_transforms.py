"""torch.func, Opacus, torch.export, ONNX, offloading and casts, on an unmerged model."""

import copy

import accelerate
import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import architectures, zoo
from tests.oracle import assert_near

CONFIGS = {
    "tt": FacTConfig(rank=4),
    "lora": FacTConfig("lora", 3),
    "uniadapter": UniAdapterConfig(4, bias=True, input_norm=True),
}
each_method = pytest.mark.parametrize("method", CONFIGS)
each_model = pytest.mark.parametrize("name", ["vit", "llama"])


def case(name, method):
    """The model, and the keyword and value of its input."""
    if name == "vit":
        return zoo.adapted(name, CONFIGS[method]), "pixel_values", zoo.inputs()[0]
    model = architectures.adapted(name, CONFIGS[method])
    model.config.use_cache = False
    return model, "input_ids", architectures.inputs(name)["input_ids"]


def one_by_one(model, key, inputs):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    each = [torch.autograd.grad(model(**{key: x[None]}).logits.square().sum(), list(trained.values())) for x in inputs]
    return {name: torch.stack(grads) for name, grads in zip(trained, zip(*each, strict=True), strict=True)}


@each_method
@each_model
def test_gradients_of_each_sample_with_torch_func(name, method):
    model, key, inputs = case(name, method)

    def loss(values, x):
        return torch.func.functional_call(model, values, (), {key: x[None]}).logits.square().sum()

    expected = one_by_one(model, key, inputs)
    values = {name: model.get_parameter(name).detach() for name in expected}
    zoo.assert_same_gradients(torch.func.vmap(torch.func.grad(loss), (None, 0))(values, inputs), expected)


@each_method
def test_forward_derivatives(method):
    model, _, pixels = case("vit", method)
    direction = torch.randn_like(pixels)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        slope = torch.func.jvp(lambda x: model(x).logits.sum(), (pixels,), (direction,))[1]
    (gradient,) = torch.autograd.grad(model(pixels.requires_grad_()).logits.sum(), pixels)
    assert_near(slope, (gradient * direction).sum(), 1e-4)


@each_method
@each_model
def test_opacus(name, method):
    opacus = pytest.importorskip("opacus")
    model, key, inputs = case(name, method)
    expected = one_by_one(model.train(), key, inputs)
    private = opacus.GradSampleModule(model, loss_reduction="sum")
    private(**{key: inputs}).logits.square().sum().backward()
    zoo.assert_same_gradients({name: model.get_parameter(name).grad_sample for name in expected}, expected)


@pytest.mark.slow_unless(name=["vit"], method=["tt"])
@each_method
@each_model
def test_torch_export(name, method):
    model, key, inputs = case(name, method)
    program = torch.export.export(model, (), {key: inputs}, dynamic_shapes={key: {0: torch.export.Dim.DYNAMIC}})
    assert not [node for node in program.graph.nodes if getattr(node.target, "namespace", "") == "pyfact"]
    assert_near(program.module()(**{key: inputs[:2]}).logits, model(**{key: inputs[:2]}).logits, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name, method", [("vit", "tt"), ("vit", "uniadapter"), ("llama", "lora")])
def test_onnx(name, method):
    runtime = pytest.importorskip("onnxruntime")
    model, key, inputs = case(name, method)
    program = torch.onnx.export(model, kwargs={key: inputs}, dynamic_shapes={key: {0: "batch"}}, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    (logits,) = session.run(None, {key: inputs[:2].numpy()})
    assert_near(torch.from_numpy(logits), model(**{key: inputs[:2]}).logits, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("config", [CONFIGS["tt"], UniAdapterConfig(4)], ids=["tt", "uniadapter"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "timm_beit"])
def test_compiling_whole(name, config, launches):
    torch.compiler.reset()
    model = architectures.adapted(name, config)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    outputs = [architectures.run(name, compiled)]
    assert "cpp" in launches
    outputs.append(architectures.run(name, model))
    assert_near(*outputs, 1e-5)
    zoo.assert_same_gradients(*(zoo.gradients(model, output) for output in outputs))


@pytest.mark.parametrize("method", ["tt", "uniadapter"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "timm_beit", "distilbert"])
@pytest.mark.parametrize("where", ["memory", "disk"])
def test_offloading_after_apply(where, name, method, tmp_path):
    model = architectures.adapted(name, CONFIGS[method])
    expected = architectures.run(name, model)
    readers = {"preload_module_classes": ["Attention"]}  # timm's BEiT needs that with or without an adapter
    if where == "memory":
        accelerate.cpu_offload(model, "cpu", **readers)
    else:
        accelerate.disk_offload(model, tmp_path, "cpu", **readers)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_near(architectures.run(name, model), expected, 1e-5)
    with pytest.raises(ValueError, match="offloaded"):
        pyfact.save_adapter(model, tmp_path)


def test_loading_onto_a_model_with_offloaded_blocks(tmp_path):
    model = architectures.adapted("llama", CONFIGS["tt"])
    pyfact.save_adapter(model, tmp_path / "adapter")
    places = dict.fromkeys(["lm_head", *(f"model.{part}" for part in ("embed_tokens", "norm", "rotary_emb"))], "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    offloaded = accelerate.dispatch_model(architectures.build("llama"), places, "cpu", offload_dir=tmp_path / "weights")
    pyfact.load_adapter(offloaded, tmp_path / "adapter")
    assert_near(architectures.run("llama", offloaded), architectures.run("llama", model), 1e-5)


@each_method
def test_a_cast_after_apply_leaves_the_factors_in_fp32(method):
    model, key, inputs = case("llama", method)
    expected = model(**{key: inputs}).logits
    half = copy.deepcopy(model).to(torch.bfloat16)
    assert {p.dtype for p in half.pyfact.parameters()} == {torch.float32}
    output = half(**{key: inputs}).logits
    assert output.dtype == torch.bfloat16
    assert {grad.dtype for grad in zoo.gradients(half, output).values()} == {torch.float32}
    assert_near(output, expected, 0.04)
