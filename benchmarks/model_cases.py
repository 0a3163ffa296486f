"""Whole training steps, and caption scoring. Weights are random, so that nothing is downloaded."""

import contextlib
import copy
import functools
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
from pyfact.models.discovery.family import find_blocks
from pyfact.nn.frozen import weight_of

from .limit import limit
from .measure import Case, Rival, Setup
from .op_cases import DROPOUT
from .results import FLOOR, LIMIT, OURS
from .steps import EagerAdapter, adapted, compiled, frozen, frozen_step, standard_for, step, twin

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def _vit(setup: Setup, batch: int) -> tuple[nn.Module, Tensor]:
    size = 32 if setup.tiny else 224
    config = hf.ViTConfig(num_labels=10, image_size=size, **(TINY if setup.tiny else {}))
    return frozen(setup, hf.ViTForImageClassification(config)), setup.random(batch, 3, size, size)


def _lora(base: nn.Module) -> nn.Module:
    linears = [path.rpartition(".")[2] for path in find_blocks(base)[0].family.linears]
    config = peft.LoraConfig(r=16, target_modules=linears, modules_to_save=["classifier"])
    return peft.get_peft_model(twin(base), config, autocast_adapter_dtype=False)


def vit_step(setup: Setup, brief: bool = False) -> dict[str, Rival]:
    """`brief` leaves out all but the frozen model and PEFT."""
    base, pixels = _vit(setup, 2 if setup.tiny else setup.batch)
    labels = torch.arange(len(pixels), device=setup.device) % 10

    def plain_loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(pixel_values=pixels).logits.float(), labels)

    fused, unfused = (pyfact.FacTConfig(rank=16, dropout=DROPOUT, fuse_blocks=fuse) for fuse in (True, False))
    loss, eager = setup.autocast()(plain_loss), adapted(base, unfused, eager=True)
    standard, floor = standard_for(setup, eager, plain_loss), frozen_step(setup, base, loss, ["vit.embeddings"])
    rivals = {
        FLOOR: floor,
        OURS: step(adapted(base, fused), loss, *standard),
        "peft": step(_lora(base), loss, lambda: floor()[:1]),
    }
    if brief:
        return rivals
    rivals["compiled"] = step(compiled(setup, adapted(base, unfused, eager=True)), loss, *standard)
    rivals["eager"] = step(eager, loss)
    rivals["unfused"] = step(adapted(base, unfused), loss, *standard)
    if setup.device == "cuda":
        for strategy in backends.VARIANTS["triton"]:
            rivals[strategy] = step(adapted(base, fused), pyfact.use_backend(f"triton:{strategy}")(loss), *standard)
    if setup.device == "cpu" and not setup.tiny:
        rivals["library"] = step(adapted(base, fused), pyfact.use_backend("cpp:library")(loss), *standard)
        rivals[LIMIT] = Rival(limit(setup.product_dtype, setup.rows, 768, layers=12))
        if setup.precision == "fp32" and processor.is_native(torch.bfloat16):  # checked in its own case
            rivals["bf16"] = step(adapted(base, fused), torch.autocast("cpu", torch.bfloat16)(plain_loss))
    return rivals


def _in_four_bits(setup: Setup, model: nn.Module) -> nn.Module:
    """As `from_pretrained` gives it, with NF4 weights and a plain head."""
    config = hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=setup.product_dtype,
        llm_int8_skip_modules=["classifier"],
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(
            folder, quantization_config=config, dtype=setup.dtype, device_map=setup.device
        )
    return loaded.requires_grad_(False).train()


def four_bit_vit_step(setup: Setup) -> dict[str, Rival]:
    """All three run on bitsandbytes' weights. Ours is checked on a dense model that holds the same rounded values."""
    dense, pixels = _vit(setup, 2 if setup.tiny else setup.batch)
    base = _in_four_bits(setup, dense)
    for path, layer in base.named_modules():
        if isinstance(layer, nn.Linear):
            dense.get_submodule(path).weight.copy_(weight_of(layer))
    labels = torch.arange(len(pixels), device=setup.device) % 10

    def plain_loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(pixel_values=pixels).logits.float(), labels)

    loss = setup.autocast()(plain_loss)
    config = pyfact.FacTConfig(rank=16, dropout=DROPOUT)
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
    models = {FLOOR: base, OURS: adapted(base, pyfact.FacTConfig(rank=16)), "peft": _lora(base)}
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
    return {
        FLOOR: frozen_step(setup, base, loss, embeddings),
        OURS: step(adapted(base, config), loss, *standard),
        "compiled": step(compiled(setup, adapted(base, config, eager=True)), loss, *standard),
        "eager": step(eager, loss),
    }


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
    if usual.device == "cuda" or usual.tiny:  # it needs no compiler, so a short run can have it first
        yield Case("first-look", usual, functools.partial(vit_step, brief=True), vit | {"op": "first look"}, 5, 15)
    if usual.device == "cuda":
        small, tags = replace(usual, batch=16), vit | {"op": "first look", "sweep": "batch", "batch": 16}
        yield Case("first-look-graphs", small, functools.partial(vit_step, brief=True), tags, 3, 15, as_graphs=True)
    for setup in usual.in_each_precision():
        yield Case(f"step-vit-{setup.precision}", setup, vit_step, vit, 5, 9)
    for setup in usual.in_each_precision()[:-1] or [usual]:
        tags = {"op": "step", "model": "ViT-B in NF4, TT rank 16"}
        yield Case(f"step-vit-nf4-{setup.precision}", setup, four_bit_vit_step, tags, 5, 9)
        yield Case(f"step-blip-{setup.precision}", setup, blip_step, blip, 5, 12)
        yield Case(f"image-{setup.precision}", setup, vit_inference, {"op": "image"}, 5, 21)
    layers = 12 if usual.device == "cuda" else 2
    scoring = functools.partial(caption_scoring, layers=layers)
    yield Case("captions", usual, scoring, {"op": "captions", "layers": layers}, 5, 3)
