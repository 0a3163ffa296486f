"""A causal language model, on chats, prompts with their replies, or plain text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...config import Config, FacTConfig
from ...formats.starts import FORMATS_WITH_INITS
from ...models.discovery.family import find_blocks
from ...models.methods.scale import weight_gain
from ..data.chats import ASKING, CHAT_COLUMNS, PLAIN, USER, Chat, Turn, to_answer
from ..data.examples import LANGUAGE, Splits
from ..notes import note
from ..pretrained.backbones import load_pretrained
from ..pretrained.text_models import max_length_for
from ..results.printer import Printer
from ..results.scores import HELD_OUT_LOSS, Evaluation
from ..settings import Settings
from ..text.packing import is_causal, keeps_packed_rows_apart, length_groups, packed, packs, padded
from ..text.replies import Sampling, reply_to
from ..text.template import Template
from ..text.tokens import Encoded, Tokens, learnt_in, length_of
from .feed import Batch
from .on_text import TextTask, TokenFeed, rows_in, typed
from .runner import Runner
from .task import Criterion, Inquiry, PredictionForm
from .trained import Trained

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Found on GSM8K, but for UniAdapter's. Above 0.003, those of TT and Tucker reach only the cores.
LEARNING_RATES = {
    "tt": 3e-2,
    "tucker": 1e-2,
    "matrix_batch": 1e-3,
    "lora": 1e-3,
    "lora-all": 1e-3,
    "dora": 1e-3,
    "uniadapter": 1e-3,
}
_TRIAL_TOKENS = 8


class ChatFeed(TokenFeed[Chat]):
    def __init__(self, template: Template, max_length: int, tokens_per_pass: int | None, is_packed: bool) -> None:
        super().__init__(max_length, tokens_per_pass)
        self.template = template
        self.is_packed = is_packed

    def said(self, example: Chat) -> tuple[Turn, ...]:
        return example.turns

    def encode(self, example: Chat) -> Encoded:
        return self.template.encode(example, self.max_length)

    def fetch(self, example: Chat) -> list[Tokens]:
        pieces = self.encoded(example).pieces
        return pieces if example.piece is None else [pieces[example.piece]]

    def sequences(self, examples: Sequence[Chat]) -> list[Tokens]:
        return [tokens for example in examples for tokens in self.fetch(example)]

    def passes(self, examples: Sequence[Chat]) -> list[Sequence[Chat]]:
        pieces = [chat._replace(piece=piece) for chat in examples for piece in range(len(self.fetch(chat)))]
        lengths = list(map(length_of, self.sequences(pieces)))
        groups = (packs if self.is_packed else length_groups)(lengths, self.tokens_per_pass)
        return [[pieces[index] for index in group] for group in groups]

    def collate(self, examples: Sequence[Chat], fetched: Sequence, training: bool) -> Batch:
        sequences = [tokens for pieces in fetched for tokens in pieces]
        return packed(sequences) if self.is_packed else padded(sequences, self.template.end_of_turn)


class Language(TextTask[Chat]):
    kind = LANGUAGE
    columns = CHAT_COLUMNS
    defaults = {"model": DEFAULT_MODEL, "method": "tt", "steady": True}
    schedule = {"epochs": 3, "batch_size": 8}
    prediction = PredictionForm(columns=("prompt", "completion"), optional=("text", "max_new_tokens"))
    switches = ("max_length", "tokens_per_pass")
    heads = ()
    unit = "tokens"
    criterion = Criterion(HELD_OUT_LOSS, higher_is_better=False)
    is_scored_before = True

    feed: ChatFeed

    @classmethod
    def completed(cls, settings: Settings) -> Settings:
        settings = super().completed(settings)
        return settings.with_defaults(lr=LEARNING_RATES[str(settings.method)])

    def __init__(self, settings: Settings, data: Splits[Chat], start: Trained | None = None) -> None:
        super().__init__(settings, data)
        self.model = load_pretrained("AutoModelForCausalLM", str(settings.model))
        if not is_causal(self.model, self._trial_ids()):
            raise ValueError(f"{settings.model} is no causal language model; choose one such as {DEFAULT_MODEL}")
        # On a GPU a packed row's mask would rule out FlashAttention, which padding on the right does not.
        is_packed = not torch.accelerator.is_available() and keeps_packed_rows_apart(self.model, self._trial_ids())
        self.load_tokenizer(start)
        max_length = max_length_for(self.model, settings.max_length)
        self.feed = ChatFeed(Template(self.tokenizer), max_length, settings.tokens_per_pass, is_packed)
        was_chat = start is not None and start.record.get("is_chat", bool(self.tokenizer.chat_template))
        self.is_chat = was_chat or any(chat.turns and not chat.is_plain for chat in data.train)
        if start is not None:
            start.install(self.model)
        self._stop_where_replies_end()

    def _trial_ids(self) -> list[int]:
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        return [vocabulary * step // (_TRIAL_TOKENS + 1) for step in range(1, _TRIAL_TOKENS + 1)]

    def _stop_where_replies_end(self) -> None:
        config = self.model.generation_config
        own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        stops = (self.feed.template.end_of_turn, self.tokenizer.eos_token_id, *own)
        config.eos_token_id = [stop for stop in dict.fromkeys(stops) if stop is not None]

    def adapter_config(self) -> Config:
        """Every format's scale follows the weights here, so that its rate carries over to other models."""
        config = super().adapter_config()
        if isinstance(config, FacTConfig) and self.settings.scale is None and config.format not in FORMATS_WITH_INITS:
            return replace(config, scale=float(weight_gain(find_blocks(self.model))))
        return config

    def start_training(self) -> list[str]:
        if self.is_chat and not self.tokenizer.chat_template:
            note(f"{self.settings.model} has no chat template, so a line break stands between a prompt and its reply")
        return []

    def describe_input(self) -> str:
        return f"{super().describe_input()}, {'packed' if self.feed.is_packed else 'grouped by length'}"

    def record(self) -> dict[str, object]:
        return super().record() | {"is_chat": self.is_chat}

    def loss(self, batch: Batch) -> Tensor:
        return self.model(**batch, use_cache=False).loss  # with a cache, packed rows would see each other

    def terms(self, examples: Sequence[Chat]) -> int:
        return sum(map(learnt_in, self.feed.sequences(examples)))

    def amount(self, examples: Sequence[Chat]) -> int:
        return sum(map(length_of, self.feed.sequences(examples)))

    def mean_loss(self, batch: Batch) -> float:
        return self.loss(batch).item()

    def evaluate(self, runner: Runner[Chat], examples: Sequence[Chat]) -> Evaluation:
        passes = runner.passes(examples)
        counts = list(map(self.terms, passes))
        loss = math.fsum(mean * n for mean, n in zip(runner.each(self.mean_loss, passes), counts, strict=True))
        if not math.isfinite(loss):
            raise FloatingPointError(f"the held-out loss is {loss}; lower --lr or --scale")
        details: dict[str, object] = {"scored_tokens": sum(counts)}
        return Evaluation({"loss": loss / sum(counts)}, warnings=[], wrong=None, details=details, style=".4f")

    def reply(self, chat: Chat, sampling: Sampling, streams: bool = False) -> str:
        """Unless the model has learnt to chat, a lone prompt is text to go on with."""
        turns = chat.turns
        if not self.is_chat and len(turns) == 1:
            turns = (Turn(PLAIN, turns[0].text),)
        try:
            reply = reply_to(self.model, self.tokenizer, self.feed.template.prompt(turns), sampling, streams)
        except ValueError as error:
            raise ValueError(f"{chat.place}: {error}") from error
        if not reply.is_finished:
            note(f"{chat.place}: the reply is cut after {reply.tokens:,} tokens, by --max-new-tokens or the context")
        return reply.text

    def predict(self, request: Inquiry, printer: Printer) -> None:
        given = [Chat((Turn(USER, typed(text, "--text")),), place="--text") for text in request.text]
        for chat in (*given, *rows_in(request.paths, ASKING, to_answer, printer)):
            with printer.going_on():
                row = chat.turns[-1].text, self.reply(chat, Sampling(request.max_new_tokens))
                printer.result(dict(zip(self.prediction.columns, row, strict=True)), [row])

    def trial_output(self) -> Tensor:
        return self.model(torch.tensor([self._trial_ids()]), use_cache=False).logits

    def save_processors(self, folder: Path) -> None:
        if self.is_chat:
            self.tokenizer.chat_template = self.feed.template.source
        super().save_processors(folder)
