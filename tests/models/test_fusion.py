import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pyfact
from pyfact import FacTConfig
from tests import zoo
from tests.oracle import BACKENDS, assert_near, device_for


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def count_calls(model, name="fact_forward"):
    with Calls() as calls:
        zoo.run(model)
    return calls.names.count(name)


@pytest.mark.parametrize("name", ["vit", "deit", "dinov2", "timm_vit"])
def test_known_blocks_fuse(name):
    model = zoo.adapted(name, FacTConfig())
    assert [count_calls(model, op) for op in ("fact_forward", "gelu", "native_layer_norm")] == [2 * 4, 0, 1]
    assert count_calls(zoo.adapted(name, FacTConfig(fuse_blocks=False)), "gelu") == 2


@pytest.mark.parametrize("name", ["clip", "siglip", "blip_retrieval", "dinov2_swiglu"])
def test_norms_fuse_in_these_vision_towers(name):
    fused, unfused = (
        count_calls(zoo.adapted(name, FacTConfig(fuse_blocks=fuse)), "native_layer_norm") for fuse in (True, False)
    )
    assert unfused - fused == (2 if name == "dinov2_swiglu" else 4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name, kind, roles", [("vit", "tt", None), ("vit", "matrix_batch", ("q", "v")), ("timm_vit", "tucker", None)]
)
def test_fused_equals_unfused_with_dropout(name, kind, roles, backend):
    results = []
    for fuse in (True, False):
        config = FacTConfig(kind, 4, dropout=0.3, roles=roles, fuse_blocks=fuse)
        model = zoo.adapted(name, config).train().to(device_for(backend))
        torch.manual_seed(5)
        with pyfact.use_backend(backend if fuse else "reference"):
            output = zoo.run(model)
        results.append((output, zoo.gradients(model, output)))
    assert_near(results[0][0], results[1][0], 2e-5)
    zoo.assert_same_gradients(results[0][1], results[1][1])


@pytest.mark.parametrize("before_apply", [False, True])
@pytest.mark.parametrize("path", ["norm1", "attn", "attn.qkv", "mlp.act"])
def test_a_hook_fires(path, before_apply):
    model, seen = zoo.build("timm_vit"), []
    if not before_apply:
        pyfact.apply(model, FacTConfig())
    hook = model.blocks[0].get_submodule(path).register_forward_hook(lambda *_: seen.append(path))
    if before_apply:
        pyfact.apply(model, FacTConfig())
    assert count_calls(model, "gelu") == 1 and seen == [path]
    hook.remove()
    assert count_calls(model, "gelu") == 0


def test_what_fusion_would_miss_runs_unfused():
    def both(change, **call):
        outputs = []
        for fuse in (True, False):
            model = zoo.adapted("timm_vit", FacTConfig(fuse_blocks=fuse))
            change(model.blocks[0])
            torch.manual_seed(0)
            output = model.blocks[0](torch.randn(2, 5, 32), **call)
            outputs.append((output, zoo.gradients(model, output)))
        assert_near(outputs[0][0], outputs[1][0], 1e-5)
        zoo.assert_same_gradients(outputs[0][1], outputs[1][1])

    both(lambda block: setattr(block.mlp, "act", nn.Tanh()))
    both(lambda block: setattr(block.attn.proj_drop.train(), "p", 0.5))
    both(lambda block: block.norm1.requires_grad_(True))
    both(lambda block: block.mlp.fc2.requires_grad_(True))
    both(lambda block: None, is_causal=True)


def test_attentions_and_hidden_states_are_still_returned():
    model = zoo.adapted("vit", FacTConfig())
    model.set_attn_implementation("eager")
    output = model(zoo.inputs()[0], output_attentions=True, output_hidden_states=True)
    assert (len(output.attentions), len(output.hidden_states)) == (2, 3)


def saved_bytes(model, pixels):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(pixels)
    assert output is not None
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def test_vit_b_saves_little_more_than_the_frozen_model():
    model = hf.ViTModel(hf.ViTConfig(num_hidden_layers=2), add_pooling_layer=False).train().requires_grad_(False)
    pixels = torch.randn(1, 3, 224, 224)
    hook = model.embeddings.register_forward_hook(lambda _, args, output: output.requires_grad_())
    floor = saved_bytes(model, pixels)
    hook.remove()
    pyfact.apply(model, FacTConfig(rank=16, dropout=0.1))
    assert floor < saved_bytes(model, pixels) <= 1.10 * floor
    with torch.no_grad():
        assert saved_bytes(model, pixels) == 0
