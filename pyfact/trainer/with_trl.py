"""What TRL's trainers do for a PEFT model, and cannot know to do for ours. TRL itself is never imported."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import nn

from .snapshot import Snapshot

# They take no reference, and load nothing else with their module's create_model_from_path.
_LOADING_THEIR_OWN = ("GRPOTrainer", "RLOOTrainer")


def classes_of(trainer: object) -> list[type]:
    return [cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]


def named_arguments(classes: list[type], positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """All that follows `model` in the call of the trainer, with None for what was left out."""
    for cls in classes:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        parameters = signature.parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        if "args" in names:
            given = signature.bind_partial(None, None, *positional).arguments  # after self and model
            return {name: given.get(name) for name in names[2:]} | named
    return named


def check(classes: list[type], model: nn.Module, arguments: dict[str, Any]) -> None:
    if arguments.get("peft_config") is not None:
        raise ValueError("this model has a pyfact adapter, and peft_config would add a second; leave it out")
    if getattr(arguments.get("args"), "use_vllm", False):
        raise ValueError("use_vllm would generate without the adapter: TRL sends vLLM only the backbone's weights")
    reads_head = any(hasattr(sys.modules[cls.__module__], "add_fused_lm_head") for cls in classes)
    if reads_head and "binding" in vars(_lm_head(model) or model):
        raise ValueError("this adapter updates the LM head, whose weight TRL reads, so that update would be skipped")


def _lm_head(model: nn.Module) -> nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()


class ReferenceMaker:
    """Gives a trainer a snapshot of its policy, where it would load the backbone's checkpoint a second time."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None

    def _make(self, policy: nn.Module, options: object) -> nn.Module:
        if getattr(options, "sync_ref_model", False):
            raise ValueError("sync_ref_model averages weights, and an average of factors is no average of updates")
        head = _lm_head(policy)
        is_cast = head is not None and getattr(options, "cast_lm_head_to_fp32", False)  # in place, once in each model
        self.snapshot = Snapshot(policy, list(head.parameters()) if head is not None and is_cast else ())
        return self.snapshot.model

    @contextmanager
    def supplied(self, classes: list[type], policy: nn.Module, arguments: dict[str, Any]) -> Iterator[None]:
        """Around the trainer's constructor, which is to get these `arguments`."""
        options = arguments.get("args")
        if "ref_model" in arguments and arguments["ref_model"] is None:
            arguments["ref_model"] = self._make(policy, options)
        with ExitStack() as patches:
            for module in {sys.modules[cls.__module__] for cls in classes if cls.__name__ in _LOADING_THEIR_OWN}:
                patches.enter_context(
                    mock.patch.object(module, "create_model_from_path", lambda *_, **__: self._make(policy, options))
                )
            yield
