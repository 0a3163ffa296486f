"""The private names that `pyfact.compat` relies on. When another library drops one, the test that fails names it."""

import inspect
import operator
import pkgutil

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad

import pyfact
from pyfact.compat import accelerate, dispatch, modules
from pyfact.compat import torch as tensors
from pyfact.compat import transformers as hugging_face

BY_PATH = [
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._are_functorch_transforms_active",
    "torch._C._current_autograd_node",
    "torch._C._current_graph_task_id",
    "torch._C._is_fwd_grad_enabled",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._storage_Use_Count",
    "torch._C._get_flash_sdp_enabled",
    "torch._C._get_cudnn_sdp_enabled",
    "torch._C._get_mem_efficient_sdp_enabled",
    "torch._C._get_math_sdp_enabled",
    "torch._C._get_deterministic_algorithms",
    "torch._C._get_sdp_priority_order",
    "torch._C._autograd._profiler_enabled",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._autograd._pop_saved_tensors_default_hooks",
    "torch._C._autograd._push_saved_tensors_default_hooks",
    "torch._C._dynamo.guards._empty_strided_cpu",
    "torch._C._dynamo.guards._empty_strided_cuda",
    "torch._C._dynamo.guards._reinterpret_tensor",
    "torch._C._functorch.is_legacy_batchedtensor",
    "torch._assert_async",
    "torch._fused_sdp_choice",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._ops.OpOverload",
    "torch.compiler._is_exporting_flag",
    "torch.autograd.forward_ad._current_level",
    "torch.cpu._is_avx512_bf16_supported",
    "torch.Tensor._is_view",
    "torch.Tensor._make_subclass",
    "torch.Tensor._make_wrapper_subclass",
    "torch.Tensor._version",
    "torch.UntypedStorage._cdata",
    "torch.nn.Module._apply",
    "torch.nn.Module._call_impl",
    "torch.nn.Module._compiled_call_impl",
    "torch.nn.Module._replicate_for_data_parallel",
    "torch.nn.functional._in_projection",
    "torch.nn.modules.conv._ConvNd",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
    "torch.nn.modules.module._global_backward_hooks",
    "torch.nn.modules.module._global_backward_pre_hooks",
    "torch.utils._mode_utils.no_dispatch",
    "torch.utils._pytree.tree_flatten",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.utils.checkpoint._CheckpointFrame",
    "triton._C.libtriton.get_cache_invalidating_env_vars",
    "transformers.utils.output_capturing._active_collector",
    "sys._getframe",
]

OPS = [
    "aten._to_copy",
    "aten._unsafe_view",
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_backward",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "aten._scaled_dot_product_cudnn_attention",
    "aten._scaled_dot_product_cudnn_attention_backward",
    "mkldnn._is_mkldnn_fp16_supported",
]

# Attributes that exist only on some objects, with the module that sets or reads them.
BY_SOURCE = {
    "_hf_hook": "accelerate.hooks",
    "_old_forward": "accelerate.hooks",
    "_original_forward": "accelerate.accelerator",
    "_orig_mod": "torch._dynamo.eval_frame",
    "_is_fsdp_managed_module": "torch.distributed.fsdp._fully_shard._fully_shard",
    "_ChunkedLogProbFunction": "trl.trainer.utils",
    "_forward_cls": "torch.autograd.function",
    "_can_checkpoint_with_cache": "transformers.modeling_layers",
    "_gradient_checkpointing_func": "transformers.modeling_layers",
    "_commit_hash": "transformers.configuration_utils",
    "_attn_implementation": "transformers.configuration_utils",
    "_experts_implementation": "transformers.configuration_utils",
    "_hf_peft_config_loaded": "transformers.trainer_utils",
    "_is_hf_initialized": "transformers.core_model_loading",
    "_loss_function": "transformers.modeling_utils",
    "_n_gpu": "transformers.training_args",
    "_kernel_repo": "kernels.layer.layer",
    "_CACHED_LAYER": "kernels.layer.layer",
}


@pytest.mark.parametrize("path", BY_PATH)
def test_a_private_name_is_there(path):
    owner, _, name = path.rpartition(".")
    pytest.importorskip(owner.partition(".")[0])
    assert hasattr(pkgutil.resolve_name(owner), name)


@pytest.mark.parametrize("name", OPS)
def test_a_private_op_is_there(name):
    assert operator.attrgetter(name)(torch.ops).overloads()


@pytest.mark.parametrize(("name", "module"), BY_SOURCE.items())
def test_a_private_attribute_is_still_used(name, module):
    assert name in inspect.getsource(pytest.importorskip(module))


def test_each_private_method_that_the_trainer_overrides_has_the_same_arguments():
    overridden = ["_validate_args", "_save", "_load_from_checkpoint", "_load_best_model", "_push_from_checkpoint"]
    overridden += ["_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"]
    for name in overridden:
        ours, theirs = (vars(cls)[name] for cls in (pyfact.AdapterTrainer, transformers.Trainer))
        assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters), name


@pytest.mark.parametrize(
    ("register", "table", "read"),
    [
        ("register_forward_pre_hook", "_forward_pre_hooks", modules.forward_pre_hooks),
        ("register_forward_hook", "_forward_hooks", modules.forward_hooks),
        ("register_full_backward_pre_hook", "_backward_pre_hooks", modules.backward_pre_hooks),
        ("register_full_backward_hook", "_backward_hooks", modules.backward_hooks),
    ],
)
def test_a_hook_lands_in_its_table(register, table, read):
    module = nn.Identity()
    getattr(module, register)(print)
    assert list(read(module).values()) == [print]
    assert [name for name in modules.HOOK_TABLES if vars(module)[name]] == [table]


def test_a_global_hook_is_seen():
    with nn.modules.module.register_module_forward_hook(print):
        assert modules.has_global_hooks()
    assert not modules.has_global_hooks()


def test_the_tables_of_a_module():
    module = nn.MultiheadAttention(4, 2)
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert modules.child_table(module) == vars(module)["_modules"] == {"out_proj": module.out_proj}
    assert modules.parameter_table(module) is vars(module)["_parameters"]
    assert modules.parameter_table(module)["in_proj_weight"] is module.in_proj_weight
    assert list(modules.buffer_table(module)) == list(vars(module)["_buffers"]) == ["unsaved"]
    assert modules.unsaved_buffers(module) == module._non_persistent_buffers_set == {"unsaved"}
    assert modules.has_one_projection(module)
    assert not nn.MultiheadAttention(4, 2, kdim=2)._qkv_same_embed_dim


def test_an_op_shows_its_insides():
    linear = torch.ops.aten.linear.default
    x = torch.arange(4.0).view(2, 2)
    assert {"_op", "_op_dk", "_schema"} <= set(dir(linear))
    assert torch.equal(dispatch.bare(linear)(x, x), x @ x.T)
    assert torch.equal(dispatch.decomposed(linear, x, x), x @ x.T)
    assert dispatch.is_mutable(torch.ops.aten.add_.Tensor)
    assert not dispatch.is_mutable(linear)
    assert dispatch.written_by(torch.ops.aten.add.out, (1, 2), {"out": 3}) == [3]


def test_shared_memory_is_seen():
    x = torch.ones(4)
    assert not tensors.shares_storage(x)
    alias = x.detach()
    assert tensors.shares_storage(alias)


def test_transforms_and_the_backward_pass_are_seen():
    seen = []
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: seen.append(tensors.is_in_backward()))
    x.sum().backward()
    torch.vmap(lambda row: seen.append(tensors.is_transformed()) or row)(torch.ones(2))
    with forward_ad.dual_level():
        seen.append(tensors.is_transformed())
    assert seen == [True] * 3
    assert not (tensors.is_in_backward() or tensors.is_transformed() or tensors.is_exporting())


def test_the_constants_name_what_is_pinned():
    constants = [value for module in (accelerate, hugging_face) for value in vars(module).values()]
    names = {value for value in constants if isinstance(value, str) and value.startswith("_")}
    assert names and names <= set(BY_SOURCE)
