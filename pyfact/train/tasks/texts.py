"""What the tasks that label texts share, with one class to a text or with any number of labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.examples import LabelledText, Splits
from ..data.records import Record
from ..pretrained.classifiers import load_text_classifier
from ..pretrained.text_models import max_length_for
from ..results.printer import Printer
from ..settings import Settings
from ..text.packing import length_groups, padded
from ..text.tokens import Encoded, Tokens, as_tokens, cut_remark, length_of
from .feed import Batch
from .labelling import PREDICTED_AT_ONCE, Labelling, Targets
from .on_text import TextTask, TokenFeed, rows_in, typed
from .runner import groups_of
from .task import Inquiry, OnnxGraph, PredictionForm
from .trained import Trained

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_UNKNOWN = 0.25  # of a text's tokens
_FOREIGN = "have much that the tokenizer does not know, so a --model for their language would do better"
_INPUTS = ("input_ids", "attention_mask")
_TRIAL = (LabelledText("a a a", ()), LabelledText("a a a a a a", ()))  # of two lengths, so that one is padded


class TextFeed(TokenFeed[LabelledText]):
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, targets: Targets, max_length: int, tokens_per_pass: int | None
    ) -> None:
        super().__init__(max_length, tokens_per_pass)
        if max_length <= (special := tokenizer.num_special_tokens_to_add()):
            raise ValueError(f"--max-length must leave room for text beside this model's {special} special tokens")
        self.tokenizer = tokenizer
        self.targets = targets

    def said(self, example: LabelledText) -> str:
        return example.content

    def encode(self, example: LabelledText) -> Encoded:
        ids = self.tokenizer(example.content, verbose=False).input_ids
        if not ids:
            raise ValueError(f"{example.place}: the tokenizer reads nothing in this text")
        is_cut = len(ids) > self.max_length
        if is_cut:  # by the tokenizer, which keeps the token that closes a text
            ids = self.tokenizer(example.content, truncation=True, max_length=self.max_length).input_ids
        tokens = as_tokens(input_ids=ids, attention_mask=[1] * len(ids))
        is_foreign = ids.count(self.tokenizer.unk_token_id) > _MOST_UNKNOWN * len(ids)
        return Encoded([tokens], remarks=[cut_remark(self.max_length)] * is_cut + [_FOREIGN] * is_foreign)

    def fetch(self, example: LabelledText) -> Tokens:
        return self.encoded(example).pieces[0]

    def passes(self, examples: Sequence[LabelledText]) -> list[Sequence[LabelledText]]:
        lengths = [length_of(self.fetch(example)) for example in examples]
        return [[examples[index] for index in group] for group in length_groups(lengths, self.tokens_per_pass)]

    def inputs(self, examples: Sequence[LabelledText]) -> Batch:
        return padded(list(map(self.fetch, examples)), self.tokenizer.pad_token_id)

    def collate(self, examples: Sequence[LabelledText], fetched: Sequence, training: bool) -> Batch:
        return padded(fetched, self.tokenizer.pad_token_id) | {"labels": self.targets(examples)}


class _Logits(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def _unlabelled(record: Record) -> LabelledText:
    return LabelledText(record.prose("text"), (), record.place)


class TextLabelling(TextTask[LabelledText], Labelling[LabelledText]):
    defaults = {"model": DEFAULT_MODEL, "method": "tt", "lr": 3e-3, "steady": True}
    prediction = PredictionForm(columns=("text", "label", "probability"), optional=("text", "top_k"))
    switches = ("balance", "max_length", "tokens_per_pass")
    unit = "texts"

    feed: TextFeed

    def __init__(self, settings: Settings, data: Splits[LabelledText], start: Trained | None = None) -> None:
        super().__init__(settings, data, start)
        max_length = max_length_for(self.model, settings.max_length)
        self.feed = TextFeed(self.tokenizer, self.targets, max_length, settings.tokens_per_pass)

    def pretrained(self, classes: Sequence[str]) -> PreTrainedModel:
        return load_text_classifier(str(self.settings.model), classes)

    def load(self, classes: Sequence[str], start: Trained | None) -> None:
        super().load(classes, start)
        self.load_tokenizer(start, split_special_tokens=True, padding_side="right", truncation_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        if self.tokenizer.pad_token is None:
            raise ValueError(f"the tokenizer of {self.settings.model} has no token to pad with")
        self._stating_padding(self.model)

    def _stating_padding(self, model: PreTrainedModel) -> PreTrainedModel:
        """A decoder classifies by its last token that is no padding."""
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        return model

    @torch.no_grad()
    def start_training(self) -> list[str]:
        """A new head starts at the classes' frequencies. Otherwise the adapter learns those, by ignoring the text."""
        for head in self.class_layers():
            if head.bias is not None and self.settings.start is None and not self.settings.balance:
                head.bias.copy_(self.prior_logits())
        return super().start_training()

    def logits(self, batch: Batch) -> Tensor:
        return self.model(**{name: batch[name] for name in _INPUTS}).logits

    def naming(self, example: LabelledText, index: int) -> dict[str, object]:
        return {"text": example.content, "place": example.place}

    def predict(self, request: Inquiry, printer: Printer) -> None:
        texts = [LabelledText(typed(text, "--text"), (), "--text") for text in request.text]
        texts += rows_in(request.paths, ["text"], _unlabelled, printer)
        self.feed.note_remarks(texts)
        for group in groups_of(texts, PREDICTED_AT_ONCE):
            found: dict[LabelledText, np.ndarray] = {}
            for members in self.feed.passes(group):
                probabilities = self.probabilities(send_to_device(self.feed.inputs(members), self.model.device))
                found |= dict(zip(members, probabilities, strict=True))
            for example in group:
                self.print_labels(example.content, found[example], request.top_k, printer)

    def trial_output(self) -> Tensor:
        return self.logits(self.feed.inputs(_TRIAL))

    def lora_backbone(self) -> PreTrainedModel:
        return self._stating_padding(super().lora_backbone())

    def onnx_graph(self) -> OnnxGraph:
        self.model.config.use_cache = False
        inputs = self.feed.inputs(_TRIAL)
        return OnnxGraph(_Logits(self.model), inputs, outputs=["logits"], free_axes=("batch", "tokens"))

    def save_processors(self, folder: Path) -> None:
        self.tokenizer.model_max_length = self.feed.max_length  # so that `truncation=True` cuts as training did
        super().save_processors(folder)
