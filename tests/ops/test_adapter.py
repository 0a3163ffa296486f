import pytest
import torch

from pyfact import ops, reference
from tests import oracle
from tests.oracle import BACKENDS, CPU_LEVELS, adapter_inputs, compare, with_named_ups

pytestmark = pytest.mark.usefixtures("poisoned")

uniadapter = with_named_ups(ops.uniadapter)


@pytest.mark.parametrize("backend", ["reference", *CPU_LEVELS, "triton"])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize(
    "shape, residual",
    [
        (((3, 13), 37, 5, 2), True),
        (((70,), 50, 1, 1), False),
        (((9,), 41, 70, 3), "tensor"),
        (((3,), 20, 1024, 1), True),
        (((), 16, 100, 1, False), False),
        (((0,), 16, 4), True),
    ],
)
@pytest.mark.slow_if(backend=["triton"], activation=["relu"])
def test_awkward_shapes(shape, residual, activation, backend):
    inputs = adapter_inputs(*shape, residual=residual == "tensor")
    options = {} if residual == "tensor" else {"residual": residual}
    compare(uniadapter, oracle.adapter, inputs, backend, scale=0.6, activation=activation, **options)


@pytest.mark.parametrize("bottleneck", [128, 512])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["reference", *CPU_LEVELS])
@pytest.mark.slow_if(bottleneck=[512])
@pytest.mark.slow_if(dtype=[torch.float16])
def test_blip_shapes_on_cpu(backend, dtype, bottleneck, threads):
    inputs = adapter_inputs((130,), 768, bottleneck)
    compare(uniadapter, oracle.adapter, inputs, backend, dtype, scale=0.6, activation="gelu")


@pytest.mark.parametrize("bottleneck", [128, 512])
@pytest.mark.parametrize(
    "backend, dtype",
    [("reference", torch.float32), ("cpp", torch.float32), ("triton", torch.float16), ("triton", torch.bfloat16)],
)
@pytest.mark.slow
def test_blip_shapes(backend, dtype, bottleneck):
    compare(uniadapter, oracle.adapter, adapter_inputs((130,), 768, bottleneck), backend, dtype, scale=0.6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bottleneck", [6, 70])
@pytest.mark.parametrize("trained", ["x", "down", "up1", "down_bias", "up_bias", "residual"])
@pytest.mark.slow_if(backend=["triton"], bottleneck=[70])
def test_one_gradient_at_a_time(trained, bottleneck, backend):
    inputs = adapter_inputs((9,), 20, bottleneck, residual=True)
    compare(uniadapter, oracle.adapter, inputs, backend, frozen=set(inputs) - {trained})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bottleneck", [6, 70])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_inference(activation, bottleneck, backend):
    inputs = adapter_inputs((9,), 20, bottleneck)
    with torch.no_grad():
        compare(uniadapter, oracle.adapter, inputs, backend, frozen=set(inputs), activation=activation)


@pytest.mark.parametrize("residual", [True, False])
def test_eager_twin(residual):
    twin = with_named_ups(lambda *args, backend, **options: reference.uniadapter(*args, **options))
    compare(twin, oracle.adapter, adapter_inputs((3, 5), 37, 5), "reference", torch.float64, residual=residual)
