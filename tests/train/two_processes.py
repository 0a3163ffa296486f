"""Run by test_distributed under torchrun."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import pyfact
from pyfact.models.discovery.family import find_blocks
from pyfact.models.state.tensors import whole
from pyfact.train.run.progress_file import History, ProgressFile
from tests import zoo


def check(config, shard, checkpointed, folder):
    pixels, rank = zoo.inputs(4)[0], dist.get_rank()
    single, model = zoo.adapted("vit", config).train(), zoo.adapted("vit", config).train()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": shard})
    for module in [*(block.module for block in find_blocks(model)), model] if shard else []:
        fully_shard(module)
    wrapped = model if shard else torch.nn.parallel.DistributedDataParallel(model)
    optimizers = [torch.optim.SGD([p for p in m.parameters() if p.requires_grad], 0.01, 0.9) for m in (single, model)]
    progress = ProgressFile(folder / "progress.pt", "test", resumes=True)
    for _ in range(2):
        single(pixels).logits.square().mean().backward()
        wrapped(pixels[rank::2]).logits.square().mean().backward()
        expected, actual = (
            {n: whole(p.grad) for n, p in m.named_parameters() if p.requires_grad} for m in (single, model)
        )
        zoo.assert_same_gradients(actual, expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        progress.store(model, optimizers[1], History(), write=rank == 0)
        dist.barrier()
        optimizers[1].state.clear()
        progress.restore(model, optimizers[1])
    pyfact.save_adapter(wrapped, folder)
    dist.barrier()
    zoo.oracle.assert_near(zoo.run(pyfact.load_adapter(zoo.build("vit"), folder)), zoo.run(single), 1e-5)
    print("equal to one process", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    configs = pyfact.FacTConfig("tucker", 3), pyfact.UniAdapterConfig(5)
    for index, case in enumerate(itertools.product(configs, (False, True), (False, True))):
        check(*case, Path(sys.argv[1]) / str(index))
    dist.destroy_process_group()
