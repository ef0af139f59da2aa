"""The matrix: every feature, and the launchers, ranks, stages, dtypes and staging paths it is tried with."""

import itertools

import torch

from integration.matrix.case import Case, Feature, Site
from integration.matrix.checks import (
    activations,
    checkpoints,
    engine,
    experts,
    figures,
    language,
    memory,
    pipeline,
    refusals,
)

ONE, TWO, THREE = (Site("deepspeed", ranks) for ranks in (1, 2, 3))
PYTHON, ACCELERATE, TORCHRUN = Site("python", 1), Site("accelerate", 2), Site("torchrun", 4)
CPU = Site("cpu", 2)
ALL_DTYPES = ("fp32", "bf16", "fp16")
CLIP = 0.3
HOST = {"device": "cpu"}
CASES = []


def row(
    name, title, check, stages="0123", dtypes=ALL_DTYPES, on=(TWO, THREE, TWO), slow=False, turn=0, **details
):
    """Add a feature's cases: pairs, not the product.

    Every stage runs in the first dtype, which for fp32 shows the smallest errors, and each other dtype runs
    once. Sites, staging paths and the stages of those other dtypes take turns. `turn` moves where the last
    two start, so that similar rows cover different pairs. A tuple in `on` is a route.
    `make test` runs the first and the last stage in the first dtype, if they need no launch of their own.
    """
    verdicts = {key: details.pop(key) for key in ("refused_because", "upstream_failure") if key in details}
    feature = Feature(name, title, check, details, **verdicts)
    pairs = [(stage, dtypes[0]) for stage in stages]
    pairs += [(stages[(turn + index) % len(stages)], dtype) for index, dtype in enumerate(dtypes[1:])]
    pairs = itertools.islice(itertools.cycle(pairs), max(len(pairs), len(set(on))))
    for index, (stage, dtype) in enumerate(pairs):
        where = on[index % len(on)]
        route = (where,) if isinstance(where, Site) else where
        zero_copy = (index + index // 2 + turn) % 2 == 0
        quick = index in (0, len(stages) - 1) and all(site.launcher == "deepspeed" for site in route)
        CASES.append(Case(feature, route, int(stage), dtype, zero_copy, slow or not quick))


def refused(name, title, because, key, instead, check=refusals.at_initialize, stages="3", **changes):
    details = {"refused_because": because, "key": key, "instead": instead, **changes}
    row(name, title, check, stages, ["fp32"], [ONE], **details)


FP32 = ["fp32"]
SMALL = {"reduce_bucket_size": 50, "allgather_bucket_size": 50}
SMALL |= {"stage3_prefetch_bucket_size": 50, "stage3_max_live_parameters": 50, "sub_group_size": 100}

# fmt: off
row("deepspeed", "ZeRO under `deepspeed`", engine.trains, on=[ONE, TWO, THREE], gradient_clipping=CLIP)
row("torchrun", "ZeRO under `torchrun`", engine.trains, on=[TORCHRUN], turn=1)
row("accelerate", "ZeRO under `accelerate launch`", engine.trains, on=[ACCELERATE], turn=2)
row("python", "ZeRO under plain `python`", engine.trains, on=[PYTHON], turn=3)

row("overlap", "`overlap_comm` on", engine.trains, "123", zero={"overlap_comm": True}, turn=4)
row("no_overlap", "`overlap_comm` off", engine.trains, "3", FP32, zero={"overlap_comm": False}, turn=1)
row("reduce_scatter", "`reduce_scatter` on", engine.trains, "123",
    zero={"reduce_scatter": True, "use_multi_rank_bucket_allreduce": False})
row("all_reduce", "`reduce_scatter` off", engine.trains, "123", zero={"reduce_scatter": False}, turn=1)
row("scattered", "`contiguous_gradients` off", engine.trains, "123", zero={"contiguous_gradients": False},
    turn=2)
row("small_buckets", "Buckets smaller than a layer", engine.trains, "123",
    zero=SMALL | {"overlap_comm": True}, turn=3)
row("fp32_accumulation", "Gradients accumulated in fp32", engine.accumulates_in_fp32, "123", ["bf16"], [TWO])
row("zero_init", "`zero.Init` and `GatheredParameters`", engine.zero_init, "3", turn=1)
row("frozen", "Frozen parameters", engine.trains, model_class=engine.Frozen)
row("unused", "Unused parameters", engine.unused_parameters, turn=1)
row("idle", "Parameters used in some steps only", engine.idle_parameters, turn=2)
row("idle_offload", "The same with CPU offload of the optimizer", engine.idle_parameters, "123", FP32,
    zero={"offload_optimizer": HOST}, turn=1)
row("tied", "Tied parameters", engine.trains, model_class=engine.Tied)
row("client", "Client optimizer and scheduler", engine.client_optimizer, turn=1)
row("overflow", "fp16 overflow skips the step on all ranks", engine.overflow, dtypes=["fp16"])
row("autocast", "`torch_autocast` in bf16", engine.autocast, dtypes=["bf16"], turn=1)
row("autocast_fp16", "`torch_autocast` in fp16", engine.autocast, dtypes=["fp16"])
row("offload_optimizer", "CPU offload of the optimizer", engine.trains, "123",
    zero={"offload_optimizer": HOST}, turn=3)
row("offload_parameters", "CPU offload of parameters and optimizer", engine.trains, "3",
    zero={"offload_optimizer": HOST, "offload_param": HOST})
row("compile", "`engine.compile()`", engine.compiled, "23", FP32, [PYTHON, ACCELERATE], turn=1)

row("recompute", "Activation checkpointing", activations.checkpointing, "03")
row("recompute_dropout", "Activation checkpointing with dropout", activations.dropout_is_replayed, "2", FP32,
    turn=1)
row("non_reentrant", "Activation checkpointing, non-reentrant", activations.checkpointing, "13", FP32,
    function="non_reentrant_checkpoint")
row("partitioned", "Activation checkpointing, partitioned", activations.checkpointing, "13", on=[TWO],
    partition_activations=True, turn=1)
row("cpu_checkpoints", "Activation checkpointing on the CPU", activations.checkpointing, "23",
    checkpoint_in_cpu=True)
row("partitioned_cpu", "Activation checkpointing, partitioned, contiguous and on the CPU",
    activations.checkpointing, "2", on=[TWO], partition_activations=True, checkpoint_in_cpu=True,
    contiguous_checkpointing=True, num_checkpoints=1, turn=1)

GRID = [TWO, TWO, TORCHRUN]
row("pipeline", "Pipeline parallelism: `train_batch` and `eval_batch`", pipeline.trains, "0101", on=GRID)
row("pipeline_tied", "Pipeline with tied layers and clipping", pipeline.trains, "0101", on=GRID,
    model_class=pipeline.Repeating, clip=CLIP, turn=1)
row("pipeline_recompute", "Pipeline with activation checkpointing", pipeline.trains, "1", FP32, [TWO],
    activation_checkpoint_interval=1)
row("moe", "Mixture of experts with expert parallelism, top 1", experts.trains, "012", on=GRID, turn=3)
row("moe_top2", "Mixture of experts, top 2, with clipping", experts.trains, "012", on=GRID, k=2, clip=CLIP,
    turn=4)
row("autoep", "AutoEP expert parallelism for transformers", language.autoep_trains, "1", FP32, [TWO],
    slow=True, turn=1)
row("autoep_clip", "AutoEP with clipping", language.autoep_trains, "012", FP32, [TWO], slow=True, clip=CLIP)
row("autotp", "AutoTP training", language.autotp_trains, on=[TWO], turn=1)
row("autotp_clip", "AutoTP training with clipping", language.autotp_trains, dtypes=FP32, on=[TWO], clip=CLIP)
row("inference", "`init_inference` and `generate`, with AutoTP", language.generates, "0", on=[TWO, ONE],
    turn=1)
row("ulysses", "Ulysses sequence parallelism for transformers", language.ulysses_trains, on=[TWO])
row("ulysses_clip", "Ulysses with clipping", language.ulysses_trains, dtypes=FP32, on=[TWO], clip=CLIP,
    turn=1)
row("ulysses_layer", "Ulysses `DistributedAttention`", language.distributed_attention, "0", FP32)

row("timers", "`wall_clock_breakdown`", figures.wall_clock_breakdown, "03", FP32, [TWO, ONE], turn=1)
row("memory_usage", "`see_memory_usage`", figures.memory_usage, "0", FP32, [ONE])
row("flops", "Flops profiler", figures.flops_profiler, "23", FP32, [TWO], turn=1)
row("comms", "Comms logger", figures.comms_logger, "23", FP32)

row("resume", "Save and resume, bit for bit", checkpoints.resumes_exactly, dtypes=FP32, turn=1)
row("resume_bf16", "Save and resume in bf16, bit for bit", checkpoints.resumes_exactly, dtypes=["bf16"])
row("resume_fp16", "Save and resume in fp16, bit for bit", checkpoints.resumes_exactly, dtypes=["fp16"],
    turn=1)
row("resume_pipeline", "Save and resume a pipeline, bit for bit", pipeline.resumes, "01",
    ["fp32", "fp16"], on=[TWO])
row("resume_pipeline_bf16", "The same in bf16 with ZeRO-1", pipeline.resumes, "1", ["bf16"], on=[TWO], turn=1)
row("resume_pipeline_bf16_alone", "The same in bf16 without ZeRO", pipeline.resumes, "0", ["bf16"],
    on=[(TWO, CPU)], upstream_failure="KeyError: 0")
row("zero_to_fp32", "`zero_to_fp32`", checkpoints.zero_to_fp32, "123", model_class=engine.Tied, turn=5)
row("universal", "Universal checkpoints, from 2 ranks to 1 and back", checkpoints.universal, "123",
    on=[(TWO, ONE, TWO)])
row("portable", "Checkpoints from mps to the CPU accelerator and back", checkpoints.across_accelerators,
    dtypes=["fp32", "bf16"], on=[(TWO, CPU, TWO)], torch_adam=True, turn=3)
row("portable_fused", "The same with FusedAdam on both", checkpoints.across_accelerators, "023", FP32,
    [(TWO, CPU, TWO)], torch_adam=False)

row("long_run", "Memory levels off over 500 steps of varying length", memory.levels_off, "32", FP32, [TWO],
    slow=True, turn=1)

INFERENCE = refusals.at_init_inference
refused("kernel_inject", "Kernel injection", "needs CUDA kernels", "replace_with_kernel_inject",
        "tensor_parallel", INFERENCE, kernel_inject=True)
refused("cuda_graph", "CUDA graphs", "needs graph capture, which mps lacks", "enable_cuda_graph", "compile",
        INFERENCE, enable_cuda_graph=True)
refused("triton", "Triton inference kernels", "needs Triton, which has no Metal backend", "use_triton",
        "compile", INFERENCE, use_triton=True)
refused("int8", "int8 inference", "needs CUDA kernels", "dtype", "bfloat16", INFERENCE, dtype=torch.int8)
refused("deepcompile", "DeepCompile", "needs CUDA and NCCL", "compile.deepcompile", "engine.compile",
        compile={"deepcompile": True})
refused("gds", "GPUDirect Storage", "needs NVIDIA's driver", "aio.use_gds", "SSD offload",
        aio={"use_gds": True})
refused("hybrid", "Hybrid engine", "needs CUDA kernels", "hybrid_engine.enabled", "generate",
        hybrid_engine={"enabled": True})
refused("super_offload", "SuperOffload", "needs an NVIDIA superchip",
        "zero_optimization.offload_optimizer.super_offload", "offload_optimizer",
        zero={"offload_optimizer": HOST | {"super_offload": True}})
refused("reflow", "Reflow", "needs CUDA streams", "zero_optimization.reflow", "offload_optimizer",
        zero={"offload_optimizer": HOST, "reflow": {}})
refused("zenflow", "ZenFlow", "needs CPU affinity, which macOS lacks", "zero_optimization.zenflow",
        "offload_optimizer", zero={"offload_optimizer": HOST, "zenflow": {"overlap_step": True}})
refused("fast_writer", "Fast checkpoint writer", "needs Linux's `O_DIRECT`", "checkpoint.writer",
        "save_checkpoint", checkpoint={"writer": {"type": "fast"}})
refused("random_ltd", "Random-LTD", "needs CUDA kernels", "data_efficiency.data_routing.random_ltd.enabled",
        "data_sampling",
        data_efficiency={"enabled": True, "data_routing": {"enabled": True, "random_ltd": {"enabled": True}}})
refused("deepep", "DeepEP expert exchange", "needs CUDA and NCCL", "expert_parallel.comm_backend", '"comm"',
        expert_parallel={"enabled": True, "comm_backend": "deepep"})
# fmt: on
