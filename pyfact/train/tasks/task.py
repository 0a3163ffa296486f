"""What the commands ask of a kind of task. They know nothing else of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...config import Config
from ..data.examples import Item, Splits
from ..data.tables import Columns
from ..results.printer import Printer
from ..results.scores import Evaluation, Metrics
from ..settings import Settings
from .feed import Batch, Feed
from .runner import Runner, make_accelerator
from .trained import Trained


class Criterion(NamedTuple):
    """The score that chooses the best epoch."""

    score: str
    higher_is_better: bool = True

    def merit(self, scores: Metrics) -> float:
        return scores[self.score] if self.higher_is_better else -scores[self.score]


@dataclass(frozen=True)
class Inquiry:
    """What `predict` is given. All but the paths are options of the command."""

    paths: Sequence[Path]
    top_k: int | None = None
    text: Sequence[str] = ()
    max_new_tokens: int | None = None
    question: Sequence[str] = ()
    caption: Sequence[str] = ()
    plot: Path | None = None


class PredictionForm(NamedTuple):
    columns: tuple[str, ...]  # of the output
    needed: tuple[str, ...] = ()  # fields of the request
    optional: tuple[str, ...] = ()


class OnnxGraph(NamedTuple):
    module: nn.Module
    inputs: Batch  # an example
    outputs: list[str]
    free_axes: tuple[str, ...] = ("batch",)  # the first ones of each input


class Task(nn.Module, Generic[Item]):
    """A model with its data. Every step goes through `forward`, where DDP, FSDP and autocast hook in."""

    kind: ClassVar[str]
    columns: ClassVar[tuple[Columns, ...]]
    defaults: ClassVar[Mapping[str, object]]  # of the settings
    schedule: ClassVar[Mapping[str, int]] = {}  # the command's epochs and batch size, where they are not the usual
    prediction: ClassVar[PredictionForm]
    switches: ClassVar[tuple[str, ...]] = ()  # the settings that tasks without them refuse
    inherited: ClassVar[tuple[str, ...]] = ()  # the settings that --from takes over, unless they are given
    also_scores: ClassVar[tuple[str, ...]] = ()  # other kinds of data
    also_continues: ClassVar[tuple[str, ...]] = ()  # other kinds of adapter
    heads: ClassVar[tuple[str, ...] | None] = None  # None leaves it to `apply` to find them
    unit: ClassVar[str] = "examples"  # in which speed is told
    steps_between_saves: ClassVar[int] = 200  # of a run's progress, which is also saved after each epoch
    is_scored_before: ClassVar[bool] = False  # training too, as a model with a new head is not

    model: PreTrainedModel
    feed: Feed[Item]
    criterion = Criterion("accuracy")

    @classmethod
    def completed(cls, settings: Settings) -> Settings:
        return settings.with_defaults(**cls.defaults)

    def __init__(self, settings: Settings, data: Splits[Item], start: Trained | None = None) -> None:
        """A subclass sets `model` and `feed`. It installs `start`; without one, the model is left unadapted."""
        super().__init__()
        self.settings = settings
        self.data = data
        torch.manual_seed(settings.seed)

    def forward(self, step: str, *args: object) -> object:
        return getattr(self, step)(*args)

    def train(self, mode: bool = True) -> "Task[Item]":
        """A frozen batch norm keeps its statistics."""
        super().train(mode)
        for module in self.modules():
            if getattr(module, "track_running_stats", False) and not any(p.requires_grad for p in module.parameters()):
                module.eval()
        return self

    def collate(self, examples: Sequence[Item]) -> Batch:
        return self.feed.batch(examples, self.training)

    def start_training(self) -> list[str]:
        """Called once the data is final. Returns warnings for the run's result."""
        return []

    def describe_input(self) -> str:
        """For the line that announces a run."""
        return "as they are"

    def loss(self, batch: Batch) -> Tensor:
        """The mean over the batch's terms."""
        raise NotImplementedError

    def terms(self, examples: Sequence[Item]) -> int:
        """How many the loss has for these examples. It weighs each pass of a batch."""
        return len(examples)

    def amount(self, examples: Sequence[Item]) -> int:
        """In `unit`."""
        return len(examples)

    def adapter_config(self) -> Config:
        """For a new adapter."""
        return self.settings.adapter_config(self.heads)

    def class_layers(self) -> list[nn.Linear]:
        """The layers that have a row for each class. The steady recipe caps their learning rate."""
        return []

    def labels(self) -> list[str] | None:
        return None

    def record(self) -> dict[str, object]:
        """JSON that is saved with the adapter, and comes back in `start.record`."""
        return {}

    def check_scorable(self, examples: Sequence[Item]) -> None:
        """Raises for an example that the saved adapter cannot be scored on."""

    def evaluate(self, runner: Runner[Item], examples: Sequence[Item]) -> Evaluation:
        raise NotImplementedError

    def scored(self, examples: Sequence[Item], batch_size: int) -> Evaluation:
        """The evaluation outside training: in fp32, as `predict` runs."""
        runner = Runner(make_accelerator(), self, self.feed, batch_size)
        runner.title = "scoring"
        return self.evaluate(runner, examples)

    def predict(self, request: Inquiry, printer: Printer) -> None:
        raise NotImplementedError

    def trial_output(self) -> Tensor:
        """The model's, for a made-up input. It must be finite for an export to be written."""
        raise NotImplementedError

    def standalone(self) -> PreTrainedModel:
        """The model, once merged, as transformers must load it to give the task's outputs from a plain call."""
        return self.model

    def lora_backbone(self) -> PreTrainedModel | None:
        """The same for the model without its adapter. None if its checkpoint loads as that."""
        return None

    def onnx_graph(self) -> OnnxGraph:
        raise ValueError(f"only a classifier exports to ONNX, and this adapter is for {self.kind}")

    def save_processors(self, folder: Path) -> None:
        """What turns a user's input into the exported model's."""
