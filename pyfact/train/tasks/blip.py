"""What question answering and text retrieval share: BLIP, on images and on clips."""

import functools
from collections.abc import Sequence

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from ...models.video import VideoBlip
from ..data.examples import Row, Splits
from ..media.clips import read_frames
from ..media.decoded import Decoded
from ..media.preprocessing import preprocess_for, stored_preprocessing
from ..pretrained.backbones import load_pretrained
from ..run.graphs import Batch
from ..settings import Settings
from .task import Task

DEFAULTS = {"model": "Salesforce/blip-vqa-base", "method": "uniadapter", "lr": 1e-3}


class LanguageTask(Task[Row]):
    model_class: str
    heads: tuple[str, ...] = ()

    def __init__(self, settings: Settings, data: Splits[Row], stored_preprocess: dict | None = None) -> None:
        super().__init__()
        torch.manual_seed(settings.seed)
        model = load_pretrained(self.model_class, str(settings.model), self.heads)
        self.video = VideoBlip(model, scores=settings.frame_scores, temperature=settings.frame_temperature)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
        self.settings, self.data = settings, data
        if stored_preprocess is None:
            self.preprocess = preprocess_for(model, settings)
        else:
            self.preprocess = stored_preprocessing(stored_preprocess, model, settings)
        self.decoded = Decoded(functools.partial(read_frames, count=settings.frames, preprocess=self.preprocess))
        self.check_lengths(data.all)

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

    def collate(self, examples: Sequence[Row]) -> Batch:
        clips = [self.decoded(row.media) for row in examples]
        pixels = self.preprocess.normalize(pad_sequence(clips, batch_first=True))
        mask = torch.arange(pixels.shape[1]) < torch.tensor([len(clip) for clip in clips])[:, None]
        return {"pixel_values": pixels, "frame_mask": mask, **self.tokenize([row.text for row in examples])}
