"""The C++ GEMM, at the sizes where it changes its path."""

import pytest
import torch

from tests.oracle import CPU_LEVELS, TOLERANCE, assert_near, device_for, random

cpp = pytest.importorskip("pyfact.backends.cpp", exc_type=ImportError)
pytestmark = pytest.mark.usefixtures("poisoned")

SHAPES = {  # rows, inner, columns
    "one row": (1, 771, 203),
    "dot products": (7, 131, 70),
    "the first packed height": (9, 64, 65),
    "a register's height": (16, 96, 48),
    "a strip, a register and a row": (49, 62, 80),
    "several passes": (20, 4701, 70),
    "several chunks": (4201, 9, 33),
    "several panels": (13, 40, 2500),
    "one column": (300, 200, 1),
    "no sum": (3, 0, 5),
}


def product(backend, a, b, dtype, out_dtype=None):
    device_for(backend)
    out = torch.empty(len(a), b.shape[1], dtype=out_dtype or dtype)
    return cpp.Cpp(backend.removeprefix("cpp:")).gemm(out, [cpp.gemm.Term(a, b)], dtype)


@pytest.mark.parametrize("backend", CPU_LEVELS[:-1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow_if(shape=["several passes", "several chunks", "several panels"], dtype=[torch.float16])
def test_every_layout(shape, dtype, backend, threads):
    """The operands are exact in `dtype` and the output is fp32, so only the sums round, and they are in fp32."""
    rows, inner, columns = SHAPES[shape]
    a, b = random(rows, inner).to(dtype), random(inner, columns).to(dtype)
    for left in (a, a.T.contiguous().T, torch.nn.functional.pad(a, (1, 2))[:, 1 : inner + 1], a.float()):
        for right in (b, b.T.contiguous().T, b.float(), b.float().T.contiguous().T):
            actual = product(backend, left, right, dtype, torch.float32)
            assert_near(actual, a.double() @ b.double(), TOLERANCE[torch.float32])


@pytest.mark.parametrize("backend", CPU_LEVELS[:-1])
def test_nans_beside_an_operand_or_left_in_scratch_memory_stay_out(backend):
    a, b = (torch.full(shape, torch.nan, dtype=torch.bfloat16) for shape in ((40, 64), (64, 70)))
    for _ in range(5):  # the allocator soon hands the same memory back
        product(backend, a, b, torch.bfloat16)
        a[:, :34], b[:34] = random(40, 34), random(34, 70)
        actual = product(backend, a[:, :34], b[:34], torch.bfloat16, torch.float32)
        assert_near(actual, a[:, :34].double() @ b[:34].double(), TOLERANCE[torch.float32])


@pytest.mark.parametrize("backend", CPU_LEVELS[:-1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_outputs_round_as_torch_does(dtype, backend):
    ties = 1 + torch.arange(1, 9) * torch.finfo(dtype).eps / 2
    edges = torch.tensor([0, 3e-8, 6e-8, 1e-6, 6e-5, 65504, 65520, 1e30, 3.4e38, torch.inf, torch.nan])
    values = torch.cat([ties, edges, -edges, random(500) * 10 ** random(500)])[:, None]
    rounded = product(backend, values, torch.ones(1, 1), torch.float32, dtype)
    widened = product(backend, rounded, torch.ones(1, 1), torch.float32)
    for actual in (rounded.float(), widened):
        torch.testing.assert_close(actual, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_cpp_sums_do_not_depend_on_the_threads(threads):
    a, b, backend = random(300, 2100), random(2100, 200), f"cpp:{cpp.LEVELS[-1]}"
    several = product(backend, a, b, torch.float32)
    torch.set_num_threads(1)
    assert torch.equal(several, product(backend, a, b, torch.float32))


@pytest.mark.parametrize("backend", CPU_LEVELS[:-1])
def test_left_operands_that_start_at_one_address_are_told_apart(backend):
    device_for(backend)
    a = random(20, 20).half()
    b = random(20, 30).half()
    products = [cpp.gemm.Term(a, b), cpp.gemm.Term(a.T, b)]
    actual = cpp.Cpp(backend.removeprefix("cpp:")).gemm(torch.empty(20, 30), products, torch.float16)
    assert_near(actual, (a.double() + a.double().T) @ b.double(), TOLERANCE[torch.float32])
