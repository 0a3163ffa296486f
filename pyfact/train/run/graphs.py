"""A step's loss and gradients as CUDA graphs, one for each shape of batch, so that the GPU never waits for Python."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from ..tasks.feed import Batch

MOST_SHAPES = 32

Results = Sequence[Tensor | None]  # the loss, and each parameter's gradient


def check_capturable(accelerator: Accelerator) -> None:
    if accelerator.device.type != "cuda":
        raise ValueError(f"--cuda-graph needs a CUDA device, and this run is on {accelerator.device.type}")
    if accelerator.num_processes > 1:
        raise ValueError("--cuda-graph needs a single process")


class Graphs:
    """They share one stream and one pool of memory, so a replay's results hold only until the next replay."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], Results]) -> Results:
        """An ordinary run. Kernels are compiled and workspaces made here, which a capture forbids."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            results = work()
        torch.cuda.current_stream().wait_stream(self.stream)
        return results

    def capture(self, work: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """What replays the work, and the tensors that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
            results = work()
        return graph.replay, results


class _Captured(NamedTuple):
    batch: Batch
    replay: Callable[[], None]
    results: Results


class GraphedStep:
    """A shape's first batch runs as usual, its second is captured, and later ones are replayed."""

    def __init__(self, loss: Callable[[Batch], Tensor], parameters: Sequence[Tensor]) -> None:
        self.loss, self.parameters, self.graphs = loss, parameters, Graphs()
        self.shapes: dict[Hashable, _Captured | None] = {}

    def __call__(self, batch: Batch) -> Tensor:
        """The loss. Each parameter's `grad` is set, as by a backward pass."""
        loss, *grads = self._results(batch)
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad
        assert loss is not None
        return loss

    def _run(self, batch: Batch) -> Results:
        loss = self.loss(batch)
        return loss.detach(), *torch.autograd.grad(loss, self.parameters, allow_unused=True)

    def _capture(self, batch: Batch) -> _Captured:
        own = {name: tensor.clone() for name, tensor in batch.items()}
        try:
            return _Captured(own, *self.graphs.capture(lambda: self._run(own)))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"this model's step cannot be captured ({cause}); run without --cuda-graph") from error

    def _results(self, batch: Batch) -> Results:
        shape = tuple((name, tensor.shape) for name, tensor in batch.items())
        if shape not in self.shapes:
            if len(self.shapes) < MOST_SHAPES:
                self.shapes[shape] = None
            else:
                warnings.warn(
                    f"--cuda-graph keeps {MOST_SHAPES} shapes of batch; the others run without a graph", stacklevel=1
                )
            return self.graphs.warm_up(lambda: self._run(batch))
        captured = self.shapes[shape] = self.shapes[shape] or self._capture(batch)
        for name, tensor in batch.items():
            captured.batch[name].copy_(tensor)
        captured.replay()
        return captured.results
