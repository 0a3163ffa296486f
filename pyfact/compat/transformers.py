"""What pyfact knows of transformers beyond its documented interface. Nothing here imports it unless a model has."""

import functools
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

ATTENTION_IMPLEMENTATION = "_attn_implementation"  # of a config
EXPERTS_IMPLEMENTATION = "_experts_implementation"  # of a config
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # of a block
CHECKPOINTS_WITH_CACHE = "_can_checkpoint_with_cache"  # of a block
LOSS_FUNCTION = "_loss_function"  # of a model whose loss the user has set
HAS_ADAPTER = "_hf_peft_config_loaded"  # without it, Trainer takes a quantised model for one that has nothing to train
_CAPTURING = "transformers.utils.output_capturing"


def is_dormant(hook: Callable[..., object]) -> bool:
    """One call with `output_hidden_states` leaves hooks for good, which do nothing until their output is asked for."""
    if getattr(hook, "__module__", None) != _CAPTURING:
        return False
    asked = sys.modules[_CAPTURING]._active_collector.get()
    if not asked or torch.compiler.is_compiling():
        return not asked
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return "key" in cells and cells["key"].cell_contents not in asked


def keep_to_one_gpu(arguments: Any) -> None:
    """Trainer then does not wrap the model in `DataParallel`."""
    arguments._n_gpu = 1


def is_transformers_model(module: nn.Module) -> bool:
    """A `PreTrainedModel`, told without importing the library."""
    return hasattr(module, "main_input_name")


def input_table(model: nn.Module) -> nn.Module | None:
    return _table(model, "get_input_embeddings")


def output_table(model: nn.Module) -> nn.Module | None:
    return _table(model, "get_output_embeddings")


def _table(model: nn.Module, getter: str) -> nn.Module | None:
    """A model that has none may raise, and so may a composite one, which asks its parts."""
    try:
        table = getattr(model, getter)()
    except (NotImplementedError, AttributeError, TypeError):
        return None
    return table if isinstance(table, nn.Module) else None


def is_conv1d(layer: nn.Module) -> bool:
    return any(cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.") for cls in type(layer).__mro__)


def multiplies_with_torch(module: nn.Module) -> bool:
    """False for experts that hand their weights to another package's kernel."""
    implementation = getattr(module.__dict__.get("config"), EXPERTS_IMPLEMENTATION, None)
    return implementation in (None, "eager", "auto", "grouped_mm", "batched_mm")


class Expert(NamedTuple):
    """Where a linear of transformers 4 lies in a stack of experts."""

    stack: str  # the path of the parameter
    expert: int
    part: int  # of its rows, such as 1 for the up-projection beside a gate


class OldNames:
    """What a model now calls the things that older checkpoints name, by the rules of its `from_pretrained`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @functools.cached_property
    def _rules(self) -> tuple[list[Any], list[Any]]:
        """Those that only rename, and those that also reshape."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        rules = get_model_conversion_mapping(self.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        return renamings, [rule for rule in rules if isinstance(rule, WeightConverter)]

    @functools.cached_property
    def _paths(self) -> set[str]:
        model = self.model
        named = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
        return {path for path, _ in named}

    def _converted(self, path: str) -> tuple[str | None, str | None]:
        """The tensor's path now, and the pattern of the rule that reshapes it."""
        if path in self._paths or not is_transformers_model(self.model):
            return path if path in self._paths else None, None
        from transformers.core_model_loading import rename_source_key

        renamed, pattern = rename_source_key(path, *self._rules)
        return (renamed, pattern) if renamed in self._paths else (None, None)

    def tensor(self, path: str) -> str | None:
        """None unless the model has it as it was."""
        renamed, pattern = self._converted(path)
        return None if pattern else renamed

    def module(self, path: str) -> str | None:
        renamed = self.tensor(f"{path}.weight")
        return renamed.removesuffix(".weight") if renamed and renamed.endswith(".weight") else None

    def expert(self, path: str) -> Expert | None:
        stack, pattern = self._converted(f"{path}.weight")
        number = re.search(r"\.(\d+)\.\w+$", path)
        if stack is None or pattern is None or number is None:
            return None
        rule = next(rule for rule in self._rules[1] if pattern in rule.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
        is_stacked = steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
        return Expert(stack, int(number[1]), rule.source_patterns.index(pattern)) if is_stacked else None


def was_loaded(parameter: Tensor) -> bool:
    """Whether `from_pretrained` took this very parameter from the checkpoint."""
    return getattr(parameter, "_is_hf_initialized", False)


def weight_files(model: Any) -> list[str]:
    """Those that a model was loaded from, if they are in its folder or in the usual cache."""
    from huggingface_hub import errors, try_to_load_from_cache

    folder = Path(model.name_or_path)
    if not folder.is_dir():
        try:
            revision = getattr(model.config, "_commit_hash", None)
            config = try_to_load_from_cache(str(model.name_or_path), "config.json", revision=revision)
        except errors.HFValidationError:  # a folder that is gone
            return []
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return [str(file.absolute()) for file in files]


def read_weights(file: Path) -> dict[str, Tensor]:
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(str(file), weights_only=True)


@functools.cache
def _published_vocabulary(config_class: Any, name: str) -> int | None:
    try:
        return config_class.from_pretrained(name).get_text_config().vocab_size
    except (OSError, ValueError, AttributeError):
        return None


def vocabulary_as_published(model: Any) -> int | None:
    """None if its config is out of reach."""
    return _published_vocabulary(type(model.config), str(model.name_or_path))  # type: ignore[arg-type]


class Save(NamedTuple):
    """A call that is writing a model's `state_dict` into a folder."""

    model: nn.Module
    folder: Path
    is_pretrained: bool  # for `from_pretrained`; otherwise it is a Trainer's checkpoint of some other kind of model
    is_main_process: bool
    given_state: dict[str, Tensor] | None = None  # what it is going to write, once it has that


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def save_under_way() -> Save | None:
    """A module is not told what holds it, so only the stack shows that its `state_dict` is about to be saved."""
    for frame in _callers():
        code = frame.f_code
        if code.co_name == "save_pretrained" and "save_directory" in code.co_varnames:
            given = frame.f_locals
            if isinstance(given.get("self"), nn.Module):
                folder = Path(given["save_directory"])
                return Save(given["self"], folder, True, given.get("is_main_process", True), given.get("state_dict"))
        elif code.co_qualname == "Trainer._save":
            trainer = frame.f_locals["self"]
            return Save(trainer.model, Path(frame.f_locals["output_dir"]), False, trainer.args.should_save)
    return None


def saved_keys(folder: Path) -> list[str]:
    """Of the weights that `save_pretrained` has written there, if any."""
    if (index := folder / "model.safetensors.index.json").is_file():
        return list(json.loads(index.read_bytes())["weight_map"])
    if not (file := folder / "model.safetensors").is_file():
        return []
    with safe_open(file, "pt") as opened:
        return list(opened.keys())


def report_dtype(model: nn.Module, dtype: Callable[[], torch.dtype]) -> None:
    """`model.dtype` is that of the first of its `parameters()`, and a property cannot be replaced on one instance."""
    vars(model)["parameters"] = functools.partial(_parameters_after_a_sample, model, dtype)


def _parameters_after_a_sample(
    model: nn.Module, dtype: Callable[[], torch.dtype], recurse: bool = True
) -> Iterator[Tensor]:
    if not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_qualname == "ModuleUtilsMixin.dtype":
        return iter([torch.empty(0, dtype=dtype())])
    return type(model).parameters(model, recurse)


def refuse_from_pretrained(folder: Path, message: str) -> None:
    """Names a file of weights that is not there, so that `from_pretrained` raises with this message."""
    file = folder / "config.json"
    config = json.loads(file.read_bytes()) | {"transformers_weights": f"{message}.safetensors"}
    file.write_text(json.dumps(config, indent=2) + "\n")
