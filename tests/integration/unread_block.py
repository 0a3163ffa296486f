"""Run by test_unread_block under torchrun. Nobody reads the last block of LLaVA's vision tower."""

import itertools

import torch
import torch.distributed as dist

import pyfact
from tests import architectures, zoo


def check(config, find_unused, checkpointed):
    single, model = (architectures.adapted("llava", config).train() for _ in range(2))
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=find_unused)
    inputs = architectures.inputs("llava", 4)
    for _ in range(2):  # DDP complains at the second step
        single(**inputs).logits.square().mean().backward()
        wrapped(**{key: value[dist.get_rank() :: 2] for key, value in inputs.items()}).logits.square().mean().backward()
    actual, expected = (
        {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in own.pyfact.named_parameters()}
        for own in (model, single)
    )
    zoo.assert_same_gradients(actual, expected)
    print("equal to one process", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    configs = pyfact.FacTConfig(rank=3), pyfact.UniAdapterConfig(5, share=False)
    for case in itertools.product(configs, (False, True), (False, True)):
        check(*case)
    dist.destroy_process_group()
