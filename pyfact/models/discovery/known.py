"""The families that come with the package. Where a library has two layouts of a block, both are listed."""

from dataclasses import replace

from .family import FAMILIES, Family
from .layouts import INLINE_SILU, OwnAttention, PreNorm

QKV = ("q", "k", "v")
Linears = dict[str, str | tuple[str, ...]]

MLP: Linears = {"mlp.fc1": "up", "mlp.fc2": "down"}


def _hf(model: str, block: str, file: str = "") -> str:
    return f"transformers.models.{model}.modeling_{file or model}.{block}"


def _projections(attention: str, output: str = "o_proj") -> Linears:
    return {**{f"{attention}.{role}_proj": role for role in QKV}, f"{attention}.{output}": "o"}


def _bert_attention(attention: str, inner: str = "self", prefix: str = "") -> Linears:
    linears = {f"{inner}.query": "q", f"{inner}.key": "k", f"{inner}.value": "v", "output.dense": "o"}
    return {f"{attention}.{path}": prefix + role for path, role in linears.items()}


_VIT_LAYOUT = PreNorm(
    "layernorm_before",
    "attention",
    "layernorm_after",
    after_attention=("dropout",),
    after_mlp=("dropout",),
    heads="attention.num_attention_heads",
    attention_scale="attention.scaling",
    attention_dropout="attention.attention_dropout",
    activation="mlp.activation_fn",
    convention="transformers",
)
VIT = Family(
    "vit",
    _hf("vit", "ViTLayer"),
    _projections("attention") | MLP,
    embeddings="embeddings",
    layout=_VIT_LAYOUT,
    readers={_hf("vit", "ViTForImageClassification"): 1},
)
DEIT = replace(
    VIT,
    name="deit",
    block=_hf("deit", "DeiTLayer"),
    heads=("classifier", "cls_classifier", "distillation_classifier"),
    readers={_hf("deit", "DeiTForImageClassification"): 1, _hf("deit", "DeiTForImageClassificationWithTeacher"): 2},
)
SWIN = replace(
    VIT, name="swin", block=_hf("swin", "SwinLayer"), layout=OwnAttention("mlp", "mlp.activation_fn"), readers={}
)

_DINOV2_LAYOUT = replace(
    _VIT_LAYOUT,
    norm1="norm1",
    norm2="norm2",
    after_attention=("layer_scale1", "drop_path"),
    after_mlp=("layer_scale2", "drop_path"),
)
_DINOV2_LAYOUT_5_17 = replace(
    _DINOV2_LAYOUT,
    heads="attention.attention.num_attention_heads",
    attention_scale="attention.attention.scaling",
    attention_dropout="attention.attention.dropout_prob",
    activation="mlp.activation",
    attention_tail=("attention.output.dropout",),
    convention="plain",
    projection_order="kvq",
)
_DINOV2_MLPS: list[tuple[Linears, str | None]] = [  # with the activation, if it is not the layout's
    (MLP, None),
    ({"mlp.gate_proj": "gate", "mlp.up_proj": "up", "mlp.down_proj": "down"}, "mlp.act_fn"),
    ({"mlp.weights_in": ("gate", "up"), "mlp.weights_out": "down"}, INLINE_SILU),
]
DINOV2 = [
    replace(
        VIT,
        name="dinov2",
        block=_hf("dinov2", "Dinov2Layer"),
        linears={**attention, **mlp},
        layout=replace(layout, activation=activation or layout.activation),
        readers={},
    )
    for attention, layout in (
        (_projections("attention"), _DINOV2_LAYOUT),
        (_bert_attention("attention", "attention"), _DINOV2_LAYOUT_5_17),
    )
    for mlp, activation in _DINOV2_MLPS
]

_CLIP_LAYOUT = PreNorm(
    "layer_norm1",
    "self_attn",
    "layer_norm2",
    heads="self_attn.num_heads",
    attention_scale="self_attn.scale",
    attention_dropout="self_attn.dropout",
    activation="mlp.activation_fn",
    convention="transformers",
)
CLIP = Family(
    "clip",
    _hf("clip", "CLIPEncoderLayer"),
    _projections("self_attn", "out_proj") | MLP,
    towers={"CLIPText": "text"},
    heads=("classifier",),
    embeddings="embeddings",
    layout=_CLIP_LAYOUT,
)
SIGLIP = replace(CLIP, name="siglip", block=_hf("siglip", "SiglipEncoderLayer"), towers={"SiglipText": "text"})

BERT = Family(
    "bert",
    _hf("bert", "BertLayer"),
    _bert_attention("attention")
    | _bert_attention("crossattention", prefix="cross_")
    | {"intermediate.dense": "up", "output.dense": "down"},
    tower="text",
    heads=("classifier", "qa_outputs"),
    embeddings="embeddings",
    layout="bert",
    readers={_hf("bert", "BertForSequenceClassification"): 1},
)
ROBERTA = replace(BERT, name="roberta", block=_hf("roberta", "RobertaLayer"), readers={})

BLIP_VISION = Family(
    "blip",
    _hf("blip", "BlipEncoderLayer"),
    {"self_attn.qkv": QKV, "self_attn.projection": "o", **MLP},
    heads=("itm_head",),
    embeddings="embeddings",
    layout=replace(_CLIP_LAYOUT, attention_dropout="self_attn.dropout.p", convention="explicit"),
)
BLIP_TEXT = replace(
    BERT,
    name="blip",
    block=_hf("blip", "BlipTextLayer", "blip_text"),
    towers={"BlipTextLMHeadModel": "decoder"},
    heads=("itm_head",),
    embeddings="embeddings.word_embeddings",
    layout="blip",
    readers={},
)

TIMM_VIT = Family(
    "timm_vit",
    "timm.models.vision_transformer.Block",
    {"attn.qkv": QKV, "attn.proj": "o", **MLP},
    heads=("head", "head_dist"),
    embeddings="patch_embed",
    layout=PreNorm(
        "norm1",
        "attn",
        "norm2",
        after_attention=("ls1", "drop_path1"),
        after_mlp=("ls2", "drop_path2"),
        heads="attn.num_heads",
        attention_scale="attn.scale",
        attention_dropout="attn.attn_drop.p",
        activation="mlp.act",
        head_norms=("attn.q_norm", "attn.k_norm"),
        inside_attention=("attn.norm",),
        attention_tail=("attn.proj_drop",),
        inside_mlp=("mlp.drop1", "mlp.norm"),
        mlp_tail=("mlp.drop2",),
        convention="timm",
    ),
)
TIMM_SWIN = replace(
    TIMM_VIT,
    name="timm_swin",
    block="timm.models.swin_transformer.SwinTransformerBlock",
    layout=OwnAttention("mlp", "mlp.act", ("mlp.drop1", "mlp.norm"), ("mlp.drop2",)),
)

TORCHVISION_VIT = Family(
    "torchvision_vit",
    "torchvision.models.vision_transformer.EncoderBlock",
    {"self_attention": QKV, "self_attention.out_proj": "o", "mlp.0": "up", "mlp.3": "down"},
    heads=("heads",),
    embeddings="conv_proj",
    layout=PreNorm(
        "ln_1",
        "self_attention",
        "ln_2",
        after_attention=("dropout",),
        heads="self_attention.num_heads",
        attention_dropout="self_attention.dropout",
        activation="mlp.1",
        inside_mlp=("mlp.2",),
        mlp_tail=("mlp.4",),
    ),
)

FAMILIES += [VIT, DEIT, SWIN, *DINOV2, CLIP, SIGLIP, BERT, ROBERTA, BLIP_VISION, BLIP_TEXT]
FAMILIES += [TIMM_VIT, TIMM_SWIN, TORCHVISION_VIT]
