"""Saved adapters for a model, and the check of a mixed batch against each adapter alone."""

import copy

import torch
from torch import nn

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.models.state import heads as head_tools
from tests import oracle, zoo

KINDS = {
    "tt": FacTConfig(rank=(3, 5)),
    "tucker": FacTConfig("tucker", 4, scale=0.5, roles=["o", "down"]),
    "matrix_batch": FacTConfig("matrix_batch", 2),
    "lora": FacTConfig("lora", 17, scale=0.2),
    "uniadapter": UniAdapterConfig(6, 0.5, "gelu", bias=True),
}
TOLERANCE = 4 * oracle.TOLERANCE[torch.float32]  # a whole model


@torch.no_grad()
def save(plain, config, folder, seed=1, classes=None):
    """With every factor non-zero and every tensor of the head changed."""
    model, generator = copy.deepcopy(plain), torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    zoo.randomize(pyfact.apply(model, config), seed)
    heads = head_tools.heads_at(model, model.pyfact.head_paths)
    for name, (_, layer) in head_tools._output_layers(heads).items() if classes else ():
        for key, old in list(layer.named_parameters()):
            setattr(layer, key, nn.Parameter(old.new_zeros(len(classes), *old.shape[1:])))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(classes))
        assert name in heads
    for tensor in head_tools.head_tensors(heads).values():
        if tensor.is_floating_point():
            tensor += (0.3 * torch.rand(tensor.shape, generator=generator) - 0.1).to(tensor)
    pyfact.save_adapter(model, folder, labels=classes)
    return folder


def save_kinds(plain, root, kinds=tuple(KINDS)):
    return {kind: save(plain, KINDS[kind], root / kind, seed) for seed, kind in enumerate(kinds, 1)}


def pool_of(model, folders):
    pool = pyfact.AdapterPool(model)
    for name, folder in folders.items():
        pool.load(name, folder)
    return pool


def why_apart(pool, *args, **kwargs):
    """Empty if one run served the whole batch."""
    reasons = pool.why_unfused(*args, **kwargs).items()
    return "".join(f"{path}: {reason}" for path, reason in reasons if "ran on its own" in reason)


def alone(plain, folder):
    return plain if folder is None else pyfact.load_adapter(copy.deepcopy(plain), folder)


@torch.no_grad()
def expected_rows(plain, folders, names, run):
    """`run` takes a model, and gives its result for the whole batch."""
    with pyfact.use_backend("reference"):
        whole = {name: run(alone(plain, folders.get(name))) for name in dict.fromkeys(names)}
    return [whole[name][row] for row, name in enumerate(names)]


def assert_rows(mixed, expected, tolerance=TOLERANCE, class_axis=-1):
    assert len(mixed) == len(expected)
    assert mixed[0].shape[class_axis] == max(row.shape[class_axis] for row in expected)
    for index, (row, own) in enumerate(zip(mixed.cpu(), expected, strict=True)):
        classes = own.shape[class_axis]
        real, padding = row.split([classes, row.shape[class_axis] - classes], class_axis)
        oracle.assert_near(real, own.cpu(), tolerance, f"row {index}")
        assert padding.isneginf().all()
