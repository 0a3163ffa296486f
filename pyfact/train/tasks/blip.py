"""What question answering and text retrieval share: BLIP, on images and on clips."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
import transformers
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...video.blip import VideoBlip
from ..data.examples import Splits
from ..media.clips import read_frames
from ..media.folders import files_in, is_image, is_video
from ..media.preprocessing import Preprocessing, preprocess_for, stored_preprocessing
from ..media.references import Media
from ..pretrained.backbones import load_pretrained, native_size
from ..pretrained.resizing import fixed_at_size
from ..results.plots import Strip, plot_frames
from ..results.printer import Cell, Printer
from ..settings import Settings
from .feed import Batch
from .on_media import MediaFeed, MediaTask
from .task import Inquiry
from .trained import Trained


class Row(NamedTuple):
    media: Media
    text: str
    answer: str | None = None  # None makes the text a caption
    place: str = ""

    @property
    def content(self) -> Media:
        return self.media

    @property
    def prompt(self) -> str:
        return "" if self.answer is None else self.text

    @property
    def stratum(self) -> None:
        return None


class ClipFeed(MediaFeed[Row]):
    def __init__(self, preprocess: Preprocessing, frames: int, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(preprocess, functools.partial(read_frames, count=frames, preprocess=preprocess))
        self.tokenizer = tokenizer

    def tokenize(self, texts: Sequence[str]) -> Batch:
        tokens = self.tokenizer(list(texts), padding=True, return_tensors="pt", split_special_tokens=True)
        return {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"]}

    def collate(self, examples: Sequence[Row], fetched: Sequence[object], training: bool) -> Batch:
        clips = self.pixels(examples, fetched)
        pixels = self.preprocess.normalize(pad_sequence(clips, batch_first=True))
        mask = torch.arange(pixels.shape[1]) < torch.tensor([len(clip) for clip in clips])[:, None]
        return {"pixel_values": pixels, "frame_mask": mask, **self.tokenize([row.text for row in examples])}


def _clips(paths: Sequence[Path]) -> Iterator[Path]:
    """A folder of images is the frames of one clip; one without any gives its videos."""
    for path in paths:
        files = list(files_in(path)) if path.is_dir() else []
        yield from [path] if any(map(is_image, files)) else list(filter(is_video, files)) or [path]


def _frame_tokens(model: PreTrainedModel, pixels: Tensor, stretched: bool) -> Tensor:
    return model.vision_model(pixel_values=pixels, interpolate_pos_encoding=stretched)[0]


class BlipTask(MediaTask[Row]):
    defaults = {"model": "Salesforce/blip-vqa-base", "method": "uniadapter", "lr": 1e-3}
    inherited = ("frames", "frame_scores", "frame_temperature", "rerank")
    heads: ClassVar[tuple[str, ...]] = ()
    model_class: ClassVar[str]
    feed_class: ClassVar[type[ClipFeed]]

    feed: ClipFeed

    def __init__(self, settings: Settings, data: Splits[Row], start: Trained | None = None) -> None:
        super().__init__(settings, data)
        self.video = VideoBlip(self._pretrained(), scores=settings.frame_scores, temperature=settings.frame_temperature)
        if start is not None and start.record:
            preprocess = stored_preprocessing(start.record["preprocess"], self.model, settings)
        else:
            preprocess = preprocess_for(self.model, settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
        self.feed = self.feed_class(preprocess, settings.frames, tokenizer)
        self.check_scorable(data.all)
        if start is not None:
            start.install(self.model)

    def _pretrained(self) -> PreTrainedModel:
        return load_pretrained(self.model_class, str(self.settings.model), self.heads)

    @property
    def model(self) -> PreTrainedModel:  # type: ignore[override]
        return self.video.model

    def _check_length(self, text: str, place: str) -> None:
        limit = self.model.config.text_config.max_position_embeddings
        if len(text) + 2 > limit and (length := len(self.feed.tokenizer.tokenize(text)) + 2) > limit:
            raise ValueError(f"{place or 'the text'}: {length} tokens, and this model reads at most {limit}")

    def check_scorable(self, examples: Sequence[Row]) -> None:
        for row in examples:
            self._check_length(row.text, row.place)
            self._check_length(row.answer or "", row.place)

    def readings(self, clip: Tensor, tokens: Batch) -> list[tuple[Cell, list[float]]]:
        """For each text about one clip: what `predict` prints, and the frame weights."""
        raise NotImplementedError

    def read(self, request: Inquiry, texts: Sequence[str], printer: Printer) -> None:
        for text in texts:
            self._check_length(text, "")
        tokens = send_to_device(self.feed.tokenize(texts), self.model.device)
        strips = []
        for file in _clips(request.paths):
            frames = self.feed.decoded.attempt(file)
            if isinstance(frames, str):
                printer.failure(frames)
                continue
            clip = self.preprocess.normalize(frames[None]).to(self.model.device)
            for text, (result, weights) in zip(texts, self.readings(clip, tokens), strict=True):
                row = (str(file), text, result)
                printer.result(dict(zip(self.prediction.columns, row, strict=True)), [row])
                if request.plot:
                    shown = result if isinstance(result, str) else f"{result:.4f}"
                    strips.append(Strip(title=f"{text}  →  {shown}", frames=frames, weights=weights))
        if request.plot and strips:
            plot_frames(strips, request.plot)

    def trial_output(self) -> Tensor:
        return _frame_tokens(self.model, self.blank_pixels(1), stretched=True)

    def standalone(self) -> PreTrainedModel:
        return fixed_at_size(self.model, self.preprocess.size, _frame_tokens)

    def lora_backbone(self) -> PreTrainedModel | None:
        if self.preprocess.size == native_size(self.model):
            return None
        return fixed_at_size(self._pretrained(), self.preprocess.size, _frame_tokens)

    def save_processors(self, folder: Path) -> None:
        self.preprocess.as_processor(transformers.BlipImageProcessor).save_pretrained(folder)
        self.feed.tokenizer.save_pretrained(folder)
