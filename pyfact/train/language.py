"""Question answering and text retrieval with BLIP, on images and on clips."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import transformers
from PIL.Image import Image
from torch import Tensor

from ..models.video import VideoBlip
from .backbones import load_pretrained, preprocess_for
from .clips import read_frames, stack_clips
from .images import Preprocess
from .loop import Metrics, Runner, Task
from .rows import Row
from .settings import Settings

DEFAULTS = {"model": "Salesforce/blip-vqa-base", "method": "uniadapter", "lr": 1e-3}
RETRIEVAL_HEADS = ("vision_proj", "text_proj", "itm_head")
CONTRASTIVE_TEMPERATURE = 0.07
MAX_ANSWER_TOKENS = 16

Batch = dict[str, Tensor]
Answer = tuple[str, list[float]]  # the text, and the frame weights behind it


def normalized_answer(answer: str) -> str:
    """Answers are compared without case, punctuation or articles."""
    words = re.findall(r"\w+", answer.casefold())
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words or answer.split())


class LanguageTask(Task[Row]):
    model_class: str
    heads: tuple[str, ...] = ()

    def __init__(
        self, settings: Settings, train: Sequence[Row], test: Sequence[Row], preprocess: Preprocess | None = None
    ) -> None:
        super().__init__()
        torch.manual_seed(settings.seed)
        model = load_pretrained(self.model_class, str(settings.model), self.heads)
        self.video = VideoBlip(model, scores=settings.frame_scores, temperature=settings.frame_temperature)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
        self.settings, self.preprocess = settings, preprocess or preprocess_for(model, settings)
        self.train_set, self.test_set = train, test
        self.check_lengths([*train, *test])

    @property
    def model(self) -> transformers.PreTrainedModel:  # type: ignore[override]
        return self.video.model

    def check_lengths(self, rows: Sequence[Row]) -> None:
        limit = self.model.config.text_config.max_position_embeddings
        for row in rows:
            for text in (row.text, row.answer or ""):
                if len(text) + 2 > limit and (length := len(self.tokenizer.tokenize(text)) + 2) > limit:
                    raise ValueError(
                        f"{row.place or 'the text'}: {length} tokens, and this model reads at most {limit}"
                    )

    def tokenize(self, texts: Sequence[str]) -> Batch:
        tokens = self.tokenizer(list(texts), padding=True, return_tensors="pt", split_special_tokens=True)
        return {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"]}

    def frames_of(self, row: Row) -> list[Image]:
        try:
            return read_frames(row.media, self.settings.frames, self.preprocess)
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}" if row.place else str(error)) from error

    def collate(self, examples: Sequence[Row]) -> Batch:
        pixels, mask = stack_clips([self.frames_of(row) for row in examples], self.preprocess)
        return {"pixel_values": pixels, "frame_mask": mask, **self.tokenize([row.text for row in examples])}


class Questions(LanguageTask):
    kind, model_class = "questions", "BlipForQuestionAnswering"

    def collate(self, examples: Sequence[Row]) -> Batch:
        return super().collate(examples) | {
            "labels": self.tokenize([row.answer or "" for row in examples])["input_ids"]
        }

    def loss(self, batch: Batch) -> Tensor:
        """Summed over each answer's tokens, so that it does not depend on how a batch is split."""
        tokens = (batch["labels"][:, 1:] != self.tokenizer.pad_token_id).sum()
        return self.video(**batch).loss * tokens / len(batch["labels"])

    def answer(self, batch: Batch) -> list[Answer]:
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        ids, weights = self.video.generate(**inputs, max_new_tokens=MAX_ANSWER_TOKENS, return_weights=True)
        return list(
            zip(self.tokenizer.batch_decode(ids[:, 1:], skip_special_tokens=True), weights.tolist(), strict=True)
        )

    def evaluate(self, runner: Runner[Row]) -> Metrics:
        return self.score(runner.map(self.answer, self.test_set))

    def score(self, answers: Sequence[Answer]) -> Metrics:
        # The tokenizer drops accents and case, so the expected answer takes the same route.
        ids = self.tokenize([row.answer or "" for row in self.test_set])["input_ids"]
        pairs = zip(answers, self.tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        hits = [bool(wanted) and normalized_answer(given) == normalized_answer(wanted) for (given, _), wanted in pairs]
        return {"accuracy": sum(hits) / len(hits)}


def _same(values: Sequence[object]) -> Tensor:
    return torch.tensor([[a == b for b in values] for a in values])


def recall_at(scores: Tensor, relevant: Tensor) -> Metrics:
    """Text-to-media recall. A tie counts against the right answer."""
    best = scores.masked_fill(~relevant, -torch.inf).max(1, keepdim=True).values
    ahead = (~(scores < best) & ~relevant).sum(1)
    return {f"R@{k}": (ahead < k).double().mean().item() for k in (1, 5, 10)}


class Retrieval(LanguageTask):
    kind, model_class, heads = "retrieval", "BlipForImageTextRetrieval", RETRIEVAL_HEADS

    def collate(self, examples: Sequence[Row]) -> Batch:
        matches = _same([row.media for row in examples]) | _same([row.text.casefold() for row in examples])
        return super().collate(examples) | {"matches": matches}

    def _encode(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Frame tokens, text CLS, and the unit vectors of each clip and each text."""
        frames = self.video.encode_frames(batch["pixel_values"], batch["frame_mask"])
        text_cls = self.video.encode_text(batch["input_ids"], batch["attention_mask"])
        per_frame, texts = self.video.project(frames, text_cls)
        return frames, text_cls, F.normalize((per_frame * batch["frame_mask"][..., None]).sum(1), dim=-1), texts

    def loss(self, batch: Batch) -> Tensor:
        """The contrastive loss, plus matching on each pair and on the hardest negative of its clip and of its text."""
        frames, text_cls, clips, texts = self._encode(batch)
        similarity, matches = texts @ clips.T / CONTRASTIVE_TEMPERATURE, batch["matches"]
        targets = matches / matches.sum(1, keepdim=True)
        contrastive = (F.cross_entropy(similarity, targets) + F.cross_entropy(similarity.T, targets)) / 2
        negatives = similarity.detach().masked_fill(matches, -torch.inf)
        own = torch.arange(len(matches), device=matches.device)
        text, clip = torch.cat([own, own, negatives.argmax(0)]), torch.cat([own, negatives.argmax(1), own])
        inputs = batch["input_ids"][text], batch["attention_mask"][text], batch["frame_mask"][clip]
        hidden, _ = self.video.fuse(frames[clip], *inputs, text_cls=text_cls[text])
        return contrastive + F.cross_entropy(self.model.itm_head(hidden[:, 0]), matches[text, clip].long())

    def clip_vectors(self, batch: Batch) -> Tensor:
        return self._encode(batch)[2].float().cpu()

    def text_vectors(self, tokens: Batch) -> tuple[Tensor, Tensor]:
        text_cls = self.video.encode_text(**tokens)
        return text_cls, F.normalize(self.model.text_proj(text_cls).float(), dim=-1).cpu()

    def match(self, clip: Batch, tokens: Batch, text_cls: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The probability that each caption matches the one clip, and the frame weights."""
        frames = self.video.encode_frames(clip["pixel_values"])
        parts = []
        for start in range(0, len(tokens["input_ids"]), 128):
            some = slice(start, start + 128)
            cls = None if text_cls is None else text_cls[some]
            parts.append(
                self.video.score_captions(
                    frames, tokens["input_ids"][some], tokens["attention_mask"][some], text_cls=cls
                )
            )
        logits = torch.cat([part.logits for part in parts if part.logits is not None])
        return logits.float().softmax(1)[:, 1].cpu(), torch.cat([part.frame_weights for part in parts]).cpu()

    def evaluate(self, runner: Runner[Row]) -> Metrics:
        """Ranks all media by similarity, then reranks each caption's best with the matching head."""
        media = list({row.media: row for row in self.test_set}.values())
        captions = list(dict.fromkeys(row.text.casefold() for row in self.test_set))
        columns, lines = {row.media: i for i, row in enumerate(media)}, {text: i for i, text in enumerate(captions)}
        relevant = torch.zeros(len(captions), len(media), dtype=torch.bool)
        for row in self.test_set:
            relevant[lines[row.text.casefold()], columns[row.media]] = True
        size = runner.batch_size
        encoded = [
            runner.call(self.text_vectors, self.tokenize(captions[i : i + size])) for i in range(0, len(captions), size)
        ]
        text_cls, texts = (torch.cat(part) for part in zip(*encoded, strict=True))
        scores = texts @ torch.stack([vector.clone() for vector in runner.map(self.clip_vectors, media)]).T
        best = scores.topk(min(self.settings.rerank, len(media)), 1).indices
        # Clips are encoded again one at a time: the tokens of all of them would not fit in memory.
        for column in best.unique().tolist():
            askers = (best == column).any(1).nonzero()[:, 0]
            tokens = self.tokenize([captions[i] for i in askers])
            scores[askers, column] += runner.call(self.match, self.collate([media[column]]), tokens, text_cls[askers])[
                0
            ]
        recall = recall_at(scores, relevant)
        return recall | {"accuracy": recall["R@1"]}


TASKS: dict[str, type[LanguageTask]] = {task.kind: task for task in (Questions, Retrieval)}
