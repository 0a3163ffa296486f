"""An adapter in a form that loads without pyfact."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ... import checks
from ...checkpoints.lora import export_lora
from ...config import FacTConfig
from ...models.merging import foldable, merge
from ..media.preprocessing import Preprocess
from ..notes import note
from ..pretrained.backbones import is_timm
from ..tasks.blip import LanguageTask
from ..tasks.classification import Classification, logits_of
from ..tasks.trained import Trained
from .export_folder import exporting

TARGETS = ("merged", "lora", "onnx")


class _Logits(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return logits_of(self.model, pixel_values)


def _write_onnx(model: PreTrainedModel, size: int, file: Path) -> None:
    example = torch.zeros(2, 3, size, size)  # a batch of one would be taken for a constant
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            torch.onnx.export(
                _Logits(model.requires_grad_(False)).eval(),
                (example,),
                file,
                input_names=["pixel_values"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                external_data=False,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"torch cannot export {type(model).__name__} to ONNX: {cause[:300]}") from error


def _state_preprocessing(model: PreTrainedModel, preprocess: Preprocess) -> None:
    """A timm model's processor is read from the model's config."""
    model.config.pretrained_cfg = model.config.pretrained_cfg | {
        "input_size": [3, preprocess.size, preprocess.size],
        "mean": list(preprocess.mean),
        "std": list(preprocess.std),
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "crop_mode": "squash",
    }


def export(trained: Trained, target: str, out: Path, overwrite: bool) -> None:
    checks.check_choice("--to", target, TARGETS)
    if out.resolve() == Path(str(trained.settings.model)).resolve():
        raise ValueError(f"{out} holds the adapter's backbone; choose another --out")
    with exporting(out, overwrite) as draft:
        task = trained.served().cpu()
        model = task.model
        if target != "onnx":
            foldable(model, "export")
        elif not isinstance(task, Classification):
            raise ValueError(f"only a classifier exports to ONNX, and {trained.folder} is for {trained.kind}")
        if is_timm(model) and isinstance(task.preprocess, Preprocess):
            _state_preprocessing(model, task.preprocess)
        if target == "lora":
            export_lora(model, draft)
        elif isinstance(trained.stored.config, FacTConfig):
            merge(model)
        if target == "onnx":
            _write_onnx(model, task.preprocess.size, draft / "model.onnx")
        (model if target == "merged" else model.config).save_pretrained(draft)  # the config has the labels
        task.preprocess.as_processor(isinstance(task, LanguageTask)).save_pretrained(draft)
        if isinstance(task, LanguageTask):
            task.tokenizer.save_pretrained(draft)
    note(
        "the exported processor cannot treat transparency as pyfact does: put transparent images on white, and turn "
        "photos upright, before it sees them"
    )
