"""A card that the Triton kernels do not serve. It needs a mock of its own, so it is run only by name."""

import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import zoo
from tests.cuda.mocked import models


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("config", [FacTConfig(rank=4, dropout=0.1), UniAdapterConfig(16)], ids=["tt", "uniadapter"])
@pytest.mark.parametrize("name", ["vit", "bert", "llama"])
def test_a_model_trains_on_the_reference(name, config, dtype, launched):
    model = pyfact.apply(models.build(name).to("cuda", dtype), config).train()
    assert set(models.outcomes(name, model)) == {"reference"}
    models.step(name, model)
    assert not launched


def test_triton_by_name_says_why_not():
    model = zoo.adapted("vit", FacTConfig(rank=4)).cuda()
    with pyfact.use_backend("triton"), pytest.raises(pyfact.BackendUnavailable, match="compute capability 8.0"):
        zoo.run(model)
