"""The calls with which a job starts to use a library. Each raises if a patch group that it needs failed."""

from typing import NamedTuple


class EntryPoint(NamedTuple):
    """A group's `when` is given the call's first argument, which for a constructor is the new object.

    With `afterwards` the check follows the call, so that the object is complete by then.
    """

    target: str
    afterwards: bool = False


INIT_PROCESS_GROUP = EntryPoint("torch.distributed.distributed_c10d:init_process_group")
DDP = EntryPoint("torch.nn.parallel:DistributedDataParallel.__init__", afterwards=True)
FSDP1 = EntryPoint("torch.distributed.fsdp:FullyShardedDataParallel.__init__")
FSDP2 = EntryPoint("torch.distributed.fsdp:fully_shard")
DEEPSPEED_INITIALIZE = EntryPoint("deepspeed:initialize")
DEEPSPEED_INFERENCE = EntryPoint("deepspeed:init_inference")
DEEPSPEED_LAUNCHER = EntryPoint("deepspeed.launcher.runner:main")
# `deepspeed.initialize` and `zero.Init` parse their config with this, before they build anything.
DEEPSPEED_CONFIG = EntryPoint("deepspeed.runtime.config:DeepSpeedConfig.__init__", afterwards=True)
PARTIAL_STATE = EntryPoint("accelerate:PartialState.__init__", afterwards=True)
ACCELERATOR = EntryPoint("accelerate:Accelerator.__init__", afterwards=True)
ACCELERATE_LAUNCH = EntryPoint("accelerate.commands.launch:launch_command")
TRAINER = EntryPoint("transformers.trainer:Trainer.__init__", afterwards=True)
