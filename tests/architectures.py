"""Tiny models that no family describes, each with its inputs and a way to read one tensor from its output."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import transformers as hf

import pyfact
from tests import zoo
from tests.zoo import IMAGE, LABELS, SIZE, TEXT

GROUPED = SIZE | TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2}
SEQ2SEQ = {
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 80 for side in ("encoder", "decoder")},
    "d_model": 32,
}
TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "decoder_start_token_id": 1}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 1}
PICTURE_TOKEN = 49


def _draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _ids(batch):
    return torch.randint(3, 40, (batch, 6), generator=torch.Generator().manual_seed(0))


def text(batch):
    return {"input_ids": _ids(batch)}


def pixels(size):
    return lambda batch: {"pixel_values": _draw(batch, 3, size, size)}


def answered(inputs):
    return lambda batch: inputs(batch) | {"decoder_input_ids": _ids(batch)[:, :4]}


def _ids_with_picture(batch, tokens):
    return torch.cat([torch.full((batch, tokens), PICTURE_TOKEN), _ids(batch)], 1)


def _qwen2_vl_inputs(batch):
    ids = _ids_with_picture(batch, 4)
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == PICTURE_TOKEN).int(),
        "pixel_values": _draw(batch * 16, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * batch),
    }


def _llava():
    towers = {"vision_config": hf.CLIPVisionConfig(**SIZE, **IMAGE), "text_config": hf.LlamaConfig(**GROUPED)}
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(**towers, image_token_index=PICTURE_TOKEN))


def _qwen2_vl():
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    config = hf.Qwen2VLConfig(text_config=GROUPED | rope, vision_config=vision, image_token_id=PICTURE_TOKEN)
    return hf.Qwen2VLForConditionalGeneration(config)


def _smolvlm():
    towers = {"vision_config": SIZE | IMAGE, "text_config": hf.LlamaConfig(**GROUPED)}
    return hf.SmolVLMForConditionalGeneration(hf.SmolVLMConfig(**towers, image_token_id=PICTURE_TOKEN, pad_token_id=0))


def _trocr():
    decoder = {name: value for name, value in SEQ2SEQ.items() if "encoder" not in name}
    configs = hf.ViTConfig(**SIZE, **IMAGE), hf.TrOCRConfig(**decoder, **TOKENS, dropout=0.0)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*configs, decoder_start_token_id=1)
    return hf.VisionEncoderDecoderModel(config)


def _whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 32}
    config = hf.WhisperConfig(**SEQ2SEQ, **TOKENS, **sizes, begin_suppress_tokens=None)
    return hf.WhisperForConditionalGeneration(config)


def _sam():
    vision = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 80, "window_size": 2}
    vision |= {"image_size": 16, "patch_size": 4, "output_channels": 16, "num_pos_feats": 8, "global_attn_indexes": [1]}
    prompt = {"hidden_size": 16, "image_size": 16, "patch_size": 4, "mask_input_channels": 4}
    masks = {"hidden_size": 16, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16}
    return hf.SamModel(hf.SamConfig(vision_config=vision, prompt_encoder_config=prompt, mask_decoder_config=masks))


def _segformer():
    stages = {"num_encoder_blocks": 2, "depths": [1, 2], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]}
    stages |= {"patch_sizes": [3, 3], "strides": [2, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(**stages, **LABELS, decoder_hidden_size=16))


def _detr():
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=resnet, **SEQ2SEQ, **LABELS, num_queries=4))


def _upernet():
    swin = hf.SwinConfig(**SWIN, out_indices=[1, 2, 3, 4])
    heads = {"hidden_size": 8, "auxiliary_in_channels": 32, "auxiliary_channels": 8}
    return hf.UperNetForSemanticSegmentation(hf.UperNetConfig(backbone_config=swin, **heads, **LABELS))


def _timm(name, **options):
    def build():
        models = pytest.importorskip("timm").models
        return getattr(models, name)(16, 8, num_classes=3, embed_dim=32, depth=2, num_heads=2, **options)

    return build


def _unnamed_pixels(batch):
    return {"x": _draw(batch, 3, 16, 16)}


class Architecture(NamedTuple):
    build: Callable
    inputs: Callable
    towers: tuple
    heads: tuple = ()
    output: str = "logits"


_QWEN3 = GROUPED | {"head_dim": 16, "tie_word_embeddings": True}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 80, "num_layers": 2, "num_heads": 2}
_DISTILBERT = {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 80}
ALL = {
    "llama": Architecture(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED)), text, ("text",)),
    "qwen3": Architecture(lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**_QWEN3)), text, ("text",)),
    "phi3": Architecture(lambda: hf.Phi3ForCausalLM(hf.Phi3Config(**GROUPED)), text, ("text",)),
    "gemma2": Architecture(lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**_QWEN3)), text, ("text",)),
    "gpt_neox": Architecture(lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZE, **TEXT)), text, ("text",)),
    "gpt2": Architecture(
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, **TEXT)), text, ("text",)
    ),
    "t5": Architecture(
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_T5, **TOKENS)), answered(text), ("text", "decoder")
    ),
    "distilbert": Architecture(
        lambda: hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**_DISTILBERT, **TEXT, **LABELS)),
        text,
        ("text",),
        ("pre_classifier", "classifier"),
    ),
    "xlm_roberta": Architecture(
        lambda: hf.XLMRobertaForSequenceClassification(hf.XLMRobertaConfig(**SIZE, **TEXT, **LABELS)),
        text,
        ("text",),
        ("classifier",),
    ),
    "whisper": Architecture(
        _whisper, answered(lambda batch: {"input_features": _draw(batch, 8, 16)}), ("audio", "decoder")
    ),
    "llava": Architecture(
        _llava, lambda batch: pixels(16)(batch) | {"input_ids": _ids_with_picture(batch, 4)}, ("vision", "text")
    ),
    "qwen2_vl": Architecture(_qwen2_vl, _qwen2_vl_inputs, ("vision", "text")),
    "smolvlm": Architecture(
        _smolvlm,
        lambda batch: {"input_ids": _ids_with_picture(batch, 1), "pixel_values": _draw(batch, 1, 3, 16, 16)},
        ("vision", "text"),
    ),
    "trocr": Architecture(_trocr, answered(pixels(16)), ("vision", "decoder")),
    "dinov3": Architecture(
        lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**SIZE, **IMAGE)), pixels(16), ("vision",), (), "last_hidden_state"
    ),
    "beit": Architecture(
        lambda: hf.BeitForImageClassification(hf.BeitConfig(**SIZE, **IMAGE, **LABELS)),
        pixels(16),
        ("vision",),
        ("classifier",),
    ),
    "timm_beit": Architecture(_timm("Beit", init_values=0.5), _unnamed_pixels, ("vision",), ("head",)),
    "eva02": Architecture(
        _timm("Eva", swiglu_mlp=True, scale_mlp=True, use_rot_pos_emb=True), _unnamed_pixels, ("vision",), ("head",)
    ),
    "videomae": Architecture(
        lambda: hf.VideoMAEForVideoClassification(hf.VideoMAEConfig(**SIZE, **IMAGE, **LABELS, num_frames=4)),
        lambda batch: {"pixel_values": _draw(batch, 4, 3, 16, 16)},
        ("vision",),
        ("fc_norm", "classifier"),
    ),
    "sam": Architecture(
        _sam,
        lambda batch: pixels(16)(batch) | {"input_points": 16 * _draw(batch, 1, 2, 2).sigmoid()},
        ("vision", "decoder"),
        (),
        "pred_masks",
    ),
    "segformer": Architecture(_segformer, pixels(16), ("vision",), ("decode_head",)),
    "detr": Architecture(_detr, pixels(16), ("vision", "decoder"), ("class_labels_classifier", "bbox_predictor")),
    "upernet": Architecture(_upernet, pixels(32), ("vision",), ("decode_head", "auxiliary_head")),
}


def build(name, seed=0):
    torch.manual_seed(seed)
    return zoo.redraw(ALL[name].build(), seed)


def inputs(name, batch=3, dtype=torch.float32):
    return {key: t.to(dtype) if t.is_floating_point() else t for key, t in ALL[name].inputs(batch).items()}


def read(name, output):
    return output if isinstance(output, torch.Tensor) else output[ALL[name].output]


def run(name, model, batch=3):
    dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
    return read(name, model(**inputs(name, batch, dtype)))


def adapted(name, config, seed=1):
    model = build(name)
    torch.manual_seed(seed)
    return zoo.randomize(pyfact.apply(model, config), seed)
