"""Row i of a mixed batch is what the model gives with adapter i alone, on every kind of model."""

import functools

import pytest
import torch

from tests import architectures, zoo
from tests.pool.mixes import assert_rows, expected_rows, pool_of, save_kinds, why_apart

# Each model gets one of these mixes, by the length of its name.
MIXES = ["tt", None, "uniadapter", "lora", "tt"], ["matrix_batch", "uniadapter", "tt", None, "uniadapter"]
BATCH = 5


def check(name, plain, root, inputs, read):
    names = MIXES[len(name) % 2]
    folders = save_kinds(plain, root, dict.fromkeys(filter(None, names)))
    expected = expected_rows(plain, folders, names, lambda model: read(model(**inputs)))
    pool = pool_of(plain, folders)
    assert_rows(read(pool(**inputs, adapter_names=names)), expected)
    scores_pairs = name in ("clip", "siglip")
    assert bool(why_apart(pool, **inputs, adapter_names=names)) == scores_pairs


@pytest.mark.slow_unless(name=["llama", "phi3", "gpt2", "t5", "whisper", "llava", "timm_beit", "sam"])
@pytest.mark.filterwarnings("ignore:UniAdapter has no place")
@pytest.mark.parametrize("name", architectures.ALL)
def test_architectures(name, tmp_path):
    plain, read = architectures.build(name), functools.partial(architectures.read, name)
    check(name, plain, tmp_path, architectures.inputs(name, BATCH), read)


def zoo_call(name, batch):
    pixels, ids, mask = zoo.inputs(batch)
    text = {"input_ids": ids, "attention_mask": mask}
    if name in ("bert", "roberta"):
        return text, lambda output: output.logits
    if name in ("clip", "siglip"):
        return text | {"pixel_values": pixels}, lambda output: torch.cat([output.image_embeds, output.text_embeds], 1)
    if name.startswith("blip"):
        return text | {"pixel_values": pixels}, lambda output: output["itm_score" if "retrieval" in name else "logits"]
    if name.startswith(("timm", "torchvision")):
        return {"x": pixels}, lambda output: output
    return {"pixel_values": pixels}, lambda output: output.logits


@pytest.mark.slow_unless(name=["dinov2_swiglu", "swin", "clip", "bert", "blip_retrieval", "torchvision_vit"])
@pytest.mark.parametrize("name", [name for name in zoo.BUILDERS if name != "blip_vqa"])
def test_families(name, tmp_path):
    check(name, zoo.build(name), tmp_path, *zoo_call(name, BATCH))
