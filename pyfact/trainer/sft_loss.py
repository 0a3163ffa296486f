"""The fused head and loss under TRL's SFTTrainer, which never calls the head, and has a chunked loss of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import Trainer

from .. import backends, checks
from ..calls.loss import LossCall
from ..calls.slots import Value
from ..compat import trl
from ..compat.modules import COMPILED_CALL
from ..models.loss.head import head_of, trained_rows_of, why_stock
from ..models.loss.trained_rows import score_with
from ..models.state.holder import require_holder, unwrap
from ..nn.factors import tensor_of

_IGNORED = -100


def suits(trainer: Trainer) -> bool:
    """Another `compute_loss` might differentiate the entropy, which the op gives as a metric only."""
    method = type(trainer).compute_loss
    if not (method.__module__.startswith("trl.") and method.__qualname__ == "SFTTrainer.compute_loss"):
        return False
    model = trainer.model
    is_compiled = trainer.args.torch_compile or unwrap(model) is not model or getattr(model, COMPILED_CALL)
    return not is_compiled  # it would be compiled again for each step's stand-in


def _labels_of(request: trl.Request, inputs: dict[str, object]) -> Tensor:
    """On a CPU, TRL scores every row, with 0 for an ignored label, and then drops those rows' results."""
    labels = inputs.get("shift_labels")
    if labels is None and isinstance(unshifted := inputs.get("labels"), Tensor):
        labels = unshifted[:, 1:]
    if isinstance(labels, Tensor) and labels.numel() == len(request.targets):
        return request.targets.masked_fill(labels.flatten().to(request.targets.device) == _IGNORED, _IGNORED)
    return request.targets


@contextmanager
def fused(model: nn.Module) -> Iterator[None]:
    holder = require_holder(model)[1]
    inputs: dict[str, object] = {}

    def note_inputs(_: nn.Module, args: object, kwargs: dict[str, object]) -> None:
        inputs.clear()
        inputs.update(kwargs)

    def answer(request: trl.Request) -> trl.Answer | None:
        head = head_of(model)
        if head is None or why_stock(holder, head) or request.weight is not head.weight:
            return None
        if set(request.outputs) != {"log_probs", "entropy", "is_top1"} or request.temperature != 1:
            return None
        if request.support_ids is not None or request.score_ids is not None or not len(request.hidden):
            return None
        cap = request.final_logit_softcapping
        dtype = checks.autocast_dtype(request.hidden) or request.hidden.dtype
        call = LossCall[Value](
            x=request.hidden,
            weight=tensor_of(head, "weight"),
            bias=request.bias,
            labels=_labels_of(request, inputs),
            ignore_index=_IGNORED,
            scale=request.logit_scale / (cap or 1.0),
            cap=None if cap is None else float(cap),
            dtype=dtype,
        )
        backend = backends.choose("loss", None, request.hidden.device, dtype)
        losses, entropy, is_top = score_with(trained_rows_of(holder, head), call, backend)
        return trl.Answer(log_probs=-losses, entropy=entropy, is_top1=is_top)

    with model.register_forward_pre_hook(note_inputs, with_kwargs=True), trl.asking_first(answer):
        yield
