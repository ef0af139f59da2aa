"""DeepSpeed's checkpoints with each Mac on its own disk, and saves that a kill cannot spoil."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import Group, entry_points

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_OUTERMOST = 30  # So that the safe save also covers the files that other patches add to a checkpoint.
CHECKPOINTS = Group("deepspeed-checkpoints", "safe checkpoints", needed_by=entry_points.DEEPSPEED_INITIALIZE)


@CHECKPOINTS.patch(
    f"{_ENGINE}.save_checkpoint",
    why="A save overwrites the files of its tag in place, and writes common ones on rank 0's disk only.",
    remove_when="DeepSpeed replaces a tag atomically, and saves a loadable checkpoint on each node's disk.",
    uses=["checkpoint_engine", "mp_world_size", "_commit_decoupled_checkpoint"],
    order=_OUTERMOST,
)
def save_checkpoint_safely(
    original: Callable[..., Any], engine: Any, save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from ds_mps.checkpoint.engine import save

    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    # DeepSpeed refuses an empty folder name itself, and a tag that leads out of the folder cannot be staged.
    if not save_dir or Path(name).is_absolute() or ".." in Path(name).parts:
        return original(engine, save_dir, tag, *args, **kwargs)
    return save(engine, Path(save_dir), name, lambda folder: original(engine, folder, tag, *args, **kwargs))


@CHECKPOINTS.patch(
    f"{_ENGINE}.load_checkpoint",
    why="Ranks with disks of their own can resume from different saves, or from none, without noticing.",
    remove_when="save_checkpoint_safely is removed, and DeepSpeed compares what the ranks have loaded.",
    order=_OUTERMOST,
)
def load_the_same_checkpoint(
    original: Callable[..., Any], engine: Any, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    import inspect
    from pathlib import Path

    from ds_mps.checkpoint.engine import prepare_load

    given = inspect.signature(original).bind(engine, load_dir, tag, *args, **kwargs).arguments
    name = None if tag is None else str(tag)
    prepare_load(engine, Path(load_dir), name, module_only=given.get("load_module_only", False))
    return original(engine, load_dir, tag, *args, **kwargs)


@CHECKPOINTS.patch(
    f"{_ENGINE}._get_all_zero_checkpoint_names",
    why="Each rank demands that every rank's shard is on its disk, although it opens only its own.",
    remove_when="DeepSpeed looks only for the shards that it loads.",
    uses=["loaded_checkpoint_dp_world_size", "checkpoint_mp_rank", "_get_mp_rank_zero_checkpoint_names"],
)
def need_only_own_shard(
    original: Callable[..., Any], engine: Any, load_dir: Any, tag: Any, bf16_mode: bool
) -> Any:
    from ds_mps.checkpoint.engine import shard_names

    return original(engine, load_dir, tag, bf16_mode) or shard_names(engine, load_dir, tag, bf16_mode)
