"""Under CUDA's autocast each part gives the dtype that it gives in the stock model."""

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig
from tests import stream_dtypes
from tests.cuda.mocked import models


@pytest.mark.parametrize("weights", stream_dtypes.WEIGHTS)
@pytest.mark.parametrize("name", stream_dtypes.BUILDERS)
def test_the_stream_has_the_stock_models_dtypes(name, weights, launched):
    stream_dtypes.assert_as_stock(name, weights, "cuda")


def test_so_it_has_in_four_bits(launched, tmp_path):
    pytest.importorskip("bitsandbytes")
    four_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = models.pretrained("llama", tmp_path, device_map="cuda", dtype=torch.bfloat16, quantization_config=four_bits)
    pyfact.apply(model, FacTConfig("lora", 4)).train()
    with torch.autocast("cuda", torch.bfloat16):
        assert set(models.outcomes("llama", model)) == {"triton"}
        assert set(stream_dtypes.seen(model, lambda: models.run("llama", model))) == {torch.bfloat16}
