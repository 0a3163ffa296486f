import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig, VideoBlip
from tests import oracle, zoo
from tests.oracle import assert_near

CONFIGS = [UniAdapterConfig(4, scale=0.5, kv_rank=2, bias=True), FacTConfig(rank=2)]
MASK = torch.tensor([[True, False, True, False], [True] * 4, [True, True, True, False]])


def clips():
    return torch.randn(3, 4, 3, 16, 16, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize("config", CONFIGS)
def test_an_image_is_a_clip_of_one_frame(config):
    pixels, ids, mask = zoo.inputs()
    model = zoo.adapted("blip_retrieval", config)
    stock = model(ids, pixels, attention_mask=mask).itm_score
    assert_near(VideoBlip(model)(pixels, ids, mask).logits, stock, 1e-5)
    assert torch.equal(model(ids, pixels, attention_mask=mask).itm_score, stock)
    equal_frames = pixels[:, None].expand(-1, 8, -1, -1, -1)
    assert_near(VideoBlip(model)(equal_frames, ids, mask).logits, stock, 1e-5)

    model, answers = zoo.adapted("blip_vqa", config), torch.tensor([[1, 7, 9, 2]] * 2)
    video, stock = VideoBlip(model), {"input_ids": ids[1:], "pixel_values": pixels[1:]}
    assert_near(video(**stock, labels=answers).loss, model(**stock, labels=answers).loss, 1e-5)
    assert torch.equal(video.generate(**stock, max_new_tokens=4), model.generate(**stock, max_new_tokens=4))


def test_the_papers_form():
    model, (_, ids, mask) = zoo.adapted("blip_retrieval", CONFIGS[0]), zoo.inputs()
    output = VideoBlip(model, scores="dot", normalize="sum", temperature=8.0)(clips(), ids, mask)
    frames = model.vision_model(clips().flatten(0, 1))[0].unflatten(0, (3, 4))
    joined, weights = oracle.pfa(frames, model.text_encoder(ids, mask)[0][:, 0], temperature=8.0)
    assert_near(output.frame_weights, weights, 1e-5)
    assert_near(output.last_hidden_state, model.text_encoder(ids, mask, encoder_hidden_states=joined)[0], 1e-5)


@pytest.mark.parametrize("config", CONFIGS)
def test_padded_equals_unpadded(config):
    video, (_, ids, mask) = VideoBlip(zoo.adapted("blip_vqa", config), temperature=0.1), zoo.inputs()
    pixels, answers = clips().masked_fill(~MASK[..., None, None, None], torch.nan), torch.tensor([[1, 7, 2, 0]] * 3)
    padded, alone = (pixels, ids, mask, MASK), (pixels[:1, MASK[0]], ids[:1, :4])
    many, one = video(*padded, labels=answers), video(*alone, labels=answers[:1, :3])
    assert_near(many.logits[:1, :2], one.logits, 1e-5)
    assert_near(many.frame_weights[:1, MASK[0]], one.frame_weights, 1e-5)
    assert all(grad.isfinite().all() for grad in zoo.gradients(video, many.loss).values())
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    many, one = (torch.stack(video.generate(*given, **options).logits) for given in (padded, alone))
    assert_near(many[:, :1], one, 1e-5)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    "options", [{"temperature": 0.1}, {"scores": "dot", "normalize": "sum"}, {"scores": "uniform"}]
)
@pytest.mark.parametrize("frame_mask", [None, MASK[:1]])
def test_folded_scoring_equals_unfolded(frame_mask, options, config):
    video, (_, ids, mask) = VideoBlip(zoo.adapted("blip_retrieval", config).double(), **options), zoo.inputs(5)
    results = []
    for fold in (True, False):
        frames = video.encode_frames(clips()[:1].double(), frame_mask)
        output = video.score_captions(frames, ids, mask, frame_mask, fold=fold)
        results.append((output, zoo.gradients(video, output.logits)))
    for part in ("logits", "last_hidden_state", "frame_weights"):
        assert_near(getattr(results[0][0], part), getattr(results[1][0], part), 1e-12)
    for name, grad in results[1][1].items():  # a key's bias cancels in the softmax, so its gradient is rounding
        torch.testing.assert_close(results[0][1][name], grad, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    video, (_, ids, mask) = VideoBlip(zoo.adapted("blip_vqa", UniAdapterConfig(4))).train(), zoo.inputs()
    expected = zoo.gradients(video, video(clips(), ids, mask, MASK, labels=ids).loss)
    video.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    zoo.assert_same_gradients(zoo.gradients(video, video(clips(), ids, mask, MASK, labels=ids).loss), expected)


def test_bad_input():
    video, (_, ids, mask) = VideoBlip(zoo.build("blip_retrieval")), zoo.inputs()
    for call, message in [
        (lambda: video(clips().transpose(1, 2), ids), "pixel_values must have shape"),
        (lambda: video(clips(), ids[:2]), r"input_ids must have shape \[3, tokens\]"),
        (lambda: video(clips(), ids, mask[:, :2]), "attention mask"),
        (lambda: video(clips(), ids, mask, MASK[:, :2]), r"frame_mask must have shape \[3, 4\]"),
        (lambda: video(clips(), ids, mask, MASK.float()), "bool tensor"),
        (lambda: video.score_captions(torch.zeros(2, 4, 5, 32), ids), "one encoded clip"),
        (lambda: video.generate(clips(), ids), "no decoder"),
        (lambda: pyfact.VideoBlip(zoo.build("blip_captioning")), "BlipForQuestionAnswering or"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
