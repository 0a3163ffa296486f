"""Where rows cannot be told apart for certain, each adapter runs on its own, and every row is still right."""

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig
from pyfact.pool.inputs import Inputs
from pyfact.pool.rows import Place, Rows
from tests import architectures, oracle, zoo
from tests.architectures import GROUPED, PICTURE_TOKEN
from tests.pool.mixes import TOLERANCE, alone, assert_rows, expected_rows, pool_of, save, save_kinds, why_apart
from tests.pool.test_layouts import Encoder

NAMES = ["tt", None, "lora", "tt"]


def check(pool, plain, folders, names, inputs, field="logits"):
    expected = expected_rows(plain, folders, names, lambda model: model(**inputs)[field])
    assert_rows(pool(**inputs, adapter_names=names)[field], expected)
    return why_apart(pool, **inputs, adapter_names=names)


def batches_seen(model):
    """Register it before the pool is made."""
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    return seen


def test_interleaved_samples(tmp_path):
    """Two views of the batch, one after the other, as in contrastive learning."""
    plain = zoo.redraw(Encoder(lambda x: torch.cat([x, -x]), lambda y: sum(y.chunk(2)), True))
    folders, x = save_kinds(plain, tmp_path, ("tt", "lora")), torch.randn(4, 4, 16)
    pool = pool_of(plain, folders)
    assert_rows(pool(x, adapter_names=NAMES), expected_rows(plain, folders, NAMES, lambda model: model(x)))
    assert "encoder.layers.0" in why_apart(pool, x, adapter_names=NAMES)


def test_positions_that_the_batch_shares(tmp_path):
    options = {"relative_attention": True, "pos_att_type": ["c2p"], "share_att_key": True, "max_relative_positions": 2}
    plain = zoo.redraw(hf.DebertaV2ForSequenceClassification(hf.DebertaV2Config(**zoo.SIZE, **zoo.TEXT, **options)))
    folders = save_kinds(plain, tmp_path, ("tt", "lora", "tucker"))
    folders["five"] = save(plain, FacTConfig(), tmp_path / "five", classes=list("vwxyz"))
    seen = batches_seen(plain)
    pool, inputs = pool_of(plain, folders), architectures.text(4)
    assert "deberta.encoder.layer.0" in check(pool, plain, folders, ["tt", None, "five", "tt"], inputs)
    assert not check(pool, plain, folders, ["tucker", None] * 2, inputs)  # which leaves q and k alone

    seen.clear()
    logits, states = pool(**inputs, output_hidden_states=True, return_dict=False, adapter_names=NAMES)
    assert seen[-3:] == [2, 1, 1] and len(seen) == 4  # one attempt, no second experiment, and only each one's rows
    expected = expected_rows(plain, folders, NAMES, lambda m: m(**inputs, output_hidden_states=True).hidden_states[-1])
    assert_rows(states[-1], expected)

    output = pool(**inputs, labels=torch.tensor([0, 1, 1, 0]), adapter_names=NAMES)
    assert torch.equal(output.logits, logits) and "withheld" in repr(output)
    with pytest.raises(pyfact.MixError, match="loss has no row for each sample"):
        output.loss.item()


def test_swin_v2(tmp_path):
    sizes = {"image_size": 16, "embed_dim": 8, "depths": [2], "num_heads": [1], "window_size": 2}
    plain = zoo.redraw(hf.Swinv2ForImageClassification(hf.Swinv2Config(**sizes)))
    folders = save_kinds(plain, tmp_path, ("tt", "lora"))
    check(pool_of(plain, folders), plain, folders, NAMES, architectures.pixels(16)(4))


def test_one_tensor_for_the_whole_batch(tmp_path):
    plain, (pixels, ids, _) = zoo.build("clip"), zoo.inputs(2)
    folders = {"warm": save(plain, FacTConfig(towers=["vision"], head=["logit_scale"]), tmp_path)}
    pool, inputs = pool_of(plain, folders), {"pixel_values": pixels, "input_ids": ids}
    assert not check(pool, plain, folders, ["warm"] * 2, inputs, "logits_per_image")
    assert "logit_scale" in check(pool, plain, folders, ["warm", None], inputs, "logits_per_image")


@pytest.mark.parametrize("texts", [3, 6])
def test_clip_scores_each_image_against_texts_with_its_adapter(texts, tmp_path):
    plain = zoo.build("clip")
    configs = {"images": FacTConfig(towers=["vision"]), "both": FacTConfig()}
    folders = {name: save(plain, config, tmp_path / name) for name, config in configs.items()}
    pool, inputs = pool_of(plain, folders), {"pixel_values": zoo.inputs(3)[0], "input_ids": zoo.inputs(texts)[1]}
    assert not check(pool, plain, folders, ["images", None, "images"], inputs, "logits_per_image")
    assert "text_model" in check(pool, plain, folders, ["both", None, "images"], inputs, "logits_per_image")
    output = pool(**inputs, adapter_names=["both", None, "images"])
    assert torch.equal(output.logits_per_text, output.logits_per_image.T)
    if texts == 6:
        assert check(pool, plain, folders, ["both", None] * 3, inputs, "logits_per_text")


def llava_next():
    towers = {"vision_config": hf.CLIPVisionConfig(**zoo.SIZE, image_size=16, patch_size=4)}
    towers["text_config"] = hf.LlamaConfig(**GROUPED | {"max_position_embeddings": 128})
    grids = [[16, 32], [32, 32]]
    config = hf.LlavaNextConfig(**towers, image_token_index=PICTURE_TOKEN, image_grid_pinpoints=grids)
    return zoo.redraw(hf.LlavaNextForConditionalGeneration(config))


def tiled(*sizes):
    """16 x 32 has 3 tiles and 33 x 64 has 5, and both have 52 tokens."""
    ids = torch.cat([torch.full((len(sizes), 52), PICTURE_TOKEN), architectures.text(len(sizes))["input_ids"]], 1)
    return {"input_ids": ids, "pixel_values": torch.randn(len(sizes), 5, 3, 16, 16), "image_sizes": torch.tensor(sizes)}


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    plain = llava_next()
    folders = save_kinds(plain, tmp_path_factory.mktemp("adapters"), ("tt", "lora"))
    return pool_of(plain, folders), plain, folders


def test_a_layout_of_tiles_holds_for_no_other_batch(tiles):
    names = ["tt", "lora"]
    assert not check(*tiles, names, tiled([16, 32], [16, 32]))
    assert "image_sizes" in check(*tiles, names, tiled([16, 32], [33, 64]))


def test_blank_pictures_that_a_tower_keeps_are_not_counted_as_others():
    ids = torch.tensor([[PICTURE_TOKEN], [PICTURE_TOKEN], [3], [3]])
    inputs = Inputs(llava_next(), "__call__", (), {"input_ids": ids, "pixel_values": torch.zeros(4, 1, 3, 16, 16)})
    rows, place = Rows(4, inputs), Place("tower", sees_media=True)
    assert rows.layout(place, (2, 17, 32)).counts == (1, 1, 0, 0)
    with pytest.raises(pyfact.MixError, match="blank pictures"):
        rows.layout(place, (4, 17, 32))


def test_features_of_pictures_without_a_text(tiles):
    (pool, plain, folders), inputs = tiles, tiled([16, 32], [33, 64])
    del inputs["input_ids"]
    names = ["tt", "lora"]
    expected = expected_rows(plain, folders, names, lambda model: model.get_image_features(**inputs).pooler_output)
    features = pool.call("get_image_features", **inputs, adapter_names=names)
    assert_rows(torch.stack(features.pooler_output), expected)
    with pytest.raises(pyfact.MixError, match="last_hidden_state"):  # which has a row for each tile
        features.last_hidden_state[0]


@pytest.mark.parametrize("make_cache", [hf.DynamicCache, lambda config: hf.StaticCache(config, 64)])
def test_the_callers_cache_gets_each_adapters_rows(tiles, make_cache):
    (pool, plain, folders), inputs = tiles, tiled([16, 32], [33, 64])
    names, cache = ["tt", "lora"], make_cache(config=plain.config)
    expected = expected_rows(plain, folders, names, lambda model: model(**inputs).logits[:, -1])
    ids = inputs.pop("input_ids")
    pool(input_ids=ids[:, :-2], **inputs, past_key_values=cache, adapter_names=names)
    for step in (ids[:, -2:-1], ids[:, -1:]):
        logits = pool(input_ids=step, past_key_values=cache, adapter_names=names).logits
    assert_rows(logits[:, 0], expected)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_experts": 2}
    layers = {f"num_{kind}layers": 2 for kind in ("", "decoder_")}
    layers |= {f"num_sparse_{side}_layers": 1 for side in ("encoder", "decoder")}
    config = hf.SwitchTransformersConfig(**sizes, **layers, **architectures.TOKENS)
    plain = zoo.redraw(hf.SwitchTransformersForConditionalGeneration(config))
    folders = save_kinds(plain, tmp_path_factory.mktemp("adapters"), ("tt", "lora"))
    return pool_of(plain, folders), plain, folders


def test_routed_experts(experts):
    assert "a router picks" in check(*experts, NAMES, architectures.answered(architectures.text)(4))


def assert_same_tokens(mixed, expected):
    for row, own in zip(mixed.tolist(), expected, strict=True):
        own = own.tolist()
        length = max(len(row), len(own))
        assert row + [0] * (length - len(row)) == own + [0] * (length - len(own))


class Recorder(list):
    put = list.append

    def end(self):
        self.append("end")


class StopAtOnce(hf.StoppingCriteria):
    """Ends the runs whose second sample has drawn this token."""

    def __init__(self, token):
        self.token = token

    def __call__(self, input_ids, scores):
        return (input_ids[1, -1] == self.token).expand(len(input_ids))


def test_runs_of_unequal_lengths_are_padded_and_streamed_once(experts):
    (pool, plain, folders), streamer = experts, Recorder()
    options = architectures.text(4) | {"max_new_tokens": 4, "suppress_tokens": [0]}
    options["stopping_criteria"] = [StopAtOnce(plain.generate(**options)[1, 1])]
    expected = expected_rows(plain, folders, NAMES, lambda model: model.generate(**options))
    assert len({len(row) for row in expected}) > 1
    mixed = pool.generate(**options, streamer=streamer, adapter_names=NAMES)
    assert_same_tokens(mixed, expected)
    assert streamer.pop() == "end" and torch.equal(torch.column_stack(streamer), mixed)


@pytest.mark.parametrize("beams", [1, 3])
def test_beams_and_scores(experts, beams):
    pool, plain, folders = experts
    options = architectures.text(4) | {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": beams}
    options |= {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    mixed = pool.generate(**options, adapter_names=NAMES)
    for row, name in enumerate(NAMES):
        own = alone(plain, folders.get(name)).generate(**options)
        assert torch.equal(mixed.sequences[row], own.sequences[row])
        oracle.assert_near(*(torch.stack(o.logits).view(3, 4, -1)[:, row] for o in (mixed, own)), TOLERANCE)
        assert beams == 1 or torch.equal(mixed.beam_indices[row], own.beam_indices[row])


def test_samples_follow_the_seed(experts):
    drawn, options = [], {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 4}
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        drawn.append(experts[0].generate(**architectures.text(4), **options, adapter_names=NAMES).tolist())
    assert len(drawn[0]) == 8 and drawn[0] == drawn[1] != drawn[2]


def test_whisper_drops_the_samples_that_have_ended(tmp_path):
    plain = architectures.build("whisper")
    plain.generation_config.no_timestamps_token_id = 48
    folders = save_kinds(plain, tmp_path, ("tt", "lora"))
    options = {"input_features": torch.randn(4, 8, 64), "attention_mask": torch.ones(4, 64).long(), "max_new_tokens": 3}
    options["attention_mask"][:2, 16:] = 0
    expected = expected_rows(plain, folders, NAMES, lambda model: model.generate(**options))
    assert_same_tokens(pool_of(plain, folders).generate(**options, adapter_names=NAMES), expected)


def test_an_ordinary_batch_runs_once_and_streams_once(tmp_path):
    plain = architectures.build("llama")
    folders, seen = save_kinds(plain, tmp_path, ("tt", "lora")), batches_seen(plain)
    pool, streamer = pool_of(plain, folders), Recorder()
    ids = architectures.text(4)["input_ids"]
    pool(ids, adapter_names=NAMES)
    assert seen == [4]
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "adapter_names": NAMES}
    tokens = pool.generate(ids[:, :4], streamer=streamer, **options)  # as many tokens as samples, which is a doubt
    assert streamer.pop() == "end" and torch.equal(torch.column_stack(streamer), tokens)
    pool.generate(ids, num_beams=2, **options)
    seen.clear()
    pool.generate(ids[:, :5], attention_mask=torch.ones(4, 5).triu().long(), num_beams=3, **options)
    assert seen == [12, 12]
