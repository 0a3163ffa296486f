import pytest
import torch

from pyfact import ops, reference
from tests import oracle
from tests.oracle import BACKENDS, CPU_LEVELS, compare, fact_inputs

pytestmark = pytest.mark.usefixtures("poisoned")

KINDS = ["tt", "tucker", "matrix_batch"]
STRATEGIES = ["triton:fused", "triton:cublas"]
HALVES = [torch.float16, torch.bfloat16]
DROP = {"scale": 0.7, "dropout": 0.25, "training": True}
# leading dimensions, out, in, d, rank
AWKWARD = {
    "partial-blocks": ((3, 11), 83, 50, 37, (3, 5, 7)),
    "rank-1": ((1,), 40, 17, 17, 1),
    "rank-24": ((70,), 32, 64, 32, 24),
    "rank-128": ((5,), 20, 20, 20, 128),
    "block-wider-than-weight": ((), 9, 5, 16, 4),
    "no-rows": ((0,), 32, 16, 16, 4),
}


def check(kind, inputs, backend, dtype=torch.float32, **options):
    compare(getattr(ops, f"{kind}_linear"), oracle.fact_linear, inputs, backend, dtype, **options)


@pytest.mark.parametrize("backend", ["reference", *CPU_LEVELS, *STRATEGIES])
@pytest.mark.parametrize("shape", AWKWARD)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_if(backend=STRATEGIES, kind=["tucker"])
@pytest.mark.slow_if(backend=STRATEGIES, shape=list(AWKWARD)[1:])
def test_awkward_shapes(kind, shape, backend):
    check(kind, fact_inputs(kind, *AWKWARD[shape]), backend, **DROP)


@pytest.mark.parametrize("backend", ["reference", *CPU_LEVELS])
@pytest.mark.parametrize("shape", [(768, 768), (2304, 768), (3072, 768), (768, 3072)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_unless(backend=["cpp:library", "cpp:avx2"], kind=["tt"])
def test_vit_b_shapes_on_cpu(kind, shape, backend):
    check(kind, fact_inputs(kind, (197,), *shape, 768, 16), backend, scale=0.7)


@pytest.mark.parametrize("backend", STRATEGIES)
@pytest.mark.parametrize(
    "kind, shape, dtype",
    [
        ("tt", (3072, 768), torch.bfloat16),
        ("tucker", (768, 3072), torch.float16),
        ("matrix_batch", (768, 768), torch.float32),
    ],
)
@pytest.mark.slow
def test_vit_b_shapes_on_triton(kind, shape, dtype, backend):
    rows = 1576 if torch.cuda.is_available() else 20
    check(kind, fact_inputs(kind, (rows,), *shape, 768, 16), backend, dtype, **DROP)


@pytest.mark.parametrize("backend", ["reference", *CPU_LEVELS, *STRATEGIES])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind, fp32", [("tt", ()), ("tucker", ("u", "v", "core", "p")), ("matrix_batch", ("u", "v"))])
@pytest.mark.slow_if(backend=STRATEGIES, kind=["tt", "matrix_batch"])
def test_half_precision(kind, fp32, dtype, backend):
    check(kind, fact_inputs(kind, (150,), 96, 48, 48, 8), backend, dtype, fp32=fp32, **DROP)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_eager_twins(kind, training):
    twin = getattr(reference, f"{kind}_linear")
    inputs = fact_inputs(kind, *AWKWARD["partial-blocks"])
    options = DROP | {"training": training}
    compare(lambda backend, **rest: twin(**rest), oracle.fact_linear, inputs, "reference", torch.float64, **options)
    check(kind, inputs, "reference", torch.float64, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("trained", ["x", "weight", "u", "core", "v"])
@pytest.mark.slow_if(backend=["triton"], trained=["x", "weight", "u"])
def test_one_gradient_at_a_time(trained, backend):
    inputs = fact_inputs("tt", (9,), 40, 20, 20, 4, bias=False)
    check("tt", inputs, backend, frozen=set(inputs) - {trained}, **DROP)


@pytest.mark.parametrize("backend", CPU_LEVELS)
@pytest.mark.parametrize("kind", KINDS)
def test_threads_share_the_rows(kind, backend, threads):
    check(kind, fact_inputs(kind, (503,), 200, 100, 100, 8), backend, **DROP)


@pytest.mark.slow
def test_long_sums_stay_in_fp32_on_triton():
    """Equal rows stall a bf16 sum at 256 terms."""
    rows = 100_000 if torch.cuda.is_available() else 16 * 64 * 6
    x, u, core, v, weight = (
        torch.full(shape, 0.25, device=oracle.GPU)
        for shape in ((rows, 16), (16, 16), (1, 1, 16, 16), (16, 16), (16, 16))
    )
    y = ops.tt_linear(x.bfloat16(), weight.bfloat16(), None, u, core, v.requires_grad_(), backend="triton")
    y.backward(torch.ones_like(y))
    assert torch.equal(v.grad, torch.full_like(v, 4.0 * rows))


@pytest.mark.parametrize(
    "backend, dtype",
    [
        *((b, torch.float32) for b in ("reference", *CPU_LEVELS, "triton")),
        *((b, h) for b in ("cpp", "triton") for h in HALVES),
    ],
)
@pytest.mark.parametrize("shape", [(83, 50, 37, (3, 20, 7)), (9, 5, 16, 1), (384, 192, 192, 32)])
@pytest.mark.parametrize("kind", ["tt", "tucker"])
@pytest.mark.slow_if(backend=["triton"], shape=[(384, 192, 192, 32)])
def test_dense_weight(kind, shape, backend, dtype):
    inputs = fact_inputs(kind, (), *shape, bias=False)
    del inputs["x"], inputs["bias"]
    compare(getattr(ops, f"{kind}_weight"), oracle.dense_weight, inputs, backend, dtype, scale=0.7)
