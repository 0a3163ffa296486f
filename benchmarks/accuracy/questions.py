"""BLIP on constructed questions about Fashion-MNIST images, alone and in clips with distracting frames."""

import argparse
import functools
import random
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import pyfact
from pyfact.train.data.examples import Example, Splits
from pyfact.train.data.sources import digits
from pyfact.train.results.scores import Evaluation
from pyfact.train.run.loop import fit
from pyfact.train.settings import Settings
from pyfact.train.tasks.blip import Row
from pyfact.train.tasks.questions import Answer, Questions
from pyfact.train.tasks.runner import make_accelerator

from .common import CLASSES, Run, RunLog, fashion_mnist, make_parser

# The paper's scale, 0.1, learns too slowly for a run this short.
ADAPTER = pyfact.UniAdapterConfig(bottleneck=64, scale=1.0)
LEARNING_RATE, CLIP_LEARNING_RATE, FRAME_TEMPERATURE = 1e-3, 7e-4, 0.1
BATCH, FRAMES = 16, 3
SIZES = {
    "image-size": 64,
    "epochs": 1,
    "train-images": 2800,
    "test-images": 1000,
    "train-clips": 640,
    "test-clips": 500,
    "seeds": 3,
}
ON_IMAGES = {
    "UniAdapter": ADAPTER,
    "Three separate adapters": replace(ADAPTER, share=False),
    "UniAdapter without the query residual": replace(ADAPTER, query_residual=False),
}
# The frame scores, and whether the adapter trains on clips.
ON_CLIPS = {
    "Trained on images only": ("uniform", False),
    "Trained on clips, with PFA": ("cosine", True),
    "Trained on clips, without PFA": ("uniform", True),
}


def questions(images: Sequence[Example], distractors: Sequence[Example] = ()) -> list[Row]:
    """Three in four ask for the item's name; the rest ask whether it is a named one, half of them rightly.

    With distractors, row i is a clip whose item is frame i % FRAMES.
    """
    chance, rows = random.Random(0), []
    for index, (image, label, _) in enumerate(images):
        frames = [example.media for example in chance.sample(distractors, FRAMES - 1 if distractors else 0)]
        frames.insert(index % FRAMES, image)
        if index % 4:
            rows.append(Row(tuple(frames), "what item is this?", label))
        else:
            named = label if index % 8 else chance.choice([other for other in CLASSES if other != label])
            rows.append(Row(tuple(frames), f"is this a {named}?", "yes" if named == label else "no"))
    return rows


class ClipQuestions(Questions):
    def score(self, answers: Sequence[Answer], examples: Sequence[Row]) -> Evaluation:
        on_item = fmean(weights[index % FRAMES] for index, (_, weights) in enumerate(answers))
        evaluation = super().score(answers, examples)
        evaluation.scores["item_weight"] = on_item
        return evaluation


def scores_of(task: Questions, *, train: bool) -> Run:
    accelerator = make_accelerator()
    if train:
        scores = fit(accelerator, task, task.settings, scored_epochs=[task.settings.epochs], quiet=True)[-1]
    else:
        scores = task.to(accelerator.device).eval().scored(task.data.test, BATCH).scores
    adapter = task.model.pyfact.parameters() if hasattr(task.model, "pyfact") else ()
    kept = {name: scores[name] for name in ("accuracy", "item_weight", "loss") if name in scores}
    return kept | {"parameters": sum(parameter.numel() for parameter in adapter)}


class Experiment:
    """Clip runs start from their seed's UniAdapter for images, which is kept in a folder beside the results."""

    def __init__(self, options: argparse.Namespace) -> None:
        train = fashion_mnist(options.data, "train", options.train_images + options.train_clips)
        test, handwriting = fashion_mnist(options.data, "t10k", max(options.test_images, options.test_clips)), digits()
        self.images = Splits(
            Questions.kind,
            "images",
            questions(train[: options.train_images]),
            test=questions(test[: options.test_images]),
        )
        self.clips = Splits(
            Questions.kind,
            "clips",
            questions(train[options.train_images :], handwriting.train),
            test=questions(test[: options.test_clips], handwriting.test),
        )
        self.settings = Settings(
            options.model,
            method="uniadapter",
            epochs=options.epochs,
            batch_size=BATCH,
            lr=LEARNING_RATE,
            image_size=options.image_size,
            frames=FRAMES,
            frame_temperature=FRAME_TEMPERATURE,
        )
        self.adapters = options.out.with_suffix(".adapters")

    def on_images(self, config: pyfact.UniAdapterConfig | None, seed: int) -> Run:
        task = Questions(replace(self.settings, seed=seed), self.images)
        if config is not None:
            pyfact.apply(task.model, config)
        scores = scores_of(task, train=config is not None)
        if config == ADAPTER:
            pyfact.save_adapter(task.model, self.adapters / str(seed))
        return scores

    def on_clips(self, frame_scores: str, train: bool, seed: int) -> Run:
        if not (self.adapters / str(seed)).exists():
            self.on_images(ADAPTER, seed)
        settings = replace(self.settings, seed=seed, lr=CLIP_LEARNING_RATE, frame_scores=frame_scores)
        task = ClipQuestions(settings, self.clips)
        pyfact.load_adapter(task.model, self.adapters / str(seed))
        return scores_of(task, train=train)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "accuracy-questions.json", str(Questions.defaults["model"]), SIZES)
    options = parser.parse_args(arguments)
    log, experiment = RunLog.for_options(options), Experiment(options)
    runs = {"images/Before training/0": functools.partial(experiment.on_images, None, 0)}
    for seed in range(options.seeds):
        for name, config in ON_IMAGES.items():
            runs[f"images/{name}/{seed}"] = functools.partial(experiment.on_images, config, seed)
        for name, (frame_scores, train) in ON_CLIPS.items():
            runs[f"clips/{name}/{seed}"] = functools.partial(experiment.on_clips, frame_scores, train, seed)
    for name, measure in runs.items():
        if re.search(options.only, name):
            log.run(name, measure)


if __name__ == "__main__":
    main()
