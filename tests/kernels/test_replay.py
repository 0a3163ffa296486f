"""From its third run on, a node on Triton is replayed from a recording. It must do what the first run did."""

import copy
import gc
import weakref

import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig, ops
from pyfact.backends.triton import Triton, replay
from pyfact.calls.flash import FlashCall
from tests import oracle, zoo
from tests.ops import test_attention, test_rotary
from tests.oracle import GPU, compare, fact_inputs


@pytest.fixture(autouse=True)
def _no_recordings():
    replay.forget()


@pytest.mark.parametrize(
    "name, config, autocast",
    [
        ("vit", FacTConfig(rank=4, dropout=0.3), False),
        ("dinov2_swiglu", FacTConfig("tucker", 4, dropout=0.3), True),
        ("bert", UniAdapterConfig(4), True),
    ],
)
@pytest.mark.slow
def test_a_replayed_step_on_triton_equals_a_first_one(name, config, autocast, monkeypatch):
    def step(model):
        torch.manual_seed(0)
        with pyfact.use_backend("triton"), torch.autocast(GPU, torch.bfloat16, enabled=autocast):
            output = zoo.run(model)
        return {"output": output, **zoo.gradients(model, output)}

    recorded = zoo.adapted(name, config).train().to(GPU)
    other = zoo.randomize(zoo.redraw(copy.deepcopy(recorded), seed=7), seed=8).train()
    expected = step(other)
    replay.forget()
    for _ in range(3):  # the self-check does the work again beside the first replay
        step(recorded)
    for method in ("linear", "linear_backward", "adapter", "adapter_backward"):
        monkeypatch.setattr(Triton, method, None)  # a replay calls none of them
    torch.testing.assert_close(step(other), expected, **({} if GPU == "cuda" else {"rtol": 0, "atol": 0}))


@pytest.mark.parametrize("backend", ["triton:cublas", "triton:fused"])
@pytest.mark.slow_if(backend=["triton:fused"])
def test_a_replay_follows_strides_and_offsets(backend):
    def transposed(tensor):
        return tensor.mT.contiguous().mT if tensor.dim() == 2 else tensor

    def shifted(tensor):
        return torch.cat([tensor.new_zeros(3), tensor.flatten()])[3:].view_as(tensor)

    for arrange in (None, None, None, shifted, transposed, transposed, transposed, None):
        inputs = fact_inputs("tt", (20,), 40, 24, 16, 4)
        compare(ops.tt_linear, oracle.fact_linear, inputs, backend, arrange=arrange)


def test_the_other_ops_are_replayed_on_triton():
    for _ in range(3):
        compare(ops.pfa, oracle.pfa, oracle.pfa_inputs(2, 17, 3, 8), "triton", return_weights=True)
        inputs = {
            name: t
            for name, t in fact_inputs("tt", (1,), 40, 24, 16, 4, bias=False).items()
            if name != "x" and t is not None
        }
        compare(ops.tt_weight, oracle.dense_weight, inputs, "triton")
        allowed, keep = torch.rand(2, 2, 2, 5, 5, device=GPU) > 0.3
        test_attention.check("triton", torch.float32, 2, 2, 5, 5, 4, mask=allowed, causal=True, keep=keep)
        test_rotary.test_in_one_node_with_attention(True, "triton", FlashCall)


def test_a_recording_on_triton_holds_no_tensor():
    inputs = {name: t.to(GPU) for name, t in fact_inputs("tt", (20,), 40, 24, 16, 4).items()}
    for _ in range(3):
        y = ops.tt_linear(**inputs, backend="triton")
    held = [weakref.ref(tensor.untyped_storage()) for tensor in (y, *inputs.values())]
    del y, inputs
    gc.collect()
    assert not any(reference() for reference in held)


def test_one_tensor_in_two_places_is_not_recorded():
    a, b = torch.ones(2, device=GPU), torch.full((2,), 5.0, device=GPU)
    for arguments in ([a, a], [a, a], [a, b], [b, a]):
        (whole,) = replay.replayed("joining", "settings", lambda pieces: [torch.cat(pieces)], arguments)
        assert torch.equal(whole, torch.cat(arguments))
