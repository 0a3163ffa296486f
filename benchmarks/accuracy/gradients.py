"""The cosine of an adapter's gradient with that in fp32, on pretrained models and real inputs."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import pyfact
from benchmarks.machine import RESULTS
from pyfact.config import Config

from .common import Run, RunLog

SPREAD = 0.02  # of the factors that start at zero
TOKENS = 256

Inputs = dict[str, object]


def classifier(name: str) -> tuple[nn.Module, Inputs]:
    """On scikit-learn's two photographs. A model without a head gets a random one."""
    model = hf.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    pixels = hf.AutoImageProcessor.from_pretrained(name)(load_sample_images().images, return_tensors="pt")
    return model, {**pixels, "labels": torch.tensor([0, 1])}


def blip(name: str) -> tuple[nn.Module, Inputs]:
    processor = hf.BlipProcessor.from_pretrained(name)
    questions = ["what is in the picture?", "what color is the flower in this one?"]
    given = processor(load_sample_images().images, questions, padding=True, return_tensors="pt")
    given["pixel_values"] = F.interpolate(given["pixel_values"], 224, mode="area")
    labels = processor.tokenizer(["pagoda", "dahlia"], padding=True, return_tensors="pt").input_ids
    model = hf.BlipForQuestionAnswering.from_pretrained(name, dtype=torch.float32)
    return model, {**given, "labels": labels, "interpolate_pos_encoding": True}


def language_model(name: str) -> tuple[nn.Module, Inputs]:
    """On the start of a page of Python's manual."""
    ids = hf.AutoTokenizer.from_pretrained(name)(topics["objects"], return_tensors="pt").input_ids[:, :TOKENS]
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), {"input_ids": ids, "labels": ids}


class Trial(NamedTuple):
    load: Callable[[str], tuple[nn.Module, Inputs]]
    name: str
    config: Config


_FACT = {"TT": pyfact.FacTConfig("tt", 8), "LoRA": pyfact.FacTConfig("lora", 8)}
TRIALS = {
    **{f"ViT-B, {kind}": Trial(classifier, "google/vit-base-patch16-224", c) for kind, c in _FACT.items()},
    **{f"DINOv2-S, {kind}": Trial(classifier, "facebook/dinov2-small", c) for kind, c in _FACT.items()},
    "BLIP, UniAdapter": Trial(blip, "Salesforce/blip-vqa-base", pyfact.UniAdapterConfig(64)),
    **{f"SmolLM2-135M, {kind}": Trial(language_model, "HuggingFaceTB/SmolLM2-135M", c) for kind, c in _FACT.items()},
}


def cosines(trial: Trial) -> Run:
    """The head's gradient is left out: it passes no block, and would flatter the result."""
    torch.manual_seed(0)
    model, inputs = trial.load(trial.name)
    factors = list(pyfact.apply(model, trial.config).eval().get_submodule("pyfact").parameters())
    for factor in factors:
        if not factor.any():
            nn.init.normal_(factor, std=SPREAD)

    def gradient(in_bf16: bool) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            loss = model(**inputs).loss
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, factors)]).double()

    exact = gradient(False)
    found = {"bf16": gradient(True)}
    pyfact.quantize(model)
    found |= {"int8, the rest in fp32": gradient(False), "int8, the rest in bf16": gradient(True)}
    return {name: F.cosine_similarity(own, exact, 0).item() for name, own in found.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="ignored, so that all the experiments take the same options")
    parser.add_argument("--out", type=Path, default=RESULTS / "accuracy-gradients.json", help="holds the finished runs")
    log = RunLog(parser.parse_args(arguments).out, {"spread": SPREAD, "tokens": TOKENS})
    for name, trial in TRIALS.items():
        log.run(name, functools.partial(cosines, trial))


if __name__ == "__main__":
    main()
