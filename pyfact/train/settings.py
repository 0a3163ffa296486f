"""What a run is asked to do."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from .. import checks
from ..config import Config, FacTConfig, UniAdapterConfig

METHODS = ("tt", "tucker", "matrix_batch", "lora", "lora-all", "dora", "uniadapter")
MAX_IMAGE_SIZE = 2048
MAX_TOKENS = 2**24
UNSHARDED_INT8 = "weights in int8 cannot be sharded: leave out --shard and FSDP, or choose another --precision"
_LORA_ROLES = {"lora": ("q", "v"), "lora-all": None}
_NO_EFFECT = ("cuda_graph", "cache_gb", "tokens_per_pass")  # on the result

PRESETS: dict[str, dict[str, object]] = {
    "vtab": {
        "model": "google/vit-base-patch16-224-in21k",
        "init": "authors",
        "epochs": 100,
        "warmup": 0.1,
        "batch_size": 64,
        "lr": 1e-3,
        "weight_decay": 1e-4,
        "dropout": 0.1,
        "drop_path": 0.1,
        "image_size": 224,
        "imagenet_statistics": True,
        "steady": False,
    }
}


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the task or the model."""

    model: str | None = None
    data: str = "digits"
    eval_data: str | None = None
    method: str | None = None
    rank: int | None = None
    scale: float | None = None
    init: str | None = None
    dropout: float = 0.0
    drop_path: float = 0.0
    epochs: int = 8
    warmup: float = 0.1  # the share of all steps
    batch_size: int = 32  # over all processes
    lr: float | None = None
    weight_decay: float = 1e-4
    image_size: int | None = None
    imagenet_statistics: bool = False
    frames: int = 8
    frame_scores: str = "cosine"
    frame_temperature: float = 1.0
    rerank: int = 16
    seed: int = 0
    precision: str = "auto"
    shard: bool = False
    cuda_graph: bool = False
    start: str | None = None  # the adapter to go on from
    augment: bool = False
    balance: bool = False
    skip_bad: bool = False
    steady: bool | None = None  # whether gradients are clipped, and the head, u and v have rates of their own
    cache_gb: float = 4.0
    max_length: int | None = None  # in tokens
    tokens_per_pass: int | None = None  # a batch's gradient is summed over passes of this size

    def __post_init__(self) -> None:
        checks.check_choice("method", self.method or "tt", METHODS)
        checks.check_choice("precision", self.precision, ("auto", "fp32", "bf16", "int8"))
        if self.shard and self.precision == "int8":
            raise ValueError(UNSHARDED_INT8)
        checks.check_choice("frame scores", self.frame_scores, ("cosine", "dot", "uniform"))
        checks.check_dropout(self.dropout)
        checks.check_dropout(self.drop_path)
        limits = {"epochs": 10**6, "batch_size": 10**6, "image_size": MAX_IMAGE_SIZE, "frames": checks.MAX_FRAMES}
        limits |= {"max_length": MAX_TOKENS, "tokens_per_pass": MAX_TOKENS}
        for name, limit in limits.items():
            if getattr(self, name) is not None:
                checks.check_count(name.replace("_", " "), getattr(self, name), limit)
        for name in ("lr", "weight_decay", "rerank", "seed", "cache_gb"):
            if not 0 <= (getattr(self, name) or 0) < 2**32:
                raise ValueError(f"{name.replace('_', ' ')} must be a number from 0 up, got {getattr(self, name)}")

    def with_defaults(self, **defaults: object) -> "Settings":
        return self.with_values({name: value for name, value in defaults.items() if getattr(self, name) is None})

    def with_values(self, values: Mapping[str, object]) -> "Settings":
        return replace(self, **values)  # type: ignore[arg-type]

    def decisive(self) -> dict[str, object]:
        """The values that decide the result."""
        return {name: value for name, value in asdict(self).items() if name not in _NO_EFFECT}

    def adapter_config(self, head: tuple[str, ...] | None = None) -> Config:
        scale = {} if self.scale is None else {"scale": self.scale}
        if self.method == "uniadapter":
            return UniAdapterConfig(64 if self.rank is None else self.rank, head=head, **scale)  # type: ignore[arg-type]
        method = self.method or "tt"
        init = {} if self.init is None else {"init": self.init}
        return FacTConfig(
            format="lora" if method in _LORA_ROLES else method,
            rank=8 if self.rank is None else self.rank,
            dropout=self.dropout,
            roles=_LORA_ROLES.get(method),
            head=head,
            **scale,  # type: ignore[arg-type]
            **init,  # type: ignore[arg-type]
        )


def settings_of(config: Config) -> dict[str, object]:
    """The values that describe an existing adapter."""
    if isinstance(config, UniAdapterConfig):
        return {"method": "uniadapter", "rank": config.bottleneck, "scale": config.scale, "dropout": 0.0}
    is_on_every_linear = config.format == "lora" and config.roles is None
    return {
        "method": "lora-all" if is_on_every_linear else config.format,
        "rank": config.rank if isinstance(config.rank, int) else None,
        "scale": config.scale,
        "init": config.init,
        "dropout": config.dropout,
    }


def make_settings(preset: str | None = None, **given: object) -> Settings:
    """The preset's values, overridden by those given that are not None."""
    if preset is not None:
        checks.check_choice("preset", preset, list(PRESETS))
    chosen = {name: value for name, value in given.items() if value is not None}
    return Settings().with_values(PRESETS.get(preset or "", {}) | chosen)
