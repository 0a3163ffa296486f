"""A language model's reply, token by token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from ..pretrained.backbones import quietly
from ..pretrained.text_models import context_length

USUAL_NEW_TOKENS = 512
_AS_WRITTEN = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


class Sampling(NamedTuple):
    max_new_tokens: int | None = None
    temperature: float = 0.0  # at 0, always the likeliest token


class Reply(NamedTuple):
    text: str
    tokens: int
    is_finished: bool


class _Printing(TextStreamer):
    """Without the token that closes the reply, which not every tokenizer counts as special."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, **_AS_WRITTEN)
        self.stops = stops

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops:
            super().put(value)


def reply_to(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: list[int], sampling: Sampling, streams: bool
) -> Reply:
    """It ends at one of the generation config's closing tokens. `streams` prints it as it comes."""
    limit = context_length(model)
    if not 0 < len(prompt) < limit:
        raise ValueError(f"the prompt has {len(prompt):,} tokens, and this model takes from 1 to {limit - 1:,}")
    ids = torch.tensor([prompt], device=model.device)
    stops = model.generation_config.eos_token_id
    with quietly():
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(sampling.max_new_tokens or USUAL_NEW_TOKENS, limit - len(prompt)),
            do_sample=sampling.temperature > 0,
            temperature=sampling.temperature or 1.0,
            num_beams=1,
            use_cache=True,
            streamer=_Printing(tokenizer, stops) if streams else None,
        )
    new = output[0, len(prompt) :].tolist()
    text = tokenizer.decode([token for token in new if token not in stops], **_AS_WRITTEN)
    return Reply(text, tokens=len(new), is_finished=new[-1] in stops)
