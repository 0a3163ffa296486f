"""Text-to-media retrieval with BLIP."""

from collections.abc import Collection, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.records import ANY_MEDIA, Record, tidy
from ..data.tables import Columns
from ..notes import printable
from ..results.printer import Cell, Printer
from ..results.scores import Evaluation, against_chance
from .blip import BlipTask, ClipFeed, Row
from .feed import Batch
from .runner import Runner
from .task import Criterion, Inquiry, PredictionForm

CONTRASTIVE_TEMPERATURE = 0.07
CAPTIONS_AT_ONCE = 128


def _same(values: Sequence[object]) -> Tensor:
    return torch.tensor([[a == b for b in values] for a in values])


def _similarities(texts: Tensor, clips: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A band of captions against all media at a time: the whole matrix would grow with the square of the data."""
    for start in range(0, len(texts), CAPTIONS_AT_ONCE):
        band = slice(start, start + CAPTIONS_AT_ONCE)
        yield band, texts[band] @ clips.T


def candidates_of(texts: Tensor, clips: Tensor, count: int) -> Tensor:
    """Each caption's most similar media, [captions, count]."""
    best = torch.empty(len(texts), min(count, len(clips)), dtype=torch.long)
    for band, scores in _similarities(texts, clips):
        best[band] = scores.topk(best.shape[1], 1).indices
    return best


def ranks_of(
    texts: Tensor, clips: Tensor, candidates: Tensor, bonus: Tensor, relevant: Sequence[Collection[int]]
) -> Tensor:
    """The place, from 1, of each caption's first relevant medium. A tie counts against it."""
    ranks = torch.empty(len(texts), dtype=torch.long)
    for band, scores in _similarities(texts, clips):
        scores.scatter_add_(1, candidates[band], bonus[band])
        right = torch.zeros_like(scores, dtype=torch.bool)
        for row, columns in zip(right, relevant[band], strict=True):
            row[list(columns)] = True
        best = scores.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
        ranks[band] = 1 + (~(scores < best) & ~right).sum(1)
    return ranks


def _row(record: Record) -> Row:
    return Row(record.media(), tidy(record.text("caption")), place=record.place)


class _CaptionFeed(ClipFeed):
    def collate(self, examples: Sequence[Row], fetched: Sequence[object], training: bool) -> Batch:
        matches = _same([row.media for row in examples]) | _same([row.text.casefold() for row in examples])
        return super().collate(examples, fetched, training) | {"matches": matches}


class Retrieval(BlipTask):
    kind = "retrieval"
    columns = (Columns(kind, deciding="caption", beside=ANY_MEDIA, example=_row),)
    prediction = PredictionForm(
        columns=("file", "caption", "probability"), needed=("paths", "caption"), optional=("plot",)
    )
    criterion = Criterion("R@1")
    heads = ("vision_proj", "text_proj", "itm_head")
    model_class = "BlipForImageTextRetrieval"
    feed_class = _CaptionFeed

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
        # A copy, since a view would keep the states of all the caption's tokens alive.
        return text_cls.clone(), F.normalize(self.model.text_proj(text_cls).float(), dim=-1).cpu()

    def match(self, clip: Batch, tokens: Batch, text_cls: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The probability that each caption matches the one clip, and the frame weights."""
        frames = self.video.encode_frames(clip["pixel_values"])
        parts = []
        for start in range(0, len(tokens["input_ids"]), CAPTIONS_AT_ONCE):
            some = slice(start, start + CAPTIONS_AT_ONCE)
            cls = None if text_cls is None else text_cls[some]
            parts.append(
                self.video.score_captions(
                    frames, tokens["input_ids"][some], tokens["attention_mask"][some], text_cls=cls
                )
            )
        logits = torch.cat([part.logits for part in parts if part.logits is not None])
        return logits.float().softmax(1)[:, 1].cpu(), torch.cat([part.frame_weights for part in parts]).cpu()

    def _matching(
        self, runner: Runner[Row], media: Sequence[Row], captions: Sequence[str], text_cls: Tensor, candidates: Tensor
    ) -> Tensor:
        """The matching head's probability for each caption and each of its candidates."""
        probabilities, flat = torch.zeros(candidates.numel()), candidates.flatten()
        # Clips are encoded again one at a time: the tokens of all of them would not fit in memory.
        for row, places in zip(
            media, flat.argsort(stable=True).split(flat.bincount(minlength=len(media)).tolist()), strict=True
        ):
            if len(places):
                askers = places // candidates.shape[1]
                tokens = self.feed.tokenize([captions[i] for i in askers])
                probabilities[places] = runner.call(self.match, self.collate([row]), tokens, text_cls[askers])[0]
        return probabilities.view_as(candidates)

    def evaluate(self, runner: Runner[Row], examples: Sequence[Row]) -> Evaluation:
        """Ranks all media by similarity, then reranks each caption's best with the matching head."""
        media = list({row.media: row for row in examples}.values())
        column_of = {row.media: column for column, row in enumerate(media)}
        relevant: dict[str, set[int]] = {}
        for row in examples:
            relevant.setdefault(row.text.casefold(), set()).add(column_of[row.media])
        captions, size = list(relevant), runner.batch_size
        encoded = [
            runner.call(self.text_vectors, self.feed.tokenize(captions[i : i + size]))
            for i in range(0, len(captions), size)
        ]
        text_cls, texts = (torch.cat(part) for part in zip(*encoded, strict=True))
        clips = torch.stack([vector.clone() for vector in runner.map(self.clip_vectors, media)])
        candidates = candidates_of(texts, clips, self.settings.rerank)
        bonus = self._matching(runner, media, captions, text_cls, candidates)
        ranks = ranks_of(texts, clips, candidates, bonus, list(relevant.values()))

        recall = {f"R@{k}": (ranks <= k).double().mean().item() for k in (1, 5, 10)}
        chance = sum(map(len, relevant.values())) / (len(captions) * len(media))
        rank_of = dict(zip(captions, ranks.tolist(), strict=True))
        wrong: list[dict[str, object]] = [
            {"file": printable(row.media), "caption": row.text, "rank": rank}
            for row in examples
            if (rank := rank_of[row.text.casefold()]) > 1
        ]
        doubts = against_chance(recall["R@1"], chance, chance * (1 - chance) / len(captions))
        return Evaluation(recall, doubts, wrong, details={"accuracy": recall["R@1"]})

    def readings(self, clip: Tensor, tokens: Batch) -> list[tuple[Cell, list[float]]]:
        probabilities, weights = self.match({"pixel_values": clip}, tokens)
        return list(zip(probabilities.tolist(), weights.tolist(), strict=True))

    def predict(self, request: Inquiry, printer: Printer) -> None:
        self.read(request, request.caption, printer)
