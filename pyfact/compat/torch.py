"""What pyfact knows of tensors, autograd and the CPU beyond torch's documented interface."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

is_batch_of_gradients = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched=True` makes
as_subclass = Tensor._make_subclass
as_wrapper = Tensor._make_wrapper_subclass  # a tensor of a subclass that has no storage of its own
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
assert_on_device = torch._assert_async  # the host does not wait for it


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` holds in `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """By torch.func or by forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_fake(tensor: Tensor) -> bool:
    """One that only tells the compiler a shape."""
    return isinstance(tensor, FakeTensor)


def version_of(tensor: Tensor) -> int | None:
    """It rises with each write in place. A tensor made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor reads the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # this tensor, and `storage`


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_fp16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
