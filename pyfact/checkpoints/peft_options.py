"""What a PEFT folder's `adapter_config.json` asks for, and which of it pyfact can reproduce."""

import math
import re
from collections.abc import Mapping

from .. import checks

_READ = (
    *("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"),
    *("modules_to_save", "target_parameters", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights"),
)
# The tensors show what these chose, or they matter only before or during training. Any other must be switched off.
_WITHOUT_EFFECT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
)
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
STARTS_FROM_WEIGHTS = ("pissa", "olora")  # they take the first pair out of the weight, and the weight alone tells it
_FROM_DATA = "takes a part out of the backbone that depends on data, which the folder does not have"
_WHY_NOT_START = {
    "pissa_niter": "takes a part out of the backbone that depends on random numbers, which the folder does not have",
    "loftq": "replaces the backbone's weights by quantised ones",
    **dict.fromkeys(("corda", "astra", "lora_ga"), _FROM_DATA),
}


class PeftOptions:
    def __init__(self, config: Mapping[str, object]) -> None:
        self.config = config
        self.start = str(config.get("init_lora_weights", True)).lower()
        if config.get("peft_type") != "LORA":
            raise ValueError(f"its peft_type is {config.get('peft_type')!r}, and of PEFT adapters only LORA loads")
        if self.start not in (*_PLAIN_STARTS, *STARTS_FROM_WEIGHTS):
            reasons = [reason for start, reason in _WHY_NOT_START.items() if self.start.startswith(start)]
            raise ValueError(
                f"its init_lora_weights is {config['init_lora_weights']!r}, which "
                f"{reasons[0] if reasons else 'pyfact does not know'}"
            )
        if unknown := [name for name, value in config.items() if value and name not in (*_READ, *_WITHOUT_EFFECT)]:
            raise ValueError(f"it uses {', '.join(unknown)}, which pyfact cannot reproduce")

    def is_on(self, name: str) -> bool:
        return bool(self.config.get(name))

    def names(self, option: str) -> list[str]:
        names = self.config.get(option) or []
        if not isinstance(names, list):
            raise TypeError(f"its {option} is not a list")
        return list(map(str, names))

    def _setting(self, name: str, pattern: str, path: str) -> float:
        """A pattern matches the end of a module's path, and the first one counts."""
        patterns = self.config.get(pattern) or {}
        if not isinstance(patterns, dict):
            raise TypeError(f"its {pattern} is not a dict")
        matching = [value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", path)]
        value = (matching or [self.config.get(name, 8)])[0]
        checks.check_number(name, value)
        return value

    def rank(self, path: str) -> int:
        rank = int(self._setting("r", "rank_pattern", path))
        checks.check_count("r", rank, checks.MAX_LORA_RANK)
        return rank

    def scale(self, path: str) -> float:
        rank = self.rank(path)
        return self._setting("lora_alpha", "alpha_pattern", path) / (
            math.sqrt(rank) if self.is_on("use_rslora") else rank
        )

    @property
    def doubles_attention_output(self) -> bool:
        """Releases before 0.22 applied that update twice, and PEFT keeps the meaning of their files."""
        version = str(self.config.get("peft_version") or "0")
        release = tuple(map(int, re.findall(r"\d+", version)[:3]))
        return release < ((0, 21, 1) if "dev" in version else (0, 22, 0))

    def token_ids(self, path: str) -> list[int]:
        """Of the table at this path."""
        given = self.config.get("trainable_token_indices")
        if isinstance(given, dict):
            given = next((ids for ending, ids in given.items() if path.endswith(ending)), None)
        if not isinstance(given, list) or not given or not all(type(each) is int for each in given):
            raise TypeError(f"its trainable_token_indices has no ids for {path}")
        if len(set(given)) < len(given) or min(given) < 0:
            raise ValueError(f"its trainable_token_indices for {path} has an id twice, or a negative one")
        return given
