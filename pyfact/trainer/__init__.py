"""transformers' Trainer, with checkpoints that hold the adapter and not the backbone."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME

from ..checkpoints import format as adapter_format
from ..checkpoints.loading import install
from ..checkpoints.saving import save_adapter
from ..checkpoints.stored import AdapterError
from ..compat.transformers import HAS_ADAPTER, keep_to_one_gpu
from ..config import structure_of
from ..models.state.holder import require_holder
from . import sft_loss, with_trl
from .snapshot import Snapshot, moving_tensors

_REFERENCE_FILE = "reference.safetensors"


class AdapterTrainer(Trainer):
    """Each checkpoint is an adapter folder, with the optimiser's state beside it. Adapt the model first.

    It mixes with other trainers: `class Mine(pyfact.AdapterTrainer, trl.DPOTrainer)`. Where they need a reference,
    it is the model as it was when training began, on the same backbone tensors.
    """

    def __init__(self, model: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        self._marked: list[nn.Module] | None = []
        self._as_given: list[tuple[Tensor, Tensor]] = []
        self._reference: Snapshot | None = None
        try:
            if model is not None and with_trl.classes_of(self):
                self._init_with_trl(model, args, kwargs)
            else:
                super().__init__(None if model is None else self._admit(model), *args, **kwargs)
        finally:
            for marked in self._marked:
                vars(marked).pop(HAS_ADAPTER)
            self._marked = None
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError("AdapterTrainer does not support FSDP or DeepSpeed; transformers' own Trainer does")

    def _init_with_trl(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._admit(model)
        classes = with_trl.classes_of(self)
        arguments = with_trl.named_arguments(classes, args, kwargs)
        with_trl.check(classes, model, arguments)
        self._as_given = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
        reference = with_trl.ReferenceMaker()
        with reference.supplied(classes, model, arguments):
            super().__init__(model, **{name: value for name, value in arguments.items() if value is not None})
        self._reference = reference.snapshot

    def _admit(self, model: nn.Module) -> nn.Module:
        require_holder(model)
        if self._marked is not None and HAS_ADAPTER not in vars(model):
            vars(model)[HAS_ADAPTER] = True
            self._marked.append(model)
        return model

    def call_model_init(self, trial: object = None) -> nn.Module:
        return self._admit(super().call_model_init(trial))

    def _validate_args(self) -> None:
        """Trainer calls this once it has placed the model, and before it fixes the batch size."""
        super()._validate_args()
        for parameter, data in self._as_given:  # on a quantised backbone, TRL has rounded them to bf16
            if parameter.dtype != data.dtype and parameter.shape == data.shape:
                parameter.data = data.to(parameter.device)
        self._as_given = []
        if self.args.n_gpu > 1:
            self._keep_to_one_gpu()

    def _keep_to_one_gpu(self) -> None:
        """DataParallel's replicas would all use the first GPU's factors. A step keeps the rows of every GPU."""
        args = self.args
        gpus = args.n_gpu
        has_own_loss = self.compute_loss_func is not None or type(self).compute_loss is not Trainer.compute_loss
        if has_own_loss and not with_trl.classes_of(self):
            # DataParallel shows such a loss the whole batch, whose rows it may compare.
            args.per_device_train_batch_size *= gpus
            args.per_device_eval_batch_size *= gpus
        else:
            args.gradient_accumulation_steps *= gpus
        keep_to_one_gpu(args)
        rows = args.train_batch_size * args.gradient_accumulation_steps
        warnings.warn(
            f"AdapterTrainer trains on one of the {gpus} visible GPUs, with the {rows} rows a step that all would "
            "have had. Launch with torchrun to use them all.",
            stacklevel=2,
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._reference is not None and self.state.global_step == 0:
            self._set_reference(self._reference, moving_tensors(self._reference.source))
        return super().train(*args, **kwargs)

    def compute_loss_context_manager(self) -> ExitStack:
        contexts = ExitStack()
        contexts.enter_context(super().compute_loss_context_manager())
        if sft_loss.suits(self):
            contexts.enter_context(sft_loss.fused(self.model))
        return contexts

    def _set_reference(self, reference: Snapshot, values: dict[str, Tensor]) -> None:
        if reference.take(values):
            self.precompute_ref_logps = False  # any that TRL has worked out are another reference's

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._reference is not None and self.args.should_save:
            save_file(self._reference.state(), Path(output_dir, _REFERENCE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if self._reference is not None and checkpoint is not None and Path(checkpoint, _REFERENCE_FILE).is_file():
            self._set_reference(self._reference, load_file(Path(checkpoint, _REFERENCE_FILE)))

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
        if not any(Path(resume_from_checkpoint, name).is_file() for name in adapter_format.DESCRIPTIONS):
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # a plain Trainer's, with the whole model
            return
        model = self.model if model is None else model
        stored, config = adapter_format.read(Path(resume_from_checkpoint)), require_holder(model)[1].config
        if structure_of(stored.config) != structure_of(config):
            raise AdapterError(
                f"cannot resume from {resume_from_checkpoint}: it has {stored.config}, and the model has {config}"
            )
        if stored.config is not None and stored.config.scale != config.scale:
            warnings.warn(f"the run goes on at its checkpoint's scale, {stored.config.scale}", stacklevel=2)
        install(model, stored, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Trainer copies only the file names that it knows into the folder that it uploads."""
        if self.is_world_process_zero() and (self.push_in_progress is None or self.push_in_progress.is_done()):
            save_adapter(self.model, self.args.output_dir)
        super()._push_from_checkpoint(checkpoint_folder)
