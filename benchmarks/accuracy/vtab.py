"""One task of VTAB-1K: choose each method's settings on val200, train on all 1,000 pictures, score the test list."""

import argparse
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import pyfact
from pyfact.train.commands.finetune import finetune, recorded
from pyfact.train.commands.reading import trained_on
from pyfact.train.data.digests import Digests
from pyfact.train.data.examples import Example
from pyfact.train.data.holdout import Holdout
from pyfact.train.data.sources import vtab_lists
from pyfact.train.run.loop import runs_in_bf16
from pyfact.train.run.run_folder import METRICS
from pyfact.train.settings import PRESETS, Settings, make_settings
from pyfact.train.tasks import served
from pyfact.train.tasks.classification import Classification
from pyfact.train.tasks.runner import Runner, make_accelerator
from pyfact.train.tasks.trained import Trained

from .common import Run, RunLog, make_parser, trial

SIZES = {"epochs": 8, "batch-size": 16, "image-size": 224, "search-epochs": 3, "search-image-size": 112}
PROBE = "Linear probe"
PROBE_STRENGTHS = (0.1, 1.0, 10.0, 100.0)  # scikit-learn's C

Values = Mapping[str, object]

# What each trial changes in the vtab preset.
OURS: dict[str, Values] = {
    f"our recipe, rate {lr:g}": {"init": "xavier", "steady": True, "lr": lr} for lr in (3e-3, 1e-2)
}
PAPERS: dict[str, Values] = {f"the paper's, scale {scale:g}": {"scale": scale} for scale in (10.0, 100.0)}
METHODS: dict[str, tuple[Values, dict[str, Values]]] = {
    "TT": ({"method": "tt", "rank": 8}, OURS | PAPERS),
    "LoRA": ({"method": "lora", "rank": 8}, OURS | PAPERS),
    "Tucker": ({"method": "tucker", "rank": 32}, OURS | PAPERS),
}
# A row's method, and what it changes in that method's chosen settings.
ROWS: dict[str, tuple[str, Values]] = {
    **{method: (method, {}) for method in METHODS},
    "TT in bf16": ("TT", {"precision": "bf16"}),
    "TT for 15 epochs": ("TT", {"epochs": 15}),
}


class Experiment:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.log = RunLog.for_options(options)
        self.search = vtab_lists(options.data, "train800", "val200")
        self.final = vtab_lists(options.data, "train800val200", "test")
        sizes = {"epochs": options.epochs, "batch_size": options.batch_size, "image_size": options.image_size}
        name = options.data.resolve().name
        self.base = make_settings("vtab", model=options.model, data=name, precision="int8", **sizes)

    def _trial(self, settings: Settings) -> Run:
        """Smaller pictures and fewer epochs make it about a tenth of a run."""
        short = replace(settings, epochs=self.options.search_epochs, image_size=self.options.search_image_size)
        return trial(short, self.search)

    def chosen(self, method: str) -> Settings:
        own, trials = METHODS[method]
        settings = {name: self.base.with_values({**own, **values}) for name, values in trials.items()}
        scores = {
            name: self.log.run(f"val/{method}/{name}", functools.partial(self._trial, each))["accuracy"]
            for name, each in settings.items()
        }
        return settings[max(scores, key=scores.__getitem__)]

    def _trained(self, row: str, settings: Settings) -> Run:
        """`finetune` resumes a killed run, and scores the saved adapter in fp32.

        It leaves out the test pictures that are copies of training ones. The papers count them, so they are added.
        """
        folder = self.options.adapters / f"{self.base.data}-{row.lower().replace(' ', '-')}"
        if not (folder / METRICS).exists():
            finetune(settings, folder, data=self.final, evaluate_each_epoch=False)
        metrics = json.loads((folder / METRICS).read_bytes())
        if Settings().with_values(metrics["settings"]).decisive() != recorded(settings).decisive():
            raise SystemExit(f"{folder} holds a run with other settings; pass another --adapters")
        trained = Trained(str(folder))
        right = metrics["accuracy"] * metrics["test_examples"]
        if copies := self._copies():
            right += served(trained).scored(copies, settings.batch_size).scores["accuracy"] * len(copies)
        factors = [tensor for name, tensor in trained.stored.tensors.items() if not name.startswith("head.")]
        return {
            "accuracy": right / len(self.final.test),
            "accuracy_without_copies": metrics["accuracy"],
            "loss": metrics["history"][-1]["loss"],
            "parameters": sum(tensor.numel() for tensor in factors),
        }

    def _copies(self) -> list[Example]:
        fresh, _ = Holdout(Digests(self.final.all), before=trained_on(None)).apart(self.final)
        kept = set(map(id, fresh.test))
        return [example for example in self.final.test if id(example) not in kept]

    def row(self, row: str) -> None:
        method, changes = ROWS[row]
        settings = Classification.completed(self.chosen(method).with_values(changes))
        self.log.run(f"test/{row}", functools.partial(self._trained, row, settings))

    def probe(self) -> Run:
        """A logistic regression on the frozen features, since a few epochs would leave a head short of its best."""
        task = Classification(self.base, self.final).eval()
        task.model.classifier = nn.Identity()
        pyfact.quantize(task.model)
        accelerator = make_accelerator()
        runner = Runner(
            accelerator, task.to(accelerator.device), task.feed, self.base.batch_size, runs_in_bf16(self.base)
        )

        def features(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
            return torch.stack(runner.map(task.logits, examples)).float().cpu(), task.targets(examples)

        train, val = features(self.search.train), features(self.search.test)
        probes = [LogisticRegression(C=strength, max_iter=2000).fit(*train) for strength in PROBE_STRENGTHS]
        best = max(probes, key=lambda probe: probe.score(*val))
        best.fit(*map(torch.cat, zip(train, val, strict=True)))
        return {"accuracy": best.score(*features(self.final.test)), "C": best.C, "parameters": 0}


def main(arguments: Sequence[str] | None = None) -> None:
    model = str(PRESETS["vtab"]["model"])
    parser = make_parser(__doc__, "accuracy-vtab.json", model, SIZES, data="a task's folder, with its four lists")
    parser.add_argument("--adapters", type=Path, default=Path("runs/vtab-row"), help="holds each row's run")
    options = parser.parse_args(arguments)
    experiment = Experiment(options)
    steps = {f"val/{method}": functools.partial(experiment.chosen, method) for method in METHODS}
    steps |= {f"test/{row}": functools.partial(experiment.row, row) for row in ROWS}
    steps[f"test/{PROBE}"] = functools.partial(experiment.log.run, f"test/{PROBE}", experiment.probe)
    for name, step in steps.items():
        if re.search(options.only, name):
            step()


if __name__ == "__main__":
    main()
