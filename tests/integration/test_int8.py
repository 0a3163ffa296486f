"""A backbone in int8 with decoding, the pool, and the rest of PyTorch."""

import copy
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import pyfact
from pyfact import FacTConfig, backends
from pyfact.mapped_files import MappedFiles
from pyfact.weights import int8, rotated
from tests import oracle, zoo
from tests.integration.test_trainer import DATA, arguments
from tests.models.test_int8 import CONFIGS, ROUNDING, adapt, build, in_int8, never_dequantised, runner  # noqa: F401
from tests.oracle import TOLERANCE, assert_near
from tests.train.test_distributed import launch

pytestmark = pytest.mark.usefixtures("never_dequantised")


def quantised(name, method="tt", dtype=torch.float32):
    return pyfact.quantize(adapt(build(name).to(dtype), CONFIGS[method]))


def flat(gradients):
    return torch.cat([grad.flatten().cpu() for grad in gradients.values() if grad is not None])


@pytest.mark.slow_unless(backend=["cpp"], name=["llama"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["vit", "llama"])
@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_a_back_end_agrees_with_the_reference(backend, name, autocast, launches):
    """A sum in another order can tip a rounding, so they agree to no more than a rounding."""
    expected, model, run = quantised(name).double(), quantised(name), runner(name)
    with pyfact.use_backend("reference"):
        wanted = run(expected)
        wanted_gradients = zoo.gradients(expected, wanted)
    launches.clear()
    if oracle.device_for(backend) != "cpu":
        pytest.skip("these inputs are on the CPU")
    with pyfact.use_backend(backend), torch.autocast("cpu", torch.float16, enabled=autocast):
        output = run(model)
    assert_near(output.cpu(), wanted, ROUNDING)
    assert_near(flat(zoo.gradients(model, output)), flat(wanted_gradients), ROUNDING)
    assert backend in launches


def by_hand(layer, x):
    zeros = torch.zeros(layer.out_features, layer.in_features)
    weight = int8.operand(None, layer.weight, None)
    return rotated.product(x.double(), weight) + x.double() @ layer.binding.merged(zeros).double().T + layer.bias


@pytest.mark.parametrize("method", [name for name in CONFIGS if name != "uniadapter"])
@torch.no_grad()
def test_a_decoded_token_takes_no_node_and_follows_every_change(method, monkeypatch):
    model, x = quantised("vit", method), torch.randn(2, 1, 32)
    layer = next(layer for layer in model.pyfact.bindings if layer.out_features == 80)
    monkeypatch.setattr(type(backends.load("cpp")), "linear", lambda *_: pytest.fail("it took a node"))

    def rebind():
        for tensor in (*model.pyfact.parameters(), layer.bias):
            tensor.data = tensor.data * 0.5

    def write():
        for tensor in (*model.pyfact.parameters(), layer.bias):
            tensor.data.add_(0.1)

    def replace_weight():
        layer.weight = torch.nn.Parameter(int8.Int8Weight.of(torch.randn(80, 32)), requires_grad=False)

    with pyfact.use_backend("cpp"):
        for change in (lambda: None, write, rebind, replace_weight):
            change()
            for _ in range(2):
                assert_near(layer(x), by_hand(layer, x), TOLERANCE[torch.float32])
        for copied in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            copied.bias += 1
            assert_near(copied(x), layer(x) + 1, TOLERANCE[torch.float32])
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
        assert y.dtype == torch.bfloat16
        assert_near(y, by_hand(layer, x.bfloat16()), TOLERANCE[torch.bfloat16])
        with pytest.raises(ValueError, match="shape"):
            layer(x[..., :31])


@pytest.mark.slow_if(name=["gpt2"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_pool_serves_and_generates_as_each_adapter_does_alone(name, tmp_path):
    alone = {method: quantised(name, method, torch.float64) for method in ("tt", "lora")}
    base = pyfact.quantize(build(name).double())
    pool = pyfact.AdapterPool(base)
    for method, model in alone.items():
        pyfact.save_adapter(model, tmp_path / method)
        pool.load(method, tmp_path / method)
    names, ids = ["lora", None, "tt"], zoo.inputs()[1][:, :4]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    mixed = torch.stack(pool.generate(ids, adapter_names=names, **options).logits, 1)
    for row, method in enumerate(names):
        own = alone.get(method, base).generate(ids[row : row + 1], **options).logits
        assert_near(mixed[row], torch.cat(own), 1e-5)
    base.float()  # the pool shares its tensors, and must not stand in the way


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, run = quantised("llama").train(), runner("llama")
    wanted = zoo.gradients(model, run(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    zoo.assert_same_gradients(zoo.gradients(model, run(model)), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("vit", CONFIGS["tt"]),
        ("llama", CONFIGS["lora"]),
        ("gpt2", FacTConfig(roles=("o",), fuse_blocks=False)),
        ("timm_beit", CONFIGS["tt"]),
    ],
)
def test_a_compiled_model_stays_in_int8_and_in_our_nodes(name, config):
    torch.compiler.reset()
    model, run = pyfact.quantize(adapt(build(name), config)), runner(name)
    wanted = run(model)
    wanted_gradients = zoo.gradients(model, wanted)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    run(compiled)
    with torch.profiler.profile() as profile:
        output = run(compiled)
        gradients = zoo.gradients(compiled, output)
    ops = {event.name for event in profile.events()}
    assert {"pyfact::forward", "pyfact::backward"} <= ops and "aten::round" not in ops
    assert_near(output, wanted, 1e-4)
    zoo.assert_same_gradients(gradients, wanted_gradients)
    assert in_int8(model.bfloat16())


@pytest.mark.slow
def test_ddp():
    assert launch("torchrun", "tests.integration.int8_processes").count("equal to one process") == 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["AdapterTrainer", "Trainer"])
def test_a_trainer_resumes(trainer, tmp_path):
    def train(folder, seed, resume=None):
        model = pyfact.quantize(zoo.adapted("vit", FacTConfig(), seed))
        cls = pyfact.AdapterTrainer if trainer == "AdapterTrainer" else hf.Trainer
        cls(model, arguments(folder), train_dataset=DATA).train(resume_from_checkpoint=resume)
        assert len(in_int8(model)) == 12
        return zoo.run(model.eval())

    unbroken = train(tmp_path / "unbroken", 1)
    assert not torch.allclose(unbroken, zoo.run(zoo.adapted("vit", FacTConfig())), atol=0.1)
    assert_near(train(tmp_path / "resumed", 2, str(tmp_path / "unbroken" / "checkpoint-3")), unbroken, 1e-5)
    plain = pyfact.load_adapter(zoo.build("vit"), tmp_path / "unbroken" / "checkpoint-6")
    assert_near(zoo.run(plain), unbroken, ROUNDING)


def resident_kb(file):
    mappings = re.findall(rf"{re.escape(str(file))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    assert mappings
    return sum(map(int, mappings))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_a_mapped_checkpoint_does_not_stay_resident(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 2}
    hf.LlamaModel(hf.LlamaConfig(**sizes, **zoo.TEXT)).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    model = hf.LlamaModel.from_pretrained(tmp_path)
    model.load_state_dict(load_file(file), assign=True)
    held = model.layers[0].mlp.up_proj.weight
    total = held.sum()
    pyfact.quantize(model)
    assert resident_kb(file) * 1024 < file.stat().st_size / 4
    assert held.sum() == total


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_memory_that_no_file_holds_is_not_given_back(tmp_path):
    save_file({"written": torch.zeros(2**16)}, tmp_path / "file.safetensors")
    tensors = load_file(tmp_path / "file.safetensors")["written"].add_(1), torch.ones(2**20)
    files = MappedFiles()
    for tensor in tensors:
        files.release(tensor)
        assert tensor.all()
