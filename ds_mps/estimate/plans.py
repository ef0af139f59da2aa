"""The ways to train a model, simplest first: the DeepSpeed config of each, and its peak memory."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ds_mps.estimate.footprint import FP32, Place, Setup, model_states
from ds_mps.estimate.models import ModelSize

if TYPE_CHECKING:
    from ds_mps.diloco.options import Options

WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2}
# In elements. DeepSpeed's defaults are 10 to 20 times these, and cost gigabytes whatever the model.
BUCKET = 50_000_000
SSD_BUCKET = 4_000_000  # Every swap buffer grows with it.
# Without ZeRO, DeepSpeed flattens this many gradients at a time, and no key changes that.
_PLAIN_BUCKET = 500_000_000
_OPTIMIZER_BUFFERS, _PARAMETER_BUFFERS = 4, 5  # DeepSpeed's defaults for buffer_count
_SWAP_ALIGNMENT = 2**20
_OUTER_STEP_BUCKET, _OUTER_STEP_BYTES = 2**22, 32  # DiLoCo works through buckets, with eight fp32 temporaries
_CPU_ADAM_STAGING = 2**28  # bytes that ZeRO-3 sets aside to copy bf16 weights back from CPUAdam


@dataclass(frozen=True)
class Strategy:
    name: str
    stage: int
    optimizer_offload: Place = "none"
    parameter_offload: Place = "none"


STRATEGIES = (
    Strategy("ZeRO-0", 0),
    Strategy("ZeRO-1", 1),
    Strategy("ZeRO-2", 2),
    Strategy("ZeRO-3", 3),
    Strategy("ZeRO-3, optimizer on CPU", 3, "cpu"),
    Strategy("ZeRO-3, optimizer on SSD", 3, "nvme"),
    Strategy("ZeRO-3, weights too on SSD", 3, "nvme", "nvme"),
)


@dataclass(frozen=True)
class Candidate:
    model: ModelSize
    strategy: Strategy
    dtype: str
    ranks: int
    lora_rank: int | None = None
    diloco: "Options | None" = None

    @property
    def setup(self) -> Setup:
        lora = self.lora_rank is not None
        return Setup(
            frozen=self.model.parameters if lora else 0,
            trained=self.model.lora_parameters * (self.lora_rank or 0) if lora else self.model.parameters,
            stage=self.strategy.stage,
            width=WIDTHS[self.dtype],
            ranks=1 if self.diloco else self.ranks,  # Each of DiLoCo's workers holds a whole replica.
            optimizer_offload=self.strategy.optimizer_offload,
            parameter_offload=self.strategy.parameter_offload,
            outer_width=self.diloco.state_bytes if self.diloco else 0,
        )

    @property
    def _bucket(self) -> int:
        most = SSD_BUCKET if self.strategy.optimizer_offload == "nvme" else BUCKET
        return min(most, max(1, self.model.parameters // 20))

    @property
    def _largest_shard(self) -> int:
        return -(-self.model.largest_tensor // self.ranks)

    def peak(self) -> int:
        """Model states and DeepSpeed's working buffers under `config()`, for one rank. No activations."""
        setup, bucket = self.setup, self._bucket
        width, trained, shard = setup.width, setup.trained, setup.trained / setup.ranks
        largest = self.model.largest_tensor
        largest_trained = min(largest, trained) if self.lora_rank is None else 0
        # A gradient, the bucket that it goes into, and the copy that is reduced.
        backward = width * 2 * (bucket + largest_trained)
        to_fp32 = width + FP32 if width < FP32 else FP32  # A step flattens the gradients, then widens them.
        working: float
        if setup.stage == 0:
            backward = width * min(trained, _PLAIN_BUCKET + largest_trained)
            working = max(backward, 2 * FP32 * trained if width < FP32 else 0)
        elif setup.stage < 3:
            # Stage 1 holds whole gradients until the reduction; stage 2 a second shard when accumulating.
            working = max(backward + width * (trained if setup.stage == 1 else shard), to_fp32 * shard)
        else:
            group = min(shard, bucket + largest_trained / setup.ranks)  # A group ends after it overflows.
            gathered = width * 2 * (bucket + largest)
            working = max(backward + gathered, width * bucket + to_fp32 * group)
            if setup.optimizer_offload == "cpu" and self.dtype == "bf16":
                working += _CPU_ADAM_STAGING
            if setup.optimizer_offload == "nvme":
                working += _OPTIMIZER_BUFFERS * FP32 * group
            if setup.parameter_offload == "nvme":
                working += width * (_PARAMETER_BUFFERS * self._swap_buffer + group)
        if self.diloco:
            working += _OUTER_STEP_BYTES * min(trained, _OUTER_STEP_BUCKET)
        return model_states(setup) + round(working)

    @property
    def _swap_buffer(self) -> int:
        return -(-self._largest_shard // _SWAP_ALIGNMENT) * _SWAP_ALIGNMENT

    def config(self, ssd_folder: str, *, auto: bool = False) -> dict[str, Any]:
        """`auto` leaves the batch, clipping and optimizer to Trainer or Accelerate."""
        strategy, bucket = self.strategy, self._bucket
        zero: dict[str, Any] = {"stage": strategy.stage}
        if strategy.stage:
            zero["reduce_bucket_size"] = bucket
        if strategy.stage == 3:
            for key in ("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance"):
                zero[f"stage3_{key}"] = bucket
            zero["stage3_model_persistence_threshold"] = bucket // 10
            zero["sub_group_size"] = bucket
        elif strategy.stage:
            zero["allgather_bucket_size"] = bucket
        if strategy.optimizer_offload != "none":
            zero["offload_optimizer"] = {"device": strategy.optimizer_offload}
        if strategy.optimizer_offload == "nvme":
            zero["offload_optimizer"]["nvme_path"] = ssd_folder
        if strategy.parameter_offload == "nvme":
            swapping = {"nvme_path": ssd_folder, "buffer_size": self._swap_buffer, "max_in_cpu": 0}
            zero["offload_param"] = {"device": "nvme", **swapping}
        batch = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        config: dict[str, Any]
        if auto:
            config = dict.fromkeys(("train_batch_size", *batch, "gradient_clipping"), "auto")
        else:  # An optimizer passed to deepspeed.initialize takes the place of this one.
            config = {**dict.fromkeys(batch, 1), "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}}}
        config["zero_optimization"] = zero
        if self.dtype != "fp32":
            config[self.dtype] = {"enabled": True}
        if strategy.optimizer_offload != "none":
            config["zero_force_ds_cpu_optimizer"] = False
        if self.diloco:
            config["ds_mps"] = {"diloco": {"every": self.diloco.every, "wire": self.diloco.wire}}
        return config


def plans_for(
    model: ModelSize, dtype: str, ranks: int, lora_rank: int | None, wire: str | None
) -> list[Candidate]:
    """Simplest first. A `wire` asks for DiLoCo, which rules out ZeRO-3."""
    if wire is None:
        return [Candidate(model, strategy, dtype, ranks, lora_rank) for strategy in STRATEGIES]
    from ds_mps.diloco.options import Options

    whole = [strategy for strategy in STRATEGIES if strategy.stage < 3]
    return [Candidate(model, strategy, dtype, ranks, lora_rank, Options(wire=wire)) for strategy in whole]
