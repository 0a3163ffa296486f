"""Clips through BLIP: frames are encoded, weighted against the text, joined, and attended to."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import checks
from ..nn.uniadapter import FrameAwareAttention
from ..ops.frames import check_mask
from ..reference import token_weights
from .cross_attention import Context, accept_contexts, mask_bias, masks_honoured, run_layers

if TYPE_CHECKING:
    from transformers import BlipPreTrainedModel
    from transformers.generation.utils import GenerateOutput


class VideoOutput(NamedTuple):
    loss: Tensor | None
    logits: Tensor | None  # [batch, answer tokens - 1, vocabulary] for answers, [batch, 2] for matching
    last_hidden_state: Tensor  # of the multimodal encoder
    frame_weights: Tensor  # [batch, frames]


def _check_text(input_ids: Tensor, attention_mask: Tensor | None, batch: int | str, name: str = "input_ids") -> None:
    checks.check_shape(name, input_ids, (batch, "tokens"))
    checks.check_shape(f"the attention mask of {name}", attention_mask, input_ids.shape)


class VideoBlip(nn.Module):
    """Question answering and matching on clips, with a `BlipForQuestionAnswering` or `BlipForImageTextRetrieval`.

    The defaults start near the pretrained model. The paper's form is `scores="dot", normalize="sum"`.

    Args:
        model: adapted or not. It is shared, not copied.
        scores: "cosine" (of projected features, where the model has projections), "dot" (of the raw CLS tokens),
            or "uniform", which switches frame-aware attention off.
        temperature: divides the scores.
        normalize: whether a clip's weights average 1 ("mean") or sum to 1 ("sum").
    """

    def __init__(
        self, model: "BlipPreTrainedModel", *, scores: str = "cosine", temperature: float = 1.0, normalize: str = "mean"
    ) -> None:
        super().__init__()
        if not (hasattr(model, "vision_model") and hasattr(model, "text_encoder")):
            raise TypeError(
                f"VideoBlip takes a BlipForQuestionAnswering or a BlipForImageTextRetrieval, not {type(model).__name__}"
            )
        checks.check_choice("scores", scores, ("cosine", "dot", "uniform"))
        widths = model.config.vision_config.hidden_size, model.config.text_config.hidden_size
        if widths[0] != widths[1] and (scores == "dot" or (scores == "cosine" and not hasattr(model, "vision_proj"))):
            raise ValueError(
                f"the encoders' CLS tokens are {widths[0]} and {widths[1]} wide, so they cannot be compared"
            )
        self.model: BlipPreTrainedModel = model
        self.scores, self.attention = scores, FrameAwareAttention(temperature, normalize)
        accept_contexts(model.text_encoder)
        if hasattr(model, "text_decoder"):
            accept_contexts(model.text_decoder.bert)
        self.training = model.training

    def encode_frames(self, pixel_values: Tensor, frame_mask: Tensor | None = None) -> Tensor:
        """[batch, frames, 3, H, W] to [batch, frames, tokens, d]. A batch of images is taken as clips of one frame."""
        clips = pixel_values[:, None] if pixel_values.dim() == 4 else pixel_values
        checks.check_shape("pixel_values", clips, ("batch", "frames", 3, "height", "width"))
        checks.check_count("the number of frames", clips.shape[1], checks.MAX_FRAMES)
        check_mask("frame_mask", frame_mask, clips.shape[:2], clips.device)
        if frame_mask is not None:
            clips = clips.where(frame_mask[..., None, None, None], 0)
        tokens = self.model.vision_model(pixel_values=clips.flatten(0, 1), interpolate_pos_encoding=True)[0]
        return tokens.unflatten(0, clips.shape[:2])

    def encode_text(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The CLS token of the text alone, [batch, d]."""
        _check_text(input_ids, attention_mask, "batch")
        return self.model.text_encoder(input_ids=input_ids, attention_mask=attention_mask)[0][:, 0]

    def project(self, frames: Tensor, text_cls: Tensor) -> tuple[Tensor, Tensor]:
        """Unit vectors for each frame and each text, through the model's projections if it has them."""
        frame_cls = frames[:, :, 0]
        if hasattr(self.model, "vision_proj"):
            frame_cls, text_cls = self.model.vision_proj(frame_cls), self.model.text_proj(text_cls)
        return F.normalize(frame_cls, dim=-1), F.normalize(text_cls, dim=-1)

    def _scored(
        self, frames: Tensor, input_ids: Tensor, attention_mask: Tensor | None, text_cls: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What each frame and each text is scored by."""
        if self.scores == "uniform" or frames.shape[1] == 1:  # a single frame has weight 1 whatever the text
            return frames.new_zeros((*frames.shape[:2], 1)), frames.new_zeros((len(input_ids), 1))
        checks.check_shape("text_cls", text_cls, (len(input_ids), self.model.config.text_config.hidden_size))
        text_cls = self.encode_text(input_ids, attention_mask) if text_cls is None else text_cls
        return self.project(frames, text_cls) if self.scores == "cosine" else (frames[:, :, 0], text_cls)

    def fuse(
        self,
        frames: Tensor,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        frame_mask: Tensor | None = None,
        *,
        text_cls: Tensor | None = None,
        fold: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The multimodal encoder's states and the frame weights, for encoded frames and one text per clip.

        With `fold` there is one clip for all the texts, and the weighted frames are never built.
        """
        checks.check_shape("frames", frames, (1 if fold else "batch", "frames", "tokens", "d"))
        _check_text(input_ids, attention_mask, "captions" if fold else len(frames))
        check_mask("frame_mask", frame_mask, frames.shape[:2], frames.device)
        frame_cls, text = self._scored(frames, input_ids, attention_mask, text_cls)
        tokens = frames.shape[2]
        context = Context(
            None if frame_mask is None else mask_bias(frame_mask.repeat_interleave(tokens, 1), frames.dtype)
        )
        if fold:
            each = (len(text), *frames.shape[1:2])
            mask = None if frame_mask is None else frame_mask.expand(each)
            _, weights = self.attention(frame_cls.expand(*each, -1)[:, :, None], text, mask, return_weights=True)
            context.token_weights = token_weights(weights, tokens).flatten(1)
            states = (frames if frame_mask is None else frames.where(frame_mask[..., None, None], 0)).flatten(1, 2)
        else:
            states, weights = self.attention(frames, text, frame_mask, frame_cls=frame_cls, return_weights=True)
        allowed = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return run_layers(self.model.text_encoder, input_ids, allowed[:, None], states, context), weights

    def forward(
        self,
        pixel_values: Tensor,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        frame_mask: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> VideoOutput:
        """`labels` are tokenised answers, padded with the pad token or -100; or, for matching, 1 for a match and 0."""
        _check_text(input_ids, attention_mask, len(pixel_values))
        hidden, weights = self.fuse(self.encode_frames(pixel_values, frame_mask), input_ids, attention_mask, frame_mask)
        if hasattr(self.model, "itm_head"):
            logits = self.model.itm_head(hidden[:, 0])
            return VideoOutput(None if labels is None else F.cross_entropy(logits, labels), logits, hidden, weights)
        if labels is None:
            return VideoOutput(None, None, hidden, weights)
        logits, targets = self._answer_logits(hidden, attention_mask, labels)
        return VideoOutput(F.cross_entropy(logits.flatten(0, 1), targets.flatten()), logits, hidden, weights)

    def _answer_logits(self, hidden: Tensor, question_mask: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
        _check_text(labels, None, len(hidden), "labels")
        if labels.shape[1] < 2:
            raise ValueError("labels must hold each answer as the tokenizer gives it, with its first and last token")
        model, pad = self.model, self.model.decoder_pad_token_id
        # `generate` starts from the decoder's own first token, not the tokenizer's, so training does too.
        inputs = F.pad(
            labels[:, 1:-1].masked_fill(labels[:, 1:-1] < 0, pad), (1, 0), value=model.decoder_start_token_id
        )
        causal = inputs.new_ones(1, inputs.shape[1], inputs.shape[1]).tril()
        context = Context(None if question_mask is None else mask_bias(question_mask, hidden.dtype))
        states = run_layers(model.text_decoder.bert, inputs, causal, hidden, context)
        return model.text_decoder.cls(states), labels[:, 1:].masked_fill(labels[:, 1:] == pad, -100)

    @torch.no_grad()
    def generate(
        self,
        pixel_values: Tensor,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        frame_mask: Tensor | None = None,
        *,
        return_weights: bool = False,
        **options: object,
    ) -> "GenerateOutput | Tensor | tuple[GenerateOutput | Tensor, Tensor]":
        """The answers' token ids. `options` go to transformers' `generate`."""
        model = self.model
        if not hasattr(model, "text_decoder"):
            raise TypeError(f"a {type(model).__name__} has no decoder; answers need a BlipForQuestionAnswering")
        output = self(pixel_values, input_ids, attention_mask, frame_mask)
        with masks_honoured(model.text_decoder.bert):
            answers = model.text_decoder.generate(
                input_ids=input_ids.new_full((len(input_ids), 1), model.decoder_start_token_id),
                encoder_hidden_states=output.last_hidden_state,
                encoder_attention_mask=torch.ones_like(input_ids) if attention_mask is None else attention_mask,
                **{"eos_token_id": model.config.text_config.sep_token_id, "pad_token_id": model.decoder_pad_token_id}
                | options,
            )
        return (answers, output.frame_weights) if return_weights else answers

    def score_captions(
        self,
        frames: Tensor,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        frame_mask: Tensor | None = None,
        *,
        text_cls: Tensor | None = None,
        fold: bool = True,
    ) -> VideoOutput:
        """Many captions against one encoded clip, [frames, tokens, d] or a batch of one.

        `logits` are the matching head's, if the model has one. `fold=False` builds the weighted frames for each
        caption, as `forward` does: the same result at several times the time and memory.
        """
        frames = frames[None] if frames.dim() == 3 else frames
        frame_mask = frame_mask[None] if frame_mask is not None and frame_mask.dim() == 1 else frame_mask
        checks.check_shape("frames", frames, (1, "frames", "tokens", "d"), " (one encoded clip)")
        check_mask("frame_mask", frame_mask, frames.shape[:2], frames.device)
        if not fold:
            frames = frames.expand(len(input_ids), -1, -1, -1)
            frame_mask = None if frame_mask is None else frame_mask.expand(len(input_ids), -1)
        hidden, weights = self.fuse(frames, input_ids, attention_mask, frame_mask, text_cls=text_cls, fold=fold)
        logits = self.model.itm_head(hidden[:, 0]) if hasattr(self.model, "itm_head") else None
        return VideoOutput(None, logits, hidden, weights)
