"""A diffusion model's cross-attention has the roles of one, though its name does not say so."""

import pytest
import torch
from safetensors.torch import load_file

import pyfact
from tests.oracle import ROOT, assert_near

diffusers = pytest.importorskip("diffusers")
FOLDER = ROOT / "tests" / "fixtures" / "cross-attention"


def stage(**options):
    """The blocks of one of a UNet's stages."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "in_channels": 4, "norm_num_groups": 2}
    return diffusers.Transformer2DModel(**sizes, num_layers=2, cross_attention_dim=12, **options).eval()


@pytest.mark.parametrize(
    "roles, options, expected",
    [
        (["cross_k", "cross_v"], {}, {"attn2.to_k", "attn2.to_v"}),
        (["cross_q", "cross_o"], {}, {"attn2.to_q", "attn2.to_out.0"}),
        (["k", "o"], {}, {"attn1.to_k", "attn1.to_out.0"}),
        (["k"], {"double_self_attention": True}, {"attn1.to_k", "attn2.to_k"}),
        (["cross_k"], {"only_cross_attention": True}, {"attn1.to_k", "attn2.to_k"}),
    ],
)
def test_roles(roles, options, expected):
    model = pyfact.apply(stage(**options), pyfact.FacTConfig(roles=roles))
    assert {placement.path.split(".", 2)[2] for placement in model.pyfact.placements} == expected


def test_in_version_2_q_and_v_stood_for_both_attentions():
    model, given = stage(), load_file(FOLDER / "expected.safetensors")
    model.load_state_dict(load_file(FOLDER / "backbone.safetensors"))
    with torch.no_grad():
        assert_near(pyfact.load_adapter(model, FOLDER / "v2")(given["x"], given["states"]).sample, given["y"], 2e-5)
