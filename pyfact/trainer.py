"""transformers' Trainer, with checkpoints that hold the adapter and not the backbone."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME

from .checkpoints import format as adapter_format
from .checkpoints.adapter import install, save_adapter
from .models.holder import require_holder

# Without it, Trainer takes a quantised model for one that has nothing to train.
_HAS_ADAPTER = "_hf_peft_config_loaded"


class AdapterTrainer(Trainer):
    """Each checkpoint is an adapter folder, with the optimiser's state beside it. Adapt the model first.

    It mixes with other trainers: `class Mine(pyfact.AdapterTrainer, transformers.Seq2SeqTrainer)`.
    """

    def __init__(self, model: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        self._marked: list[nn.Module] | None = []
        try:
            super().__init__(None if model is None else self._admit(model), *args, **kwargs)
        finally:
            for marked in self._marked:
                vars(marked).pop(_HAS_ADAPTER)
            self._marked = None
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError("AdapterTrainer does not support FSDP or DeepSpeed; transformers' own Trainer does")

    def _admit(self, model: nn.Module) -> nn.Module:
        require_holder(model)
        if self._marked is not None and _HAS_ADAPTER not in vars(model):
            vars(model)[_HAS_ADAPTER] = True
            self._marked.append(model)
        return model

    def call_model_init(self, trial: object = None) -> nn.Module:
        return self._admit(super().call_model_init(trial))

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        save_adapter(self.model, folder)
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not Path(resume_from_checkpoint, adapter_format.DESCRIPTION).is_file():
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # a plain Trainer's, with the whole model
            return
        model = self.model if model is None else model
        stored, config = adapter_format.read(Path(resume_from_checkpoint)), require_holder(model)[1].config
        if stored.config != config:
            raise adapter_format.AdapterError(
                f"cannot resume from {resume_from_checkpoint}: it has {stored.config}, and the model has {config}"
            )
        install(model, stored, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Trainer copies only the file names that it knows into the folder that it uploads."""
        if self.is_world_process_zero() and (self.push_in_progress is None or self.push_in_progress.is_done()):
            save_adapter(self.model, self.args.output_dir)
        super()._push_from_checkpoint(checkpoint_folder)
