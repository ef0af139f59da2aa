"""The private names of other libraries that ds_mps uses in code which no one patch group owns.

A group declares its own in `uses=`, written the same way. `ds-mps doctor --patches` checks both.
"""

import importlib

from ds_mps.patching import targets

_BY_MODULE = {
    "torch": [
        "Tensor._is_zerotensor",
        "Tensor._version",
        "_assert_async",
        "_efficientzerotensor",
        "_fused_adagrad_",
        "_fused_adam_",
        "_fused_adamw_",
        "_neg_view",
        "_softmax_backward_data",
        "ops.aten._copy_from",
        "ops.aten._local_scalar_dense",
        "ops.aten._pin_memory",
        "ops.aten._scaled_dot_product_attention_math",
        "ops.aten._to_copy",
        "ops.aten.add.Tensor._schema",
        "ops.c10d._allgather_base_",
        "ops.c10d._reduce_scatter_base_",
    ],
    "torch._C": [
        "_InferenceMode",
        "_VariableFunctions",
        "_TorchDispatchModeKey.PROXY",
        "_are_functorch_transforms_active",
        "_autograd.DeviceType",
        "_autograd._saved_tensors_hooks_is_enabled",
        "_autograd._top_saved_tensors_default_hooks",
        "_current_graph_task_id",
        "_distributed_c10d._create_work_from_future",
        "_dynamo.eval_frame._FrameAction",
        "_dynamo.eval_frame._FrameExecStrategy",
        "_functorch.is_legacy_batchedtensor",
        "_get_dispatch_mode",
        "_is_tracing",
        "_len_torch_dispatch_stack",
        "_nn._parse_to",
    ],
    "torch._dynamo.backends.common": ["aot_autograd"],
    "torch._dynamo.backends.debugging": ["boxed_nop"],
    "torch._functorch.partitioners": ["default_partition", "min_cut_rematerialization_partition"],
    "torch._guards": ["TracingContext", "detect_fake_mode", "tracing"],
    "torch._inductor": ["list_mode_options", "list_options"],
    "torch._inductor.compile_fx": ["compile_fx"],
    "torch._ops": ["OpOverload"],
    "torch._prims_common": ["clone_preserve_strides"],
    "torch._subclasses.fake_tensor": ["FakeTensor", "FakeTensorMode", "unset_fake_temporarily"],
    "torch._subclasses.functional_tensor": ["FunctionalTensor"],
    "torch.autograd": ["_profiler_enabled"],
    "torch.autograd.forward_ad": ["_current_level"],
    "torch.autograd.graph": ["_engine_run_backward"],
    "torch.distributed": [
        "ProcessGroup._register_backend",
        "ProcessGroupGloo._Options._timeout",
        "Work._source_rank",
        "_broadcast_coalesced",
    ],
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": ["CheckpointWrapper"],
    "torch.distributed.distributed_c10d": ["_get_default_group", "_get_default_store"],
    "torch.distributed.fsdp": ["FullyShardedDataParallel._flat_param"],
    "torch.distributed.fsdp._flat_param": ["FlatParameter._is_flat_param", "FlatParameter._local_shard"],
    "torch.distributed.fsdp._init_utils": ["_init_process_group_state_for_hybrid_shard._inter_node_pg"],
    "torch.distributed.tensor": ["DTensor._local_tensor"],
    "torch.jit._builtins": ["_find_builtin", "_register_builtin"],
    "torch.library": ["Library._destroy"],
    "torch.mps": ["_get_default_mps_generator", "_host_alias_storage"],
    "torch.nn": [
        "Module._backward_hooks",
        "Module._backward_pre_hooks",
        "Module._forward_hooks",
        "Module._forward_pre_hooks",
        "Module._non_persistent_buffers_set",
    ],
    "torch.nn.modules.batchnorm": ["_BatchNorm"],
    "torch.nn.modules.module": [
        "_global_backward_hooks",
        "_global_backward_pre_hooks",
        "_global_forward_hooks",
        "_global_forward_pre_hooks",
    ],
    "torch.utils._device": ["_device_constructors"],
    "torch.utils._python_dispatch": ["TorchDispatchMode", "_disable_current_modes"],
    "torch.utils._pytree": ["tree_map_only"],
    "accelerate": ["Accelerator._is_accelerate_prepared", "PartialState._shared_state"],
    "deepspeed.runtime.config": ["DeepSpeedConfig._param_dict"],
    "transformers": [
        "PreTrainedConfig._attn_implementation",
        "PreTrainedModel._from_config",
        "Trainer._get_dataloader",
    ],
    "trl": ["SFTTrainer._metrics"],
    "trl.trainer.utils": ["_ChunkedLogProbFunction"],
}
OUTSIDE_GROUPS = [f"{module}:{name}" for module, names in _BY_MODULE.items() for name in names]


def missing(library: str) -> list[str]:
    """Those that the installed `library` no longer has. This imports their modules."""
    gone = []
    for name in OUTSIDE_GROUPS:
        module = targets.module_of(name)
        if module.partition(".")[0] == library:
            try:
                importlib.import_module(module)
                targets.check_name_exists(name)
            except (ImportError, targets.TargetChangedError):
                gone.append(name)
    return gone
