"""Run by test_int8 under torchrun."""

import torch
import torch.distributed as dist

import pyfact
from tests import zoo

if __name__ == "__main__":
    dist.init_process_group("gloo")
    pixels = zoo.inputs(4)[0]
    for dtype in (torch.float64, torch.bfloat16):
        single, model = (pyfact.quantize(zoo.adapted("vit", pyfact.FacTConfig(rank=3)).to(dtype)) for _ in range(2))
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        torch.testing.assert_close(model.state_dict(), single.state_dict(), rtol=0, atol=0)
        for _ in range(2):
            for rank in range(2):
                (single(pixels[rank::2].to(dtype)).logits.square().mean() / 2).backward()
            wrapped(pixels[dist.get_rank() :: 2].to(dtype)).logits.square().mean().backward()
        zoo.assert_same_gradients(*({n: p.grad for n, p in m.pyfact.named_parameters()} for m in (model, single)))
        print("equal to one process", flush=True)
    dist.destroy_process_group()
