"""An adapter in a form that loads without pyfact."""

import json
import warnings
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from ... import checks
from ...checkpoints.lora import export_onto
from ...config import FacTConfig
from ...models.merging import merge
from ..notes import some
from ..pretrained.backbones import quietly
from ..tasks import served
from ..tasks.task import OnnxGraph, Task
from ..tasks.trained import Trained
from .export_folder import LORA_CONFIG, WEIGHTS, exporting

TARGETS = ("merged", "lora", "onnx")
BACKBONE = "backbone.safetensors"


@torch.no_grad()
def _check_finite(task: Task) -> None:
    if broken := [name for name, tensor in task.model.state_dict().items() if not tensor.isfinite().all()]:
        raise ValueError(f"not exporting: {some(broken)} holds NaN or infinity")
    if not task.trial_output().isfinite().all():
        raise ValueError("not exporting: the model's outputs are NaN or infinite")


def _write_onnx(graph: OnnxGraph, file: Path) -> None:
    free_axes = dict(enumerate(map(torch.export.Dim, graph.free_axes)))
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            torch.onnx.export(
                graph.module.requires_grad_(False).eval(),
                tuple(graph.inputs.values()),
                file,
                input_names=list(graph.inputs),
                output_names=graph.outputs,
                dynamic_shapes=tuple(free_axes for _ in graph.inputs),
                external_data=False,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"torch cannot export this model to ONNX: {cause[:300]}") from error


def _write_backbone(backbone: PreTrainedModel, draft: Path) -> None:
    """As the one shard of an index, so that nobody takes it for the trained model."""
    backbone.save_pretrained(draft)
    with safe_open((draft / WEIGHTS).rename(draft / BACKBONE), "pt") as weights:
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights.keys(), BACKBONE)}
    (draft / f"{WEIGHTS}.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_lora(task: Task, draft: Path, out: Path) -> None:
    """PEFT and transformers take the config from where they find the backbone, so another config needs a copy."""
    backbone = task.lora_backbone()
    export_onto(task.model, draft, {} if backbone is None else backbone.state_dict())
    if backbone is not None:
        _write_backbone(backbone, draft)
        config = json.loads((draft / LORA_CONFIG).read_bytes()) | {"base_model_name_or_path": str(out.resolve())}
        (draft / LORA_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def export(trained: Trained, target: str, out: Path, overwrite: bool) -> None:
    checks.check_choice("--to", target, TARGETS)
    if out.resolve() == Path(str(trained.settings.model)).resolve():
        raise ValueError(f"{out} holds the adapter's backbone; choose another --out")
    with exporting(out, overwrite) as draft, quietly():
        task = served(trained).cpu()
        _check_finite(task)
        if target == "lora":
            _write_lora(task, draft, out)
        elif target == "merged":
            merge(task.model)
            task.standalone().save_pretrained(draft)
        else:
            graph = task.onnx_graph()
            if isinstance(trained.config, FacTConfig):
                merge(task.model)
            _write_onnx(graph, draft / "model.onnx")
            task.model.config.save_pretrained(draft)  # it has the labels
        task.save_processors(draft)
