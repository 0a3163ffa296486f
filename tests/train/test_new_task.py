"""A kind of task that the commands have never heard of, without media, needs only its class and its entry."""

import ast
import graphlib
import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import transformers as hf

import pyfact.train
from pyfact.train import tasks
from pyfact.train.commands import reading
from pyfact.train.data.tables import Columns
from pyfact.train.pretrained.backbones import load_pretrained
from pyfact.train.results.scores import Evaluation
from pyfact.train.run.loop import best_epoch
from pyfact.train.tasks.feed import Feed
from pyfact.train.tasks.task import Criterion, PredictionForm, Task
from tests.oracle import ROOT
from tests.train.conftest import divided, metrics_of, write_table


class Line(NamedTuple):
    content: str
    place: str = ""

    prompt = ""
    stratum = None


class DigitFeed(Feed):
    def collate(self, examples, fetched, training):
        ids = [torch.tensor(list(map(int, line.content))) for line in examples]
        labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}


class Counting(Task):
    kind = "counting"
    columns = (Columns(kind, deciding="digits", beside=(), example=lambda row: Line(row.text("digits"), row.place)),)
    defaults = {"model": "none", "method": "lora-all", "lr": 0.01}
    prediction = PredictionForm(columns=("digits", "loss"), needed=("question",))
    criterion = Criterion("surprise", higher_is_better=False)

    def __init__(self, settings, data, start=None):
        super().__init__(settings, data)
        self.model = load_pretrained("AutoModelForCausalLM", settings.model)
        self.feed = DigitFeed()
        if start:
            start.install(self.model)

    def loss(self, batch):
        return self.model(**batch).loss

    def terms(self, examples):
        return sum(len(line.content) - 1 for line in examples)

    def evaluate(self, runner, examples):
        return Evaluation({"surprise": runner.call(self.loss, self.collate(examples)).item()}, [], style=".3f")

    def trial_output(self):
        return self.loss(self.collate([Line("01")]))

    def predict(self, request, printer):
        for text in request.question:
            printer.result({}, [(text, self.loss(self.collate([Line(text)])).item())])


def test_every_command_takes_it(command, tmp_path, monkeypatch):
    monkeypatch.setitem(tasks.TASKS, Counting.kind, Counting)
    monkeypatch.setattr(reading, "COLUMNS", tasks.COLUMNS + Counting.columns)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=10, **sizes)).save_pretrained(tmp_path / "llama")
    rows = [("01234567890123"[start : start + length],) for start in range(6) for length in (2, 3, 8)]
    table, run = write_table(tmp_path / "t.csv", "digits", rows), tmp_path / "run"
    arguments = "finetune", "--model", tmp_path / "llama", "--data", table, "--batch-size", 4, "--precision", "fp32"

    command(*arguments, "--epochs", 1, "--lr", 0, "--out", tmp_path / "still")
    still = metrics_of(tmp_path / "still")
    whole = json.loads(command("evaluate", tmp_path / "still", "--data", table, "--include-trained"))
    data = divided(reading.read_for_training(str(table), None))
    train, test = (Counting.terms(None, part) for part in (data.train, data.test))
    by_terms = (still["history"][0]["loss"] * train + still["surprise"] * test) / (train + test)
    assert by_terms == pytest.approx(whole["surprise"], rel=1e-5)

    printed = command(*arguments, "--epochs", 3, "--out", run)
    surprise = metrics_of(run)["surprise"]
    assert surprise < still["surprise"] and f"held-out surprise {surprise:.3f}" in printed
    assert json.loads(command("evaluate", run, "--data", table))["surprise"] == surprise
    loss = float(command("predict", run, table, "--question", "345").split()[1])
    ids = torch.tensor([[3, 4, 5]])
    for target in ("merged", "lora"):
        command("export", run, "--to", target)
        exported = hf.AutoModelForCausalLM.from_pretrained(f"{run}-{target}")
        assert exported(ids, labels=ids).loss.item() == pytest.approx(loss, abs=1e-3)
    with pytest.raises(SystemExit, match="--augment does not apply to data for counting"):
        command(*arguments, "--augment", "--out", tmp_path / "other")
    with pytest.raises(SystemExit, match="takes no --top-k"):
        command("predict", run, table, "--question", "345", "--top-k", 2)


def test_a_criterion_may_be_lowest_at_its_best():
    task = SimpleNamespace(criterion=Counting.criterion, data=SimpleNamespace(val=[Line("12")]))
    assert best_epoch(task, [{"epoch": epoch, "surprise": value} for epoch, value in enumerate((3, 1, 2), 1)]) == 2


def test_imports_follow_the_manuals_order_of_folders_and_make_no_circle():
    manual = (ROOT / "docs/commands.md").read_text().partition("| folder | holds |")[2]
    folders = re.findall(r"^\| `(\w+)`", manual, re.M)
    level = {name: index for index, name in enumerate(folders, 1)}
    root, modules = Path(pyfact.train.__file__).parent, graphlib.TopologicalSorter()
    assert set(folders) == {file.parent.name for file in root.glob("*/__init__.py")}
    for file in root.rglob("*.py"):
        name = file.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(name):
                imported = (*name[: -node.level], *node.module.split("."))
                assert level.get(imported[0], 0) <= level.get(name[0], 0), f"{file} imports {imported}"
                modules.add(tuple(part for part in name if part != "__init__"), imported)
    modules.prepare()  # raises for a circle
