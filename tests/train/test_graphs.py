"""`finetune --cuda-graph`. Without a GPU a stand-in replays the work, on the tensors that it was captured with."""

import json

import pytest
import torch

import pyfact
from pyfact.train.commands import finetune
from pyfact.train.data.examples import Splits
from pyfact.train.run import graphs
from pyfact.train.settings import Settings
from pyfact.train.tasks import TASKS
from pyfact.train.tasks.blip import Row
from tests.oracle import GPU


class StandIn:
    replays = 0

    def warm_up(self, work):
        return work()

    def capture(self, work):
        with torch.random.fork_rng():  # a capture computes nothing and draws nothing
            results = [torch.full_like(result, torch.nan) for result in work()]

        def replay():
            StandIn.replays += 1
            for target, value in zip(results, work(), strict=True):
                target.copy_(value)

        return replay, results


@pytest.fixture
def capturing(monkeypatch):
    if GPU != "cuda":
        monkeypatch.setattr(graphs, "Graphs", StandIn)
        monkeypatch.setattr(finetune, "check_capturable", lambda accelerator: None)
    StandIn.replays = 0


def test_a_graphed_run_learns_what_a_plain_one_does(capturing, command, vit, colours, tmp_path):
    arguments = "finetune", "--model", vit, "--data", colours, "--epochs", 3, "--batch-size", 10, "--dropout", 0.2
    losses = []
    for out, flags in ((tmp_path / "plain", ()), (tmp_path / "graphed", ["--cuda-graph"])):
        command(*arguments, "--precision", "fp32", "--out", out, *flags)
        losses.append([epoch["loss"] for epoch in json.loads((out / "metrics.json").read_bytes())["history"]])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert GPU == "cuda" or StandIn.replays == 9 - 2  # all but the first full batch and the first short one


def test_shapes_past_the_limit_run_without_a_graph(capturing, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_SHAPES", 1)
    weight = torch.ones((), device=GPU, requires_grad=True)
    step = graphs.GraphedStep(lambda batch: (weight * batch["x"]).sum(), [weight])
    with pytest.warns(UserWarning, match="keeps 1 shapes"):
        for index, size in enumerate((2, 2, 3, 3, 2)):
            assert step({"x": torch.full((size,), 1.0 + index, device=GPU)}) == weight.grad == size * (1 + index)


@pytest.mark.skipif(GPU == "cuda", reason="it has a CUDA device")
def test_it_needs_cuda(command, vit, colours, tmp_path):
    with pytest.raises(SystemExit, match="--cuda-graph needs a CUDA device, and this run is on cpu"):
        command("finetune", "--model", vit, "--data", colours, "--out", tmp_path / "run", "--cuda-graph")
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(GPU == "cuda", reason="it counts in Triton's interpreter")
@pytest.mark.parametrize("kind", ["questions", "retrieval"])
def test_a_text_tasks_step_needs_no_value_on_the_host(kind, blip, colours, monkeypatch):
    from benchmarks.tally import tally

    rows = [Row(colours / "red", "a red square", "red"), Row(colours / "blue" / "0.png", "what ?", "a blue square")]
    task = TASKS[kind](Settings(model=str(blip), frames=3), Splits(kind, "", rows)).train()
    pyfact.apply(task.model, pyfact.UniAdapterConfig(4, head=task.heads))
    batch = task.collate(rows)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)  # else transformers reads its masks
    with pyfact.use_backend("triton"):
        assert "bottleneck" in {launch.name for launch in tally(lambda: task.loss(batch).backward())}
