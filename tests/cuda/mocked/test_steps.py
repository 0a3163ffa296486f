import torch

from pyfact import FacTConfig
from tests import zoo


def test_a_model_is_fused_on_triton(launched):
    model = zoo.adapted("vit", FacTConfig(rank=4)).to("cuda", torch.bfloat16).train()
    assert {(block.backend, block.reason) for block in zoo.explain(model).blocks} == {("triton", None)}
    zoo.run(model).sum().backward()
    assert "gradients" in {launch.kernel for launch in launched}
