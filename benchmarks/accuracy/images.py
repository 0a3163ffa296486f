"""The 1,000-image protocol on Fashion-MNIST: choose on 800 + 200 images, retrain on all 1,000, score test images."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import pyfact
from pyfact.config import Config
from pyfact.models.discovery.family import find_blocks
from pyfact.train.data.examples import Example, Splits
from pyfact.train.pretrained.classifiers import logits_of
from pyfact.train.run.loop import fit
from pyfact.train.settings import Settings
from pyfact.train.tasks.classification import Classification
from pyfact.train.tasks.runner import make_accelerator

from .common import Run, RunLog, fashion_mnist, labelled, make_parser

SIZES = {"image-size": 42, "epochs": 3, "train-images": 1000, "test-images": 2000, "seeds": 3}
PROMPTS = 4
HEAD_GAIN = 50
# Each method gets two learning rates, a factor of four apart, around its usual one.
METHODS: dict[str, tuple[Config | str, float]] = {
    "TT, rank 8": (pyfact.FacTConfig("tt", 8), 2.5e-3),
    "Tucker, rank 16": (pyfact.FacTConfig("tucker", 16), 2.5e-3),
    "LoRA, rank 8, q and v": (pyfact.FacTConfig("matrix_batch", 8, roles=("q", "v")), 1e-3),
    "Matrix-Batch, rank 2": (pyfact.FacTConfig("matrix_batch", 2), 1e-3),
    "Adapter, bottleneck 8": (pyfact.UniAdapterConfig(8), 5e-3),
    "Prompt tuning": ("prompts", 1e-2),
    "Linear probe": ("probe", 2.5e-3),
    "Full fine-tuning": ("full", 2.5e-5),
}
COMPARED_WITH_REFERENCE = "TT, rank 8"
SOLVED_PROBE, PROBE_STRENGTHS = "Linear probe, to convergence", (0.01, 0.04)  # scikit-learn's C


def add_prompts(model: nn.Module) -> None:
    """Deep visual prompt tuning: each block sees tokens of its own, whose outputs are dropped."""

    def append(block: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return torch.cat([args[0], block.get_parameter("prompts").expand(len(args[0]), -1, -1)], 1), *args[1:]

    for block in find_blocks(model):
        block.module.prompts = nn.Parameter(nn.init.xavier_uniform_(torch.empty(PROMPTS, block.width)))
        block.module.register_forward_pre_hook(append)
        block.module.register_forward_hook(lambda _, args, output: output[:, :-PROMPTS])


def train(method: Config | str, settings: Settings, data: Splits[Example], backend: str = "auto") -> Run:
    task = Classification(settings, data)
    if not isinstance(method, str):
        pyfact.apply(task.model, method)
    elif method == "full":
        # A rate that suits the backbone leaves a new head almost still; under Adam, this gain raises the head's.
        task.model.classifier.register_forward_hook(lambda _, args, logits: HEAD_GAIN * logits)
    else:
        task.model.requires_grad_(False).classifier.requires_grad_(True)
        if method == "prompts":
            add_prompts(task.model)
    trained = sum(
        p.numel() for name, p in task.model.named_parameters() if p.requires_grad and "classifier" not in name
    )
    with pyfact.use_backend(backend):
        history = fit(make_accelerator(), task, settings, scored_epochs=[settings.epochs], quiet=True)
    return {"accuracy": history[-1]["accuracy"], "lr": settings.lr, "parameters": trained}


@torch.no_grad()
def solve_probe(strength: float, settings: Settings, data: Splits[Example]) -> Run:
    """A few epochs leave a linear head short of its best, which would flatter the other methods."""
    task = Classification(settings, data).eval()
    task.model.classifier = nn.Identity()

    def features(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        batch = task.collate(examples)
        return torch.cat([logits_of(task.model, pixels) for pixels in batch["pixels"].split(64)]), batch["labels"]

    probe = LogisticRegression(C=strength, max_iter=1000).fit(*features(data.train))
    return {"accuracy": probe.score(*features(data.test)), "C": strength, "parameters": 0}


def best(trials: Sequence[Run]) -> Run:
    return max(trials, key=lambda trial: trial["accuracy"])


def main(arguments: Sequence[str] | None = None) -> None:
    options = make_parser(__doc__, "accuracy-images.json", "facebook/dinov2-small", SIZES).parse_args(arguments)
    log = RunLog.for_options(options)
    images, split = fashion_mnist(options.data, "train", options.train_images), options.train_images * 4 // 5
    search = labelled(images[:split], images[split:])
    final = labelled(images, fashion_mnist(options.data, "t10k", options.test_images))
    base = Settings(
        options.model, "fashion-mnist", epochs=options.epochs, image_size=options.image_size, precision="fp32"
    )
    trials = [
        log.run(f"{SOLVED_PROBE}/validation/{strength:g}", functools.partial(solve_probe, strength, base, search))
        for strength in PROBE_STRENGTHS
    ]
    log.run(f"{SOLVED_PROBE}/test/0", functools.partial(solve_probe, best(trials)["C"], base, final))
    for seed in range(options.seeds):
        for name, (method, lowest) in METHODS.items():
            trials = [
                log.run(f"{name}/validation/{lr:g}", functools.partial(train, method, replace(base, lr=lr), search))
                for lr in (lowest, 4 * lowest)
            ]
            settings = replace(base, lr=best(trials)["lr"], seed=seed)
            log.run(f"{name}/test/{seed}", functools.partial(train, method, settings, final))
            if name == COMPARED_WITH_REFERENCE:
                on_reference = functools.partial(train, method, settings, final, "reference")
                log.run(f"{name}, reference back end/test/{seed}", on_reference)


if __name__ == "__main__":
    main()
