"""A PEFT LoRA folder, in our names."""

import math
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from .. import checks
from ..config import FacTConfig
from ..formats import FORMATS
from ..models.discovery.family import Block, module_at
from ..models.methods.fact_choice import placement_outside, placements_of
from ..nn.frozen import is_linear
from .fields import read_description
from .stored import AdapterError, Kept, Stored

DESCRIPTION = "adapter_config.json"
PREFIX = "base_model.model."
_PAIR = re.compile(r"(.+)\.lora_([AB])\.weight")
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")  # `bias="all"` writes a saved module's biases again

_READ = (
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
)
# The tensors show what these chose, or they matter only before or during training. Any other must be switched off.
_WITHOUT_EFFECT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "runtime_config", "eva_config", "init_lora_weights"),
)
# The other ways to start also change the backbone's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TASK_HEADS = ("classifier", "score", "qa_outputs")


def _check_options(config: Mapping[str, object]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {config.get('peft_type')!r}, and of PEFT adapters only LORA loads")
    if options := [name for name, value in config.items() if value and name not in (*_READ, *_WITHOUT_EFFECT)]:
        dora = " (DoRA)" * ("use_dora" in options)
        raise ValueError(f"it uses {', '.join(options)}{dora}, which pyfact cannot reproduce")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise ValueError(f"its init_lora_weights is {config['init_lora_weights']!r}, which changes the backbone too")


@dataclass
class PeftFolder:
    config: dict[str, object]
    tensors: dict[str, Tensor]  # by path from the model

    def _setting(self, name: str, pattern: str, path: str) -> float:
        """A pattern matches the end of a module's path, and the first one counts."""
        patterns = self.config.get(pattern) or {}
        if not isinstance(patterns, dict):
            raise TypeError(f"its {pattern} is not a dict")
        matching = [value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", path)]
        value = (matching or [self.config.get(name, 8)])[0]
        checks.check_number(name, value)
        return value

    def _scale(self, path: str, rank: float) -> float:
        return self._setting("lora_alpha", "alpha_pattern", path) / (
            math.sqrt(rank) if self.config.get("use_rslora") else rank
        )

    def _doubles_attention_output(self) -> bool:
        """Releases before 0.22 applied that update twice, and PEFT keeps the meaning of their files."""
        version = str(self.config.get("peft_version") or "0")
        release = tuple(map(int, re.findall(r"\d+", version)[:3]))
        return release < ((0, 21, 1) if "dev" in version else (0, 22, 0))

    def _pair(self, model: nn.Module, path: str) -> tuple[nn.Module, Tensor, Tensor]:
        """The layer, A, and B times its scale."""
        layer, (target, inner, _) = module_at(model, path.replace(".base_layer", "")), path.partition(".base_layer")
        if layer is None:
            raise ValueError(f"it adapts {path}, which this model does not have")
        if not is_linear(layer):
            raise ValueError(f"its target_modules hold {path}, a {type(layer).__name__}, and only linears load")
        if missing := [side for side in "AB" if f"{path}.lora_{side}.weight" not in self.tensors]:
            raise ValueError(f"it is missing {path}.lora_{missing[0]}.weight")
        a, b = (self.tensors[f"{path}.lora_{side}.weight"] for side in "AB")
        rank = self._setting("r", "rank_pattern", target)
        if a.dim() != 2 or len(a) != rank or not 1 <= rank <= FORMATS["lora"].max_rank:
            raise ValueError(
                f"its r for {path} is {rank}, and lora_A has shape {list(a.shape)}; they must agree, and be from 1 to "
                f"{FORMATS['lora'].max_rank:,}"
            )
        return (
            layer,
            a,
            b.double() * self._scale(target, rank) * (2 if inner and self._doubles_attention_output() else 1),
        )

    def _module_of(self, key: str) -> str | None:
        """The module that was trained whole, if this tensor is part of one."""
        saved = self.config.get("modules_to_save") or []
        endings = (*map(str, saved), *_TASK_HEADS) if isinstance(saved, list) else _TASK_HEADS
        steps = key.split(".")
        owners = [".".join(steps[:depth]) for depth in range(1, len(steps))]
        return next((owner for owner in owners if owner.endswith(endings)), None)

    def _add_rest(self, stored: Stored, rest: Mapping[str, Tensor]) -> None:
        """PEFT trains a copy of each saved module. Any other tensor it writes in place, and trains only if a bias."""
        kept: dict[str, Kept] = {}
        for key, tensor in rest.items():
            path = key.replace(".base_layer", "")
            module = None if "base_layer" in key else self._module_of(path)
            stored.tensors[f"head.{path}"] = tensor
            kept[module or path] = Kept(module or path, module or path, is_head=bool(module), is_tied=not module)
            if module is None and not (path.endswith("bias") and self.config.get("bias", "none") != "none"):
                stored.frozen.append(f"head.{path}")
        stored.kept = list(kept.values())

    def _stored(self, model: nn.Module, blocks: Sequence[Block]) -> Stored:
        in_blocks = {
            block.module.get_submodule(linear.path): next(placements_of(block, linear, [linear.whole]))
            for block in reversed(blocks)
            for linear in block.linears
        }
        paths = dict.fromkeys(pair[1] for pair in map(_PAIR.fullmatch, self.tensors) if pair)
        rest = {key: tensor for key, tensor in self.tensors.items() if not (_PAIR.fullmatch(key) or _COPY.search(key))}
        if others := [key for key in rest if ".lora_" in key]:
            raise ValueError(f"its target_modules hold {others[0].partition('.lora_')[0]}, which is no linear")
        if not paths:
            raise ValueError("it holds no lora_A and lora_B")
        rank = int(self._setting("r", "rank_pattern", ""))
        checks.check_count("r", rank, FORMATS["lora"].max_rank)
        scale = self._scale("", rank) or 1.0
        stored = Stored(FacTConfig("lora", rank, scale, self.config.get("lora_dropout") or 0.0), {})  # type: ignore[arg-type]
        placements = {}
        for path in paths:
            layer, a, b = self._pair(model, path)
            placement = in_blocks.get(layer) or placement_outside(path.replace(".base_layer", ""), layer)
            placements[layer] = placement._replace(rank=len(a))
            stored.tensors[f"{placement.key}.a"] = a
            stored.tensors[f"{placement.key}.b"] = b / scale
        stored.placements = [placements[layer] for layer in model.modules() if layer in placements]
        self._add_rest(stored, rest)
        return stored

    def for_model(self, model: nn.Module, blocks: Sequence[Block], check_base: bool) -> Stored:
        try:
            return self._stored(model, blocks)
        except (TypeError, re.error) as error:
            raise ValueError(f"its {DESCRIPTION} is wrong: {error}") from error


def _read_tensors(locate: Callable[[str], Path]) -> dict[str, Tensor]:
    try:
        return load_file(locate("adapter_model.safetensors"))
    except FileNotFoundError:
        tensors = torch.load(locate("adapter_model.bin"), map_location="cpu", weights_only=True)
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ValueError("it is no dict of tensors")
    return tensors


def read(locate: Callable[[str], Path]) -> PeftFolder:
    file = locate(DESCRIPTION)
    try:
        config = read_description(file)
        _check_options(config)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"cannot read the PEFT adapter {file}: {error}") from error
    try:
        tensors = _read_tensors(locate)
    except (SafetensorError, OSError, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise AdapterError(
            f"the PEFT adapter {file.parent} has no whole adapter_model.safetensors or adapter_model.bin: {error}"
        ) from error
    return PeftFolder(config, {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()})
