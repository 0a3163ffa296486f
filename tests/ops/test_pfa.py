import pytest
import torch

from pyfact import ops, reference
from tests import oracle
from tests.oracle import BACKENDS, CPU_LEVELS, compare, device_for, pfa_inputs

pytestmark = pytest.mark.usefixtures("poisoned")


def ragged(batch, count):
    mask = torch.rand(batch, count) < 0.7
    mask[:, 0] = True
    return mask


@pytest.mark.parametrize("backend", ["reference", *CPU_LEVELS, "triton"])
@pytest.mark.parametrize("masked, normalize", [(False, "sum"), (True, "mean")])
@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 37), (2, 1, 4, 8), (3, 4, 1, 9), (2, 19, 3, 10, 300), (1, 4, 50, 768), (0, 2, 3, 4)]
)
@pytest.mark.slow_if(backend=["triton"], masked=[False])
def test_shapes(shape, masked, normalize, backend):
    inputs = pfa_inputs(*shape)
    options = {"mask": ragged(*shape[:2]) if masked else None, "normalize": normalize, "temperature": 0.8}
    frozen = () if shape[0] else set(inputs)
    compare(ops.pfa, oracle.pfa, inputs, backend, frozen=frozen, return_weights=True, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow_if(backend=["triton"])
def test_1024_frames(backend):
    frozen = ("frames",) if backend == "triton" and oracle.GPU == "cpu" else ()
    compare(
        ops.pfa,
        oracle.pfa,
        pfa_inputs(1, 1024, 2, 4),
        backend,
        mask=ragged(1, 1024),
        frozen=frozen,
        return_weights=True,
    )


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, backend):
    compare(ops.pfa, oracle.pfa, pfa_inputs(2, 8, 17, 96), backend, dtype, mask=ragged(2, 8), return_weights=False)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("trained", ["frames", "text_cls", "frame_cls"])
def test_one_gradient_at_a_time(trained, backend):
    inputs = pfa_inputs(2, 3, 4, 10, 6)
    compare(ops.pfa, oracle.pfa, inputs, backend, frozen=set(inputs) - {trained}, return_weights=True)


@pytest.mark.parametrize("backend", [*BACKENDS, "twin"])
@pytest.mark.parametrize("count, key_width", [(3, None), (20, 6)])
def test_masked_frames_may_hold_anything_and_a_clip_may_be_empty(count, key_width, backend):
    inputs, mask = pfa_inputs(3, count, 4, 10, key_width), ragged(3, count)
    mask[1], mask[0, 1] = False, False
    for name in ("frames", "frame_cls"):
        if inputs[name] is not None:
            inputs[name][~mask] = torch.nan
    op = (lambda backend, **rest: reference.pfa(**rest)) if backend == "twin" else ops.pfa
    compare(op, oracle.pfa, inputs, backend, mask=mask, normalize="mean", return_weights=True)


@pytest.mark.parametrize("backend, dtype", [*((b, torch.float32) for b in BACKENDS), ("triton", torch.float16)])
def test_huge_scores(backend, dtype):
    frames = torch.ones(1, 3, 2, 8, dtype=dtype, device=device_for(backend))
    frames[0, :, 0] = frames.new_tensor([[-3e4], [3e4], [2e4]])
    text = frames.new_full((1, 8), 1e4)
    out, weights = ops.pfa(frames.requires_grad_(), text, return_weights=True, backend=backend)
    out.backward(torch.ones_like(out))
    assert weights.tolist() == [[0, 1, 0]]
    assert out.isfinite().all() and frames.grad.isfinite().all()


@pytest.mark.parametrize("backend", CPU_LEVELS)
def test_a_batch_that_is_streamed_past_the_cache(backend):
    compare(ops.pfa, oracle.pfa, pfa_inputs(3, 8, 197, 768), backend, mask=ragged(3, 8), return_weights=False)
