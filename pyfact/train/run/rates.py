"""The learning rate of each trained tensor. The steady recipe holds back those whose steps wreck the features."""

from statistics import fmean

import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.optim import AdamW, Optimizer

from ...models.state.holder import find_holders
from ..settings import Settings
from ..tasks.task import Task
from .progress_file import trainable

# Under Adam a step moves a logit by about the rate, times the head's width, times the size of its features.
MAX_HEAD_RATE_TIMES_WIDTH = 1.2
SMALLEST_FEATURES = 0.02  # so that the head's rate has a bound
MAX_SHARED_RATE = 3e-3  # a step of `u` or `v` moves every layer at once
SHARED_RATES_WIDTH = 384  # a narrower model's steps add up to less, so its bound is higher
_MEASURED_EXAMPLES = 8

Rates = dict[nn.Module, dict[str, float]]  # by owner and name, since sharding replaces the parameters


@torch.no_grad()
def _feature_size(task: Task, head: nn.Linear) -> float:
    """The mean magnitude of the head's input, which differs tenfold among backbones."""
    sizes: list[float] = []
    with head.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].abs().mean().item())):
        for members in task.feed.passes(task.data.train[:_MEASURED_EXAMPLES]):
            task.eval().loss(send_to_device(task.feed.batch(members), head.weight.device))
    return max(fmean(sizes or [1.0]), SMALLEST_FEATURES)


def own_rates(task: Task, settings: Settings) -> Rates:
    """Of the tensors that do not simply take `settings.lr`."""
    if not settings.steady:
        return {}
    peak = float(settings.lr or 0)
    rates: Rates = {}
    for head in task.class_layers():
        rate = min(peak, MAX_HEAD_RATE_TIMES_WIDTH / head.in_features) / _feature_size(task, head)
        rates[head] = dict.fromkeys(("weight", "bias"), rate)
    for _, holder in find_holders(task).values():
        for binding in holder.all_bindings:
            bound = MAX_SHARED_RATE * max(1, SHARED_RATES_WIDTH / binding.block)
            rates[binding.shared] = dict.fromkeys(("u", "v"), min(peak, bound))
    return rates


def optimizer_for(task: Task, settings: Settings, rates: Rates) -> Optimizer:
    """Each group has its `peak`, of which a step takes a share."""
    own = {
        id(parameter): by_name[name]
        for owner, by_name in rates.items()
        for name, parameter in owner.named_parameters(recurse=False)
        if name in by_name
    }
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in trainable(task):
        groups.setdefault(own.get(id(parameter), float(settings.lr or 0)), []).append(parameter)
    listed = [{"params": parameters, "peak": peak} for peak, parameters in groups.items()]
    return AdamW(listed, weight_decay=settings.weight_decay)
