"""Whole training steps, and caption scoring. Weights are random, so that nothing is downloaded."""

import contextlib
import copy
import functools
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import pyfact
from pyfact import backends, processor
from pyfact.config import Config
from pyfact.models.discovery.family import find_blocks
from pyfact.nn.frozen import weight_of

from .checks import Results
from .limit import limit, vit_shapes
from .measure import Case, Makers, Rival, Setup
from .op_cases import DROPOUT
from .results import FLOOR, LIMIT, OURS
from .steps import (
    INT8_COSINE,
    EagerAdapter,
    Loss,
    adapted,
    compiled,
    frozen,
    frozen_step,
    in_int8,
    standard_for,
    step,
    twin,
    weighed,
)

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
NF4_COSINE = 0.8


def _vit(setup: Setup, batch: int) -> tuple[nn.Module, Tensor]:
    size = 32 if setup.tiny else 224
    config = hf.ViTConfig(num_labels=10, image_size=size, **(TINY if setup.tiny else {}))
    return frozen(setup, hf.ViTForImageClassification(config)), setup.random(batch, 3, size, size)


def _lora(base: nn.Module) -> nn.Module:
    """Every one draws the same factors."""
    torch.manual_seed(0)
    linears = [path.rpartition(".")[2] for path in find_blocks(base)[0].family.linears]
    config = peft.LoraConfig(r=16, target_modules=linears, modules_to_save=["classifier"])
    return peft.get_peft_model(twin(base), config, autocast_adapter_dtype=False)


def _on_bitsandbytes(setup: Setup, model: nn.Module, bits: int) -> nn.Module:
    """As `from_pretrained` gives it, with a plain head. In 8 bits it looks for no outliers, which is quickest."""
    config = hf.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=setup.product_dtype,
        llm_int8_threshold=0.0,
        llm_int8_skip_modules=["classifier"],
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(
            folder, quantization_config=config, dtype=setup.dtype, device_map=setup.device
        )
    return loaded.requires_grad_(False).train()


def _on_torchao(base: nn.Module) -> nn.Module:
    """Weights only: the quickest of torchao's ways that both keeps the weights in int8 and gives a gradient."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = twin(base)
    for block in find_blocks(model):
        quantize_(block.module, Int8WeightOnlyConfig())
    return model


def _peft_on_others(setup: Setup, base: nn.Module, loss: Loss) -> Makers:
    """On the quantised backbones of those libraries that are installed, each checked against PEFT in floats."""
    in_floats = functools.cache(lambda: step(_lora(base), loss)())

    def on(backbone: nn.Module, least_cosine: float) -> Rival:
        rival = step(_lora(backbone), loss, in_floats, least_cosine=least_cosine)
        return replace(weighed(backbone, rival), is_slow=True)

    makers = {}
    if importlib.util.find_spec("bitsandbytes"):
        makers["peft-bnb8"] = lambda: on(_on_bitsandbytes(setup, base, 8), INT8_COSINE)
        makers["peft-nf4"] = lambda: on(_on_bitsandbytes(setup, base, 4), NF4_COSINE)
    if importlib.util.find_spec("torchao"):
        makers["peft-torchao"] = lambda: on(_on_torchao(base), INT8_COSINE)
    return makers


def _vit_limit(setup: Setup, config: hf.ViTConfig, rows: int) -> Rival:
    block = [torch.randn(shape, dtype=setup.product_dtype) for shape in vit_shapes(config.hidden_size)]
    return Rival(limit(block, config.num_hidden_layers, rows))


def _int8_step(base: nn.Module, config: Config, loss: Loss, in_fp32: Results) -> Rival:
    backbone = in_int8(base)
    return weighed(backbone, step(adapted(backbone, config), loss, in_fp32, least_cosine=INT8_COSINE))


def vit_step(setup: Setup) -> dict[str, Rival]:
    base, pixels = _vit(setup, 2 if setup.tiny else setup.batch)
    labels = torch.arange(len(pixels), device=setup.device) % 10

    def plain_loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(pixel_values=pixels).logits.float(), labels)

    def pinned(backend: str) -> Rival:
        return step(adapted(base, fused), pyfact.use_backend(backend)(loss), *standard)

    fused, unfused = (
        pyfact.FacTConfig(rank=16, scale=1.0, dropout=DROPOUT, fuse_blocks=fuse) for fuse in (True, False)
    )
    loss, eager = setup.autocast()(plain_loss), adapted(base, unfused, eager=True)
    standard = standard_for(setup, eager, plain_loss)
    makers = {
        FLOOR: lambda: weighed(base, frozen_step(setup, base, loss, ["vit.embeddings"])),
        OURS: lambda: weighed(base, step(adapted(base, fused), loss, *standard)),
        "peft": lambda: step(_lora(base), loss, lambda: [loss(base)]),
        "compiled": lambda: step(compiled(setup, adapted(base, unfused, eager=True)), loss, *standard),
        "eager": lambda: step(eager, loss),
        "unfused": lambda: step(adapted(base, unfused), loss, *standard),
    }
    if setup.is_quickest:
        makers["int8"] = lambda: _int8_step(base, fused, loss, standard[0])
        makers |= _peft_on_others(setup, base, loss)
    if setup.device == "cuda":
        makers |= {name: functools.partial(pinned, f"triton:{name}") for name in backends.VARIANTS["triton"]}
    if setup.device == "cpu" and not setup.tiny:
        makers["library"] = lambda: pinned("cpp:library")
        makers[LIMIT] = lambda: _vit_limit(setup, base.config, setup.rows)
        if setup.precision == "fp32" and processor.is_native(torch.bfloat16):  # checked in its own case
            makers["bf16"] = lambda: step(adapted(base, fused), torch.autocast("cpu", torch.bfloat16)(plain_loss))
    return setup.build(makers)


def four_bit_vit_step(setup: Setup) -> dict[str, Rival]:
    """All three run on bitsandbytes' weights. Ours is checked on a dense model that holds the same rounded values."""
    dense, pixels = _vit(setup, 2 if setup.tiny else setup.batch)
    base = _on_bitsandbytes(setup, dense, 4)
    for path, layer in base.named_modules():
        if isinstance(layer, nn.Linear):
            dense.get_submodule(path).weight.copy_(weight_of(layer))
    labels = torch.arange(len(pixels), device=setup.device) % 10

    def plain_loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(pixel_values=pixels).logits.float(), labels)

    loss = setup.autocast()(plain_loss)
    config = pyfact.FacTConfig(rank=16, scale=1.0, dropout=DROPOUT)
    standard = standard_for(setup, adapted(dense, replace(config, fuse_blocks=False), eager=True), plain_loss)
    floor = frozen_step(setup, base, loss, ["vit.embeddings"])
    return {
        FLOOR: floor,
        OURS: step(adapted(base, config), loss, *standard),
        "peft": step(_lora(base), loss, lambda: floor()[:1]),
    }


def vit_inference(setup: Setup) -> dict[str, Rival]:
    """One image through the unmerged model."""
    base, pixels = _vit(setup, 1)
    models = {FLOOR: base, OURS: adapted(base, pyfact.FacTConfig(rank=16, scale=1.0)), "peft": _lora(base)}
    expected = {OURS: pyfact.merge(copy.deepcopy(models[OURS]).float()), "peft": base}

    def logits_of(model: nn.Module) -> Rival:
        model.eval()
        return Rival(lambda: model(pixel_values=pixels).logits)

    rivals = {name: logits_of(model) for name, model in models.items()}
    for name, model in expected.items():
        rivals[name].expected = logits_of(model)
    return rivals


def _blip(setup: Setup, cls: type[nn.Module], layers: int = 12) -> nn.Module:
    sizes = TINY if setup.tiny else {"num_hidden_layers": layers, "num_attention_heads": 12}
    vision = sizes | {"image_size": 32 if setup.tiny else 224, "initializer_range": 0.02}
    return frozen(setup, cls(hf.BlipConfig(text_config=sizes, vision_config=vision)))


def _has_relu_tie(eager: nn.Module, run: Callable[[], object]) -> bool:
    """A ReLU input within rounding of zero has two right gradients, and among a few rows the choice shows."""
    margins = []

    def note(adapter: EagerAdapter, args: tuple[Tensor, ...]) -> None:
        inputs = F.linear(args[0], adapter.down.weight)
        margins.append(float(inputs.abs().min() / inputs.std()))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in eager.modules():
            if isinstance(module, EagerAdapter):
                hooks.enter_context(module.register_forward_pre_hook(note))
        run()
    return min(margins) < 5e-6


def blip_step(setup: Setup) -> dict[str, Rival]:
    base, batch = _blip(setup, hf.BlipForQuestionAnswering), 2 if setup.tiny else setup.batch // 2
    size = base.config.vision_config.image_size
    pixels, ids = setup.random(batch, 3, size, size), torch.randint(1000, 2000, (batch, 16), device=setup.device)

    def text_loss(model: nn.Module, image: Tensor) -> Tensor:
        question = model.text_encoder(ids, encoder_hidden_states=image)[0]
        return model.text_decoder(ids[:, :4], encoder_hidden_states=question, labels=ids[:, :4]).loss

    def loss(model: nn.Module) -> Tensor:
        return text_loss(model, model.vision_model(pixels)[0])

    config = pyfact.UniAdapterConfig(16 if setup.tiny else 512)
    eager = adapted(base, config, eager=True)
    if setup.precision == "fp32":
        image = eager.vision_model(pixels)[0].detach()
        while _has_relu_tie(eager, lambda: text_loss(eager, image)):
            ids.random_(1000, 2000)
    standard = standard_for(setup, eager, loss)
    embeddings = ["vision_model.embeddings", "text_encoder.embeddings", "text_decoder.bert.embeddings"]
    makers = {
        FLOOR: lambda: weighed(base, frozen_step(setup, base, loss, embeddings)),
        OURS: lambda: weighed(base, step(adapted(base, config), loss, *standard)),
        "compiled": lambda: step(compiled(setup, adapted(base, config, eager=True)), loss, *standard),
        "eager": lambda: step(eager, loss),
    }
    if setup.is_quickest:
        makers["int8"] = lambda: _int8_step(base, config, loss, standard[0])
    return setup.build(makers)


def caption_scoring(setup: Setup, layers: int) -> dict[str, Rival]:
    """128 captions of 16 tokens against 8 frames of 197, given the frame features and the text CLS."""
    model = adapted(_blip(setup, hf.BlipForImageTextRetrieval, layers), pyfact.UniAdapterConfig(128)).eval()
    video, width = pyfact.VideoBlip(model), model.config.text_config.hidden_size
    captions, tokens = (2, 3) if setup.tiny else (128, 197)
    frames, text_cls = setup.random(8, tokens, width), setup.random(captions, width)
    ids = torch.randint(1000, 2000, (captions, 16), device=setup.device)

    def score(fold: bool) -> Tensor:
        return video.score_captions(frames, ids, text_cls=text_cls, fold=fold).last_hidden_state

    unfolded = Rival(lambda: score(False))
    return {OURS: Rival(lambda: score(True), expected=unfolded), "unfolded": unfolded}


def model_cases(usual: Setup) -> Iterator[Case]:
    vit, blip = {"op": "step", "model": "ViT-B, TT rank 16"}, {"op": "step", "model": "BLIP, bottleneck 512"}
    brief, look = usual.with_only("peft"), vit | {"op": "first look"}
    if usual.device == "cuda" or usual.tiny:  # they need no compiler, so a short run can have them first
        yield Case("first-look", brief, vit_step, look, 5, 15)
        yield Case("int8-look-vit", usual.with_only("int8", "peft"), vit_step, look, 5, 15)
    if usual.device == "cuda":
        tags = look | {"sweep": "batch", "batch": 16}
        yield Case("first-look-graphs", replace(brief, batch=16), vit_step, tags, 3, 15, as_graphs=True)
    for setup in usual.in_each_precision():
        yield Case(f"step-vit-{setup.precision}", setup, vit_step, vit, 5, 9)
    for setup in usual.on_plain_weights():
        tags = {"op": "step", "model": "ViT-B in NF4, TT rank 16"}
        yield Case(f"step-vit-nf4-{setup.precision}", setup, four_bit_vit_step, tags, 5, 9)
        yield Case(f"step-blip-{setup.precision}", setup, blip_step, blip, 5, 12)
        yield Case(f"image-{setup.precision}", setup, vit_inference, {"op": "image"}, 5, 21)
    layers = 12 if usual.device == "cuda" else 2
    scoring = functools.partial(caption_scoring, layers=layers)
    yield Case("captions", usual, scoring, {"op": "captions", "layers": layers}, 5, 3)
