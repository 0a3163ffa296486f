"""Random short series of what users do to an adapted model. As a program, it checks the folders that they left."""

import random
import sys
from pathlib import Path

import torch
import transformers as hf

import pyfact
from tests import zoo

SMALL = zoo.SIZE | zoo.TEXT | {"num_hidden_layers": 1}
# The checkpoint's class and config, and the class that it is opened as.
BACKBONES = {
    "tied": (hf.LlamaForCausalLM, hf.LlamaConfig(**SMALL, tie_word_embeddings=True), hf.LlamaForCausalLM),
    "untied": (hf.LlamaForCausalLM, hf.LlamaConfig(**SMALL), hf.LlamaForCausalLM),
    "no pooler": (hf.BertForMaskedLM, hf.BertConfig(**SMALL), hf.BertForSequenceClassification),
    "tied bias": (hf.BertForMaskedLM, hf.BertConfig(**SMALL), hf.BertForMaskedLM),
}
CONFIGS = [pyfact.FacTConfig(rank=2), pyfact.FacTConfig("lora", 2), pyfact.UniAdapterConfig(2)]


def write_backbones(root):
    for name, (cls, config, _) in BACKBONES.items():
        zoo.redraw(cls(config)).save_pretrained(root / name)


def opened(root, name, dtype=torch.float32):
    return BACKBONES[name][2].from_pretrained(root / name, dtype=dtype)


def tokens(model):
    size = model.config.vocab_size
    return torch.tensor([[3, size - 1, 5, size - 2, 7, 4]])


@torch.no_grad()
def logits(model):
    """On several rows, since a classifier's two logits may both be near zero."""
    rows = torch.cat([tokens(model).roll(shift, 1)[:, :4] for shift in range(6)])
    return model.eval()(rows).logits.float()


class Series:
    def __init__(self, root, seed):
        self.root, self.random, self.folder = root, random.Random(seed), root / f"series{seed}"
        torch.manual_seed(seed)
        self.name, self.dtype, self.done = self.random.choice(list(BACKBONES)), torch.float32, []
        self.model = opened(root, self.name)

    def own(self):
        return [p for path, p in self.model.named_parameters() if not path.startswith("pyfact.")]

    def resize(self):
        self.model.resize_token_embeddings(
            self.model.config.vocab_size + self.random.choice([-3, 2, 5]), mean_resizing=False
        )

    def edit(self):
        self.model.get_input_embeddings().weight.data[5] = torch.randn(32)

    def unfreeze(self):
        self.random.choice([*self.own(), self.model.get_input_embeddings().weight]).requires_grad_()

    def freeze(self):
        for parameter in self.own():
            parameter.requires_grad_(False)

    def train(self):
        optimiser = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 0.05)
        for _ in range(2):
            self.model.train()(tokens(self.model)).logits.float().sin().sum().backward()
            optimiser.step()
            optimiser.zero_grad()

    def cast(self):
        self.dtype = torch.bfloat16
        self.model.to(self.dtype)

    def save(self):
        pyfact.save_adapter(self.model, self.folder)

    def load(self):
        self.save()
        into = self.random.choice([self.model, opened(self.root, self.name, self.dtype)])
        self.model = pyfact.load_adapter(into, self.folder)

    def do(self, steps):
        for step in steps:
            self.done.append(step.__name__)
            step()

    def run(self):
        self.do(self.random.sample([self.resize, self.edit, self.cast], self.random.randint(0, 2)))
        pyfact.apply(self.model, self.random.choice(CONFIGS))
        steps = [self.resize, self.edit, self.unfreeze, self.unfreeze, self.freeze, self.train, self.cast, self.load]
        self.do([*self.random.choices(steps, k=5), self.train, *self.random.choices(steps, k=2), self.save])
        facts = {"name": self.name, "dtype": self.dtype, "logits": logits(self.model), "done": self.done}
        torch.save(facts, self.folder / "expected.pt")
        return self.folder


def check(folder):
    expected = torch.load(folder / "expected.pt")
    torch.seed()  # whatever the checkpoint lacks is drawn anew
    actual = logits(pyfact.load_adapter(opened(folder.parent, expected["name"], expected["dtype"]), folder))
    error = (actual - expected["logits"]).norm() / actual.norm()
    # In bf16, a tensor that was frozen again is rounded as it loads.
    assert error <= (1e-6 if expected["dtype"] == torch.float32 else 2**-6), (error, expected["name"], expected["done"])


if __name__ == "__main__":
    for folder in sorted(Path(sys.argv[1]).glob("series*")):
        check(folder)
        print("checked")
