"""Format versions 1 and 2 do not say where their tensors go, so the names that discovery gives must not drift.

The pins are those of commit 4e54c70. If a change to discovery moves one, teach `migrate.py` the old name first.
"""

import json
import warnings
import zlib

import pytest
import torch
import transformers as hf

from pyfact.models.discovery.family import find_blocks
from tests.oracle import ROOT

PINS = ROOT / "tests" / "fixtures" / "pinned_keys.json"
DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth")
PARTS = 8


def shallow(config):
    for name in DEPTHS:
        own = config.attribute_map.get(name, name)
        if type(vars(config).get(own)) is int:
            setattr(config, own, min(vars(config)[own], 4))
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), hf.PreTrainedConfig):
            shallow(inner)
    return config


def digest_of_keys(kind):
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = hf.AutoModel.from_config(shallow(hf.AutoConfig.for_model(kind)))
    keys = [
        (block.tower, block.stage, block.layer, block.width, block.path, linear.path, linear.name, s.name, s.width)
        for block in find_blocks(model)
        for linear in block.linears
        for s in linear.segments
    ]
    return f"{zlib.crc32(json.dumps(keys).encode()):08x}"


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_swept_architecture_keeps_its_keys(part):
    pins = json.loads(PINS.read_bytes())
    if pins["transformers"] != hf.__version__:
        pytest.skip(f"the pins are for transformers {pins['transformers']}")
    expected = dict(list(pins["keys"].items())[part::PARTS])
    assert {kind: digest_of_keys(kind) for kind in expected} == expected
