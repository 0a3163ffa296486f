import pytest
import torch

import pyfact
from tests import zoo
from tests.cuda.mocked import models
from tests.pool import mixes

NAMES = ["tt", None, "lora", "uniadapter", "tucker", "matrix_batch"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return mixes.save_kinds(zoo.build("vit"), tmp_path_factory.mktemp("adapters"))


@pytest.mark.parametrize("device, int8", [(0, False), (1, False), (1, True)])
def test_a_mixed_batch_runs_fused_on_the_models_device(device, int8, folders, launched):
    backbone = zoo.build("vit")
    pool = pyfact.AdapterPool((pyfact.quantize(backbone) if int8 else backbone).to(device))
    for name, folder in folders.items():
        pool.load(name, folder, check_base=False)
    pixels = zoo.inputs(len(NAMES))[0].to(device)
    assert pool.why_unfused(pixels, adapter_names=NAMES) == {}
    assert pool(pixels, adapter_names=NAMES).logits.device == torch.device("cuda", device)
    assert {"shrink", "expand"} <= models.kernels(launched)
    assert ("int8_gemm" in models.kernels(launched)) == int8
    assert {launch.device for launch in launched} == {device}
