"""A language model's training step with its loss, and decoding."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import pyfact
from pyfact.models.discovery.family import find_blocks

from . import llamas
from .checks import Results
from .limit import limit
from .measure import Case, Rival, Setup
from .results import FLOOR, LIMIT, OURS
from .steps import INT8_COSINE, adapted, frozen_step, in_int8, standard_for, step, twin, weighed

RANK = 16
LENGTH = 512
SAME_STEP_COSINE = 0.995  # of PEFT's variants with plain PEFT
Source = Callable[[Setup, int], tuple[nn.Module, Tensor]]  # a model, and so many tokens for it


def _random(setup: Setup, count: int, sizes: dict[str, int]) -> tuple[nn.Module, Tensor]:
    model = llamas.random_llama(llamas.TINY if setup.tiny else sizes, setup.dtype)
    return model, torch.randint(3, model.config.vocab_size, (count,))


def _pretrained(setup: Setup, count: int) -> tuple[nn.Module, Tensor]:
    return hf.AutoModelForCausalLM.from_pretrained(llamas.SMOLLM2, dtype=setup.dtype), llamas.smollm2_tokens(count)


def _load(setup: Setup, source: Source, count: int) -> tuple[nn.Module, Tensor]:
    model, tokens = source(setup, count)
    return model.to(setup.device).requires_grad_(False), tokens.to(setup.device)


def _peft(base: nn.Module, setup: Setup | None = None) -> nn.Module:
    """With a setup, its blocks are compiled. Every one draws the same factors."""
    torch.manual_seed(0)
    model = twin(base)
    for block in find_blocks(model) if setup and not setup.tiny else ():
        block.module.compile(dynamic=False)
    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def _whole_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, head).float(), targets)


def _chunked_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """With torch's defaults, a CPU would multiply in fp32 and on a few rows at a time."""
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=256, chunking_method=None, acc_policy="compact")
    return F.linear_cross_entropy(hidden, head, targets, options=options)


def _limit(base: nn.Module, rows: int) -> Rival:
    attention, mlp = base.model.layers[0].self_attn, base.model.layers[0].mlp
    qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    block = [qkv, attention.o_proj.weight, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight]
    return Rival(limit(block, len(base.model.layers), rows, head=base.lm_head.weight))


def language_step(setup: Setup, source: Source, rows: int) -> dict[str, Rival]:
    shape = (2, 8) if setup.tiny else (rows, LENGTH)
    base, tokens = _load(setup, source, shape[0] * shape[1])
    base.train().config.use_cache = False
    ids = tokens.view(shape)
    targets = F.pad(ids[:, 1:], (0, 1), value=-100).flatten()

    def loss(model: nn.Module) -> Tensor:
        return model(input_ids=ids, labels=ids).loss

    def loss_by(head_loss: Callable[[Tensor, Tensor, Tensor], Tensor], model: nn.Module) -> Tensor:
        hidden = model.get_decoder()(input_ids=ids).last_hidden_state
        return head_loss(hidden.flatten(0, 1), model.get_output_embeddings().weight, targets)

    @functools.cache
    def standard(kind: str) -> tuple[Results, Results | None]:
        eager = adapted(base, pyfact.FacTConfig(kind, RANK, scale=1.0, fuse_blocks=False), eager=kind == "tt")
        return standard_for(setup, eager, pyfact.use_backend("reference")(functools.partial(loss_by, _whole_loss)))

    def in_floats(kind: str) -> Rival:
        return weighed(base, step(adapted(base, pyfact.FacTConfig(kind, RANK, scale=1.0)), loss, *standard(kind)))

    def quantised(kind: str) -> Rival:
        model = adapted(rounded(), pyfact.FacTConfig(kind, RANK, scale=1.0))
        return weighed(rounded(), step(model, loss, standard(kind)[0], least_cosine=INT8_COSINE))

    def like_peft(model: nn.Module, head_loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Rival:
        return step(model, functools.partial(loss_by, head_loss), plain_results, least_cosine=SAME_STEP_COSINE)

    rounded = functools.cache(lambda: in_int8(base))
    floor = weighed(base, frozen_step(setup, base, loss, ["model.embed_tokens"]))
    plain = step(_peft(base), loss, lambda: [loss(base)])
    plain_results = functools.cache(plain.__call__)
    makers = {FLOOR: lambda: floor, OURS: lambda: in_floats("tt"), "lora": lambda: in_floats("lora")}
    if setup.is_quickest:
        makers |= {"int8": lambda: quantised("tt"), "int8-lora": lambda: quantised("lora")}
    makers["peft"] = lambda: plain
    makers["peft-compiled"] = lambda: like_peft(_peft(base, setup), setup.compile(_whole_loss))
    if hasattr(F, "linear_cross_entropy"):
        makers["peft-chunked"] = lambda: like_peft(_peft(base), _chunked_loss)
    if setup.device == "cpu":
        makers[LIMIT] = lambda: _limit(base, ids.numel())
    return setup.build(makers)


def decoding(setup: Setup, source: Source) -> dict[str, Rival]:
    """`generate`, greedy and with its cache: 32 tokens after a prompt of 16."""
    count = 2 if setup.tiny else 32
    base, tokens = _load(setup, source, 16 + count)
    prompt, forced = tokens[None, :16], tokens.tolist()

    def logits_of(model: nn.Module) -> Rival:
        model.eval()
        options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        # All are made to give the same tokens, since one near tie would part them for good.
        options["prefix_allowed_tokens_fn"] = lambda _, so_far: [forced[len(so_far)]]
        return Rival(lambda: torch.cat(model.generate(input_ids=prompt, **options).logits))

    @functools.cache
    def merged_logits(kind: str) -> list[Tensor]:
        """In fp32, and in one pass without a cache."""
        merged = pyfact.merge(adapted(copy.deepcopy(base).float(), pyfact.FacTConfig(kind, RANK, scale=1.0))).eval()
        return [merged(input_ids=tokens[None, :-1]).logits[0, -count:]]

    def ours(backbone: nn.Module, kind: str, least_cosine: float | None = None) -> Rival:
        rival = logits_of(adapted(backbone, pyfact.FacTConfig(kind, RANK, scale=1.0)))
        return replace(rival, expected=lambda: merged_logits(kind), least_cosine=least_cosine)

    rounded = functools.cache(lambda: in_int8(base))
    floor = logits_of(base)
    makers = {FLOOR: lambda: floor, OURS: lambda: ours(base, "tt"), "lora": lambda: ours(base, "lora")}
    if setup.is_quickest:
        makers["int8"] = lambda: ours(rounded(), "tt", INT8_COSINE)
        makers["int8-lora"] = lambda: ours(rounded(), "lora", INT8_COSINE)
    return setup.build(makers | {"peft": lambda: replace(logits_of(_peft(base)), expected=floor)})


def language_cases(usual: Setup) -> Iterator[Case]:
    if llamas.has_smollm2() and not usual.tiny:
        smollm2, name = _pretrained, "SmolLM2-135M"
    else:
        smollm2, name = functools.partial(_random, sizes=llamas.SMOLLM2_135M), "SmolLM2-135M's shape"
    two_layers = functools.partial(_random, sizes=llamas.LLAMA3_8B | {"num_hidden_layers": 2})
    small = functools.partial(language_step, source=smollm2, rows=usual.batch // 4)
    large = functools.partial(language_step, source=two_layers, rows=usual.batch // 8)
    tags = {"op": "step", "model": f"{name}, rank {RANK}"}
    if usual.device == "cuda" or usual.tiny:
        yield Case("int8-look-smollm2", usual.with_only("int8", "peft"), small, tags | {"op": "first look"}, 5, 15)
    for setup in usual.on_plain_weights():
        yield Case(f"step-smollm2-{setup.precision}", setup, small, tags, 5, 9)
        decode = functools.partial(decoding, source=smollm2)
        yield Case(f"decoding-{setup.precision}", setup, decode, {"op": "decoding", "model": name}, 5, 12)
        if setup.is_quickest:
            wide = {"op": "step", "model": f"two layers of Llama 3 8B, rank {RANK}"}
            yield Case(f"step-llama3-{setup.precision}", setup, large, wide, 5, 5)
