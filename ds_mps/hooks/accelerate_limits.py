"""What Accelerate offers that no Mac can do. The launcher and `Accelerator` refuse it in the same words."""

import os
from collections.abc import Callable
from typing import Any

from ds_mps.errors import ConfigError
from ds_mps.patching import patch

FP8 = "fp8 cannot work on a Mac: Apple GPUs have no fp8 arithmetic. Use bf16 or fp16."
MEGATRON = "Megatron-LM cannot work on a Mac: it needs CUDA. Use DeepSpeed or FSDP2."
TPU = "A TPU launch cannot work on a Mac. Remove --tpu, or `distributed_type: XLA` from the config."
COMPILER = "The dynamo backend {} cannot work on a Mac: it needs CUDA. Use inductor, or none."
FSDP1 = (
    "FSDP version 1 cannot work on a Mac: it needs CUDA streams. "
    "Set fsdp_version to 2; `accelerate to-fsdp2` converts a config file."
)
FSDP_OFFLOAD = (
    "FSDP's CPU offload cannot work on a Mac: it needs pinned memory, and would free nothing, since the CPU "
    "and the GPU share their memory. Set fsdp_offload_params to false."
)
_FOREIGN_COMPILERS = ("CUDAGRAPHS", "TENSORRT", "FX2TRT", "AOT_TS_NVFUSER", "NVPRIMS_NVFUSER")


def check_launch(args: Any) -> None:
    """`args` is the launcher's namespace, with the config file merged in."""
    for asked, reason in [
        (args.mixed_precision.lower() == "fp8", FP8),
        (args.use_megatron_lm, MEGATRON),
        (args.tpu, TPU),
        (args.use_fsdp and str(args.fsdp_version) == "1", FSDP1),
        (args.use_fsdp and str(args.fsdp_offload_params).lower() in ("true", "yes", "1"), FSDP_OFFLOAD),
        (args.dynamo_backend.upper() in _FOREIGN_COMPILERS, COMPILER.format(args.dynamo_backend.lower())),
    ]:
        if asked:
            raise ConfigError(reason)


@patch(
    "accelerate.state:AcceleratorState.__init__",
    why="Options that need CUDA fail late on mps, or ask for a package that would not help.",
    remove_when="Accelerate checks these options against the device.",
)
def accelerator_refuses_cuda_options(
    original: Callable[..., None], state: Any, *args: Any, **options: Any
) -> None:
    # `Accelerator` passes everything by name. Others construct the state only to read it.
    if options.get("_from_accelerator") and not options.get("cpu"):
        _check(options.get("mixed_precision"), options.get("fsdp_plugin"))
    original(state, *args, **options)


def _check(mixed_precision: str | None, fsdp_plugin: Any) -> None:
    if (mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "")).lower() == "fp8":
        raise ConfigError(FP8)
    if fsdp_plugin is None:
        return
    from torch.distributed.fsdp import CPUOffloadPolicy

    if fsdp_plugin.fsdp_version == 1:
        raise ConfigError(FSDP1)
    if isinstance(fsdp_plugin.cpu_offload, CPUOffloadPolicy):
        raise ConfigError(FSDP_OFFLOAD)
