"""Whole training steps, and caption scoring. Weights are random, so that nothing is downloaded."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import pyfact
from pyfact import reference
from pyfact.models.family import find_blocks

from .measure import FLOOR, OURS, Case, Rival, Setup
from .op_cases import DROPOUT

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
Loss = Callable[[Any], Tensor]


class EagerLinear(pyfact.nn.FacTLinear):
    def forward(self, x: Tensor) -> Tensor:
        factors = self.binding.factors(self.binding.slots)
        return reference.tt_linear(x, self.weight, self.bias, *factors, dropout=DROPOUT, training=True)


class EagerAdapter(pyfact.nn.UniAdapter):
    def forward(self, x: Tensor, modality: str, residual: Any = True) -> Tensor:
        ups = [self.up[name].weight for name in (("text", "cross") if modality == "cross" else (modality,))]
        return reference.uniadapter(x, self.down.weight, ups, residual=residual)


def _twin(model: nn.Module) -> Any:
    """A copy on the same frozen weights."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters() if not p.requires_grad})


def _adapted(base: nn.Module, config: Any, eager: bool = False) -> Any:
    torch.manual_seed(0)
    model = pyfact.apply(_twin(base), config)
    with torch.no_grad():
        for parameter in model.pyfact.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    classes = {pyfact.nn.FacTLinear: EagerLinear, pyfact.nn.UniAdapter: EagerAdapter}
    for module in model.modules() if eager else ():
        module.__class__ = classes.get(type(module), type(module))
    return model


def _compiled(setup: Setup, model: nn.Module) -> nn.Module:
    """Block by block, which torch recommends for repeated blocks."""
    for block in [] if setup.tiny else find_blocks(model):
        block.module.compile(dynamic=False)
    return model


def _step(model: nn.Module, loss: Loss, expected: Callable[[], Sequence[Tensor]] | None = None) -> Rival:
    """Forward, backward and AdamW, at a learning rate of zero so that every round does the same."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)

    def update(grads: Sequence[Tensor]) -> None:
        for parameter, grad in zip(trained, grads, strict=True):
            parameter.grad = grad.contiguous()
        optimizer.step()
        optimizer.zero_grad()

    return Rival(lambda: loss(model), trained, expected, update)


def _floor(setup: Setup, base: nn.Module, loss: Loss, embeddings: Sequence[str]) -> Rival:
    """The frozen model, with the gradient taken back to its embeddings."""
    model, probe = _twin(base), torch.zeros((), device=setup.device, dtype=setup.dtype, requires_grad=True)
    for path in embeddings:
        model.get_submodule(path).register_forward_hook(lambda _, args, output: output + probe)
    return Rival(lambda: loss(model), [probe])


def _on_reference(loss: Loss) -> Loss:
    return pyfact.use_backend("reference")(loss)


def _frozen(setup: Setup, model: nn.Module) -> Any:
    return model.to(setup.device, setup.dtype).requires_grad_(False).train()


def vit_step(setup: Setup) -> dict[str, Rival]:
    size, batch = (32, 2) if setup.tiny else (224, setup.batch)
    config = hf.ViTConfig(num_labels=10, image_size=size, **(TINY if setup.tiny else {}))
    base, pixels = _frozen(setup, hf.ViTForImageClassification(config)), setup.random(batch, 3, size, size)
    labels = torch.arange(batch, device=setup.device) % 10

    def loss(model: Any) -> Tensor:
        return F.cross_entropy(model(pixel_values=pixels).logits.float(), labels)

    fused, unfused = (pyfact.FacTConfig(rank=16, dropout=DROPOUT, fuse_blocks=fuse) for fuse in (True, False))
    eager = _step(_adapted(base, unfused, eager=True), loss)
    expected = functools.cache(eager.__call__)
    linears = [path.rpartition(".")[2] for path in find_blocks(base)[0].family.linears]
    lora_config = peft.LoraConfig(r=16, target_modules=linears, modules_to_save=["classifier"])
    lora = peft.get_peft_model(_twin(base), lora_config, autocast_adapter_dtype=False)
    floor = _floor(setup, base, loss, ["vit.embeddings"])
    return {
        FLOOR: floor,
        OURS: _step(_adapted(base, fused), loss, expected),
        "compiled": _step(_compiled(setup, _adapted(base, unfused, eager=True)), loss, expected),
        "addmm": _step(_adapted(base, unfused), _on_reference(loss), expected),
        "eager": eager,
        "peft": _step(lora, loss, lambda: floor()[:1]),
    }


def _blip(setup: Setup, cls: Any, layers: int = 12) -> Any:
    sizes = TINY if setup.tiny else {"num_hidden_layers": layers, "num_attention_heads": 12}
    vision = sizes | {"image_size": 32 if setup.tiny else 224, "initializer_range": 0.02}
    return _frozen(setup, cls(hf.BlipConfig(text_config=sizes, vision_config=vision)))


def blip_step(setup: Setup) -> dict[str, Rival]:
    base, batch = _blip(setup, hf.BlipForQuestionAnswering), 2 if setup.tiny else setup.batch // 2
    size = base.config.vision_config.image_size
    pixels, ids = setup.random(batch, 3, size, size), torch.randint(1000, 2000, (batch, 16), device=setup.device)

    def loss(model: Any) -> Tensor:
        image = model.vision_model(pixels)[0]
        question = model.text_encoder(ids, encoder_hidden_states=image)[0]
        return model.text_decoder(ids[:, :4], encoder_hidden_states=question, labels=ids[:, :4]).loss

    config = pyfact.UniAdapterConfig(16 if setup.tiny else 512)
    eager = _step(_adapted(base, config, eager=True), loss)
    expected = functools.cache(eager.__call__)
    embeddings = ["vision_model.embeddings", "text_encoder.embeddings", "text_decoder.bert.embeddings"]
    return {
        FLOOR: _floor(setup, base, loss, embeddings),
        OURS: _step(_adapted(base, config), loss, expected),
        "compiled": _step(_compiled(setup, _adapted(base, config, eager=True)), loss, expected),
        "eager": eager,
    }


def caption_scoring(setup: Setup, layers: int) -> dict[str, Rival]:
    """128 captions of 16 tokens against 8 frames of 197, given the frame features and the text CLS."""
    model = _adapted(_blip(setup, hf.BlipForImageTextRetrieval, layers), pyfact.UniAdapterConfig(128)).eval()
    video, width = pyfact.VideoBlip(model), model.config.text_config.hidden_size
    captions, tokens = (2, 3) if setup.tiny else (128, 197)
    frames, text_cls = setup.random(8, tokens, width), setup.random(captions, width)
    ids = torch.randint(1000, 2000, (captions, 16), device=setup.device)

    def score(fold: bool) -> Tensor:
        return video.score_captions(frames, ids, text_cls=text_cls, fold=fold).last_hidden_state

    unfolded = Rival(lambda: score(False))
    return {OURS: Rival(lambda: score(True), expected=unfolded), "unfolded": unfolded}


def model_cases(setup: Setup) -> Iterator[Case]:
    layers = 12 if setup.device == "cuda" else 2
    yield Case("step-vit", functools.partial(vit_step, setup), {"op": "step", "model": "ViT-B, TT rank 16"}, 5, 15)
    yield Case("step-blip", functools.partial(blip_step, setup), {"op": "step", "model": "BLIP, bottleneck 512"}, 5, 5)
    yield Case(
        "captions", functools.partial(caption_scoring, setup, layers), {"op": "captions", "layers": layers}, 5, 3
    )
