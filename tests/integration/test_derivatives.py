"""Forward-mode tangents and batched gradients, which the kernels leave to plain PyTorch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import architectures, zoo
from tests.oracle import assert_near

CONFIGS = {"tt": FacTConfig(rank=4), "lora": FacTConfig("lora", 3), "uniadapter": UniAdapterConfig(4)}
OPS = {
    "tt_linear": [(3, 8), (8, 8), (8,), (8, 2), (1, 1, 2, 2), (8, 2)],
    "tucker_linear": [(3, 8), (8, 8), (8,), (8, 2), (2, 2, 2), (8, 2), (1, 1, 2)],
    "matrix_batch_linear": [(3, 8), (8, 8), (8,), (1, 1, 8, 2), (1, 1, 8, 2)],
    "tt_weight": [(8, 8), (8, 2), (1, 1, 2, 2), (8, 2)],
    "tucker_weight": [(8, 8), (8, 2), (2, 2, 2), (8, 2), (1, 1, 2)],
    "uniadapter": [(3, 8), (2, 8), (8, 2)],
    "pfa": [(2, 3, 2, 4), (2, 4)],
}


def op_from(module, name):
    op = getattr(module, name)
    return (lambda x, down, up: op(x, down, [up])) if name == "uniadapter" else op


def tangent(function, inputs, directions):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, directions))).tangent


@pytest.mark.parametrize("name", OPS)
def test_ops(name):
    inputs = tuple(torch.randn(shape) for shape in OPS[name])
    op = op_from(pyfact.ops, name)
    expected = jacobian(op_from(pyfact.reference, name), tuple(x.double() for x in inputs))
    for strategy in ("reverse-mode", "forward-mode"):
        for found, exact in zip(jacobian(op, inputs, vectorize=True, strategy=strategy), expected, strict=True):
            assert_near(found, exact, 1e-5)
    directions = [torch.randn_like(x) for x in inputs]
    slope = sum(torch.tensordot(part, v.double(), v.dim()) for part, v in zip(expected, directions, strict=True))
    with torch.no_grad():
        assert_near(tangent(op, inputs, directions), slope, 1e-5)


def model_case(name, method):
    """A function of one tensor, and that tensor."""
    if name == "vit":
        model = zoo.adapted(name, CONFIGS[method])
        return lambda pixels: model(pixels).logits, zoo.inputs(1)[0]
    model = architectures.adapted("llama", CONFIGS[method])
    tokens = torch.randn(1, 1 if name == "one token" else 3, 32)
    return lambda x: model(inputs_embeds=x).logits[:, -1, :4], tokens


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("name", ["vit", "llama", "one token"])
def test_models(name, method):
    function, x = model_case(name, method)
    direction = torch.randn_like(x)
    expected = jacobian(function, x)  # row by row, on the kernels
    assert_near(jacobian(function, x, vectorize=True), expected, 1e-4)
    for records in (False, True):
        with torch.set_grad_enabled(records), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            assert_near(tangent(function, [x], [direction]), torch.tensordot(expected, direction, x.dim()), 1e-4)


@pytest.mark.parametrize("method", ["tt", "uniadapter"])
def test_transforms_of_a_backward_pass_whose_forward_pass_was_fused(method):
    function, x = model_case("vit", method)
    y = function(x.requires_grad_())

    def pull_back(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    rows = torch.randn(2, *y.shape)
    expected = torch.stack([pull_back(row) for row in rows])
    assert_near(torch.vmap(pull_back)(rows), expected, 1e-4)
    assert_near(tangent(pull_back, rows[:1], rows[1:]), expected[1], 1e-4)


@pytest.mark.parametrize("records", [False, True])
def test_a_torchao_weight_passes_tangents(records):
    quantization = pytest.importorskip("torchao.quantization")
    layer = pyfact.nn.FacTLinear(32, 32, bias=False)
    for factor in layer.parameters():
        factor.data.normal_(std=0.2)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    x, direction = torch.randn(2, 3, 32)
    with torch.set_grad_enabled(records):
        assert_near(tangent(layer, [x.requires_grad_(records)], [direction]), layer(direction), 1e-5)
