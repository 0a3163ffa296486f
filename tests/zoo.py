"""Tiny random models of every family, with inputs, and dense updates merged into them by hand."""

import copy
from dataclasses import dataclass

import pytest
import torch
import transformers as hf

import pyfact
from tests import oracle

SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 80}
IMAGE = {"image_size": 16, "patch_size": 8}
TEXT = {"vocab_size": 50, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LABELS = {"id2label": {0: "cat", 1: "dog", 2: "émeu"}}
DINOV2 = {name: value for name, value in SIZE.items() if name != "intermediate_size"} | IMAGE | LABELS


def blip_config(vision_width=32):
    text = SIZE | TEXT | {"sep_token_id": 2, "label_smoothing": 0.0}
    vision = SIZE | IMAGE | {"hidden_size": vision_width, "initializer_range": 0.02}
    return hf.BlipConfig(text_config=text, vision_config=vision, image_text_hidden_size=12)


def timm_vit(**options):
    timm = pytest.importorskip("timm")
    return timm.models.VisionTransformer(16, 8, num_classes=3, embed_dim=32, depth=2, num_heads=2, **options)


def timm_swin():
    timm = pytest.importorskip("timm")
    stages = {"depths": (1, 2), "num_heads": (2, 2), "window_size": 2, "drop_path_rate": 0.0}
    return timm.models.SwinTransformer(16, 2, num_classes=3, embed_dim=16, **stages)


def torchvision_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(16, 8, num_layers=2, num_heads=2, hidden_dim=32, mlp_dim=80, num_classes=3)


SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [1, 2], "num_heads": [2, 2], "window_size": 2}
TWO_TOWERS = {"text_config": SIZE | TEXT | {"hidden_size": 24}, "vision_config": SIZE | IMAGE}
BUILDERS = {
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZE, **IMAGE, **LABELS)),
    "deit": lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**SIZE, **IMAGE, **LABELS)),
    "dinov2": lambda: hf.Dinov2ForImageClassification(hf.Dinov2Config(**DINOV2, layerscale_value=0.7)),
    "dinov2_swiglu": lambda: hf.Dinov2ForImageClassification(hf.Dinov2Config(**DINOV2, use_swiglu_ffn=True)),
    "swin": lambda: hf.SwinForImageClassification(hf.SwinConfig(**SWIN, **LABELS, drop_path_rate=0.0)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(**TWO_TOWERS, projection_dim=8)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(text_config=SIZE | TEXT, vision_config=SIZE | IMAGE)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZE, **TEXT, **NO_DROPOUT, **LABELS)),
    "roberta": lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**SIZE, **TEXT, **NO_DROPOUT, **LABELS)),
    "blip_vqa": lambda: hf.BlipForQuestionAnswering(blip_config()),
    "blip_retrieval": lambda: hf.BlipForImageTextRetrieval(blip_config()),
    "blip_captioning": lambda: hf.BlipForConditionalGeneration(blip_config(vision_width=48)),
    "timm_vit": timm_vit,
    "timm_vit_scaled": lambda: timm_vit(init_values=0.5, qk_norm=True),
    "timm_swin": timm_swin,
    "torchvision_vit": torchvision_vit,
}


def build(name, seed=0):
    torch.manual_seed(seed)
    return redraw(BUILDERS[name](), seed)


def redraw(model, seed=0):
    """Weights large enough that every path shows in the output."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for key, parameter in sorted(model.named_parameters()):
            noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
            if parameter.dim() > 1:
                parameter.copy_(noise / max(parameter[0].numel(), 16) ** 0.5)
            elif "logit" not in key:
                parameter += 0.1 * noise
    return model.eval()


def inputs(batch=3):
    generator = torch.Generator().manual_seed(batch)
    ids, mask = torch.randint(3, 50, (batch, 6), generator=generator), torch.ones(batch, 6, dtype=torch.long)
    ids[:, -1], ids[0, 4:], mask[0, 4:] = 2, 0, 0
    return torch.randn(batch, 3, 16, 16, generator=generator), ids, mask


def run(model, batch=3):
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    like = next(model.parameters())
    pixels, ids, mask = (t.to(like.device) for t in inputs(batch))
    pixels, kind = pixels.to(like.dtype), type(inner).__name__
    if "Sequence" in kind:
        return model(input_ids=ids, attention_mask=mask).logits
    if not kind.startswith(("CLIP", "Siglip", "Blip")):
        output = model(pixels)
        return getattr(output, "logits", output)
    given = {"pixel_values": pixels, "input_ids": ids, "attention_mask": mask}
    if "Question" in kind:
        return model(**given, labels=ids[:, :3]).loss[None]
    output = model(**given)
    return output.itm_score if "Retrieval" in kind else output.logits if "Blip" in kind else output.logits_per_image


class _Caller(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.forward = model, lambda: call(model)


def explain(model, call=run):
    return pyfact.explain(_Caller(model, call))


def unfused():
    """Within this context, blocks run module by module: a hook on all modules must see each of them."""
    return torch.nn.modules.module.register_module_forward_hook(lambda *_: None)


def randomize(model, seed=1):
    """Makes every factor non-zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for _, parameter in sorted(model.pyfact.named_parameters()):
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def adapted(name, config, seed=1):
    model = build(name)
    torch.manual_seed(seed)
    return randomize(pyfact.apply(model, config), seed)


def trained(name, config, classes=None, seed=1):
    """Adapted, with the head changed too."""
    model = build(name)
    if classes:
        model.classifier = torch.nn.Linear(32, len(classes))
        model.config.id2label, model.num_labels = dict(enumerate(classes)), len(classes)
    randomize(pyfact.apply(model, config), seed)
    for path in model.pyfact.head_paths.values():
        for parameter in model.get_submodule(path).parameters():
            parameter.data += seed * torch.linspace(-1, 1, parameter.numel()).view_as(parameter).to(parameter)
    return model


def gradients(model, output):
    names, parameters = zip(*((n, p) for n, p in model.named_parameters() if p.requires_grad), strict=True)
    model.zero_grad()
    (output * torch.linspace(-1, 2, output.numel()).view_as(output).to(output)).sum().backward()
    return {name.removeprefix("_orig_mod."): parameter.grad for name, parameter in zip(names, parameters, strict=True)}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name, grad in expected.items():
        assert (grad is None) == (actual[name] is None), name
        if grad is not None:
            oracle.assert_near(actual[name].cpu(), grad.cpu(), tolerance, name)


# The role of each weight, written out here apart from the package's own descriptions. The first match counts.
ROLE_BY_NAME = [
    *((f"crossattention.self.{name}.weight", [f"cross_{name[0]}"]) for name in ("query", "key", "value")),
    ("crossattention.output.dense.weight", ["cross_o"]),
    *((f".{name}.weight", [name[0]]) for name in ("q_proj", "k_proj", "v_proj", "query", "key", "value")),
    *((name, ["q", "k", "v"]) for name in (".qkv.weight", "self_attention.in_proj_weight")),
    *((f"{name}.weight", ["o"]) for name in (".o_proj", "attn.out_proj", "self_attention.out_proj", "attn.proj")),
    *((f"{name}.weight", ["o"]) for name in ("attn.projection", "attention.output.dense")),
    (".gate_proj.weight", ["gate"]),
    (".weights_in.weight", ["gate", "up"]),
    *((f".{name}.weight", ["up"]) for name in ("fc1", "up_proj", "intermediate.dense", "mlp.0")),
    *((f".{name}.weight", ["down"]) for name in ("fc2", "down_proj", "weights_out", "output.dense", "mlp.3")),
]


@dataclass
class ByHand:
    """A float64 copy of an adapted model, run as the plain model on dense weights built from its factors."""

    plain: torch.nn.Module
    model: torch.nn.Module

    def output(self):
        plain, config = copy.deepcopy(self.plain).double(), self.model.pyfact.config
        self.leaves = {
            n: p.detach().double().requires_grad_() for n, p in self.model.named_parameters() if p.requires_grad
        }
        weights, layers, stages = {n: p for n, p in self.leaves.items() if not n.startswith("pyfact.")}, {}, {}
        for name, weight in plain.named_parameters():
            roles = next((roles for ending, roles in ROLE_BY_NAME if name.endswith(ending)), None)
            if roles is None or ".head." in name:
                continue
            is_text = "text" in name or "bert" in name
            tower = "decoder" if "text_decoder" in name else "text" if is_text else "vision"
            layer = layers[tower, roles[0]] = layers.get((tower, roles[0]), -1) + 1
            widths = stages.setdefault(tower, [])
            width = weight.shape[0] if roles[0] in ("down", "cross_k", "cross_v") else weight.shape[1]
            widths += [width] * (width not in widths)
            bands = []
            for role, band in zip(roles, weight.detach().chunk(len(roles)), strict=True):
                prefixes = f"pyfact.{tower}.stage{widths.index(width)}.", f"pyfact.{tower}.layer{layer}.{role}."
                factors = {n.rpartition(".")[2]: p for n, p in self.leaves.items() if n.startswith(prefixes)}
                chosen = config.roles is None or role in config.roles
                bands.append(oracle.dense_weight(band, **factors, scale=config.scale) if chosen else band)
            weights[name] = torch.cat(bands)
        with torch.nn.utils.stateless._reparametrize_module(plain, weights):
            return run(plain)

    def named_parameters(self):
        return self.leaves.items()

    def zero_grad(self):
        for leaf in self.leaves.values():
            leaf.grad = None


def assert_disables_and_reloads(model, backbone, run, folder):
    expected, plain = run(model), run(backbone)
    with pyfact.disable_adapter(model):
        assert torch.equal(run(model), plain)
    pyfact.save_adapter(model, folder)
    assert torch.equal(run(pyfact.load_adapter(backbone, folder)), expected)
    assert torch.equal(run(pyfact.remove_adapter(backbone)), plain)
