"""Silent faults of Accelerate 1.15 that 1.16 has mended. Each is corrected or refused."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ds_mps.errors import ConfigError
from ds_mps.hooks.accelerate_limits import UPGRADE, is_before_1_16
from ds_mps.hooks.accelerate_state import accelerate_is_on_mps
from ds_mps.log import warn_once
from ds_mps.patching import F, patch

_RNG_KEY = "torch_mps_manual_seed"  # As 1.16 writes and reads it.
_NO_RNG = "Checkpoints leave out the mps generator, so a resumed run draws other dropout masks."
_LOADER_SETTINGS = ("_drop_last", "slice_fn", "torch_device_mesh", "submesh_tp", "submesh_dp", "submesh_fsdp")


def _patch_1_15(target: str, why: str) -> Callable[[F], F]:
    if not is_before_1_16():
        return lambda function: function
    return patch(target, why=why, remove_when="Accelerate 1.16 is the oldest supported.", required=True)


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _random_states_file(folder: Any, rank: int) -> Path:
    from accelerate.utils import RNG_STATE_NAME

    return Path(folder) / f"{RNG_STATE_NAME}_{rank}.pkl"


@_patch_1_15("accelerate.checkpointing:save_accelerator_state", _NO_RNG)
def accelerate_saves_mps_rng(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch
    from accelerate.utils import load

    result, given = original(*args, **kwargs), _arguments(original, args, kwargs)
    if accelerate_is_on_mps():
        file = _random_states_file(given["output_dir"], given["process_index"])
        torch.save({**load(file), _RNG_KEY: torch.mps.get_rng_state()}, file)
    return result


@_patch_1_15("accelerate.checkpointing:load_accelerator_state", _NO_RNG)
def accelerate_restores_mps_rng(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch
    from accelerate.utils import load

    result, given = original(*args, **kwargs), _arguments(original, args, kwargs)
    file = _random_states_file(given["input_dir"], given["process_index"])
    if accelerate_is_on_mps():
        try:
            torch.mps.set_rng_state(load(file)[_RNG_KEY])
        except Exception as error:  # Accelerate goes on too, as from fewer ranks or another device.
            warn_once(
                f"{file} gave no random state for the GPU ({error!r}). Training goes on, but with other "
                "dropout masks than an unbroken run."
            )
    return result


@_patch_1_15(
    "accelerate.utils.dataclasses:DeepSpeedPlugin.__post_init__",
    "gradient_clipping=0 is left out of the config, so DeepSpeed clips at 1.",
)
def clipping_can_be_turned_off(original: Callable[..., None], plugin: Any) -> None:
    original(plugin)
    if plugin.gradient_clipping == 0:
        plugin.deepspeed_config.setdefault("gradient_clipping", 0.0)


@_patch_1_15(
    "accelerate.commands.config.default:write_basic_config",
    "On a Mac the default config says use_cpu, so later launches leave the GPU idle.",
)
def default_config_uses_the_gpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    path = original(*args, **kwargs)
    if path and accelerate_is_on_mps():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"use_cpu": False}, indent=2) + "\n")
    return path


@_patch_1_15(
    "accelerate.data_loader:skip_first_batches",
    "A resumed loader forgets how its batches are cut and shared among ranks.",
)
def resumed_loader_keeps_its_settings(
    original: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    resumed = original(dataloader, *args, **kwargs)
    vars(resumed).update(
        {name: value for name, value in vars(dataloader).items() if name in _LOADER_SETTINGS}
    )
    return resumed


@_patch_1_15(
    "accelerate.data_loader:DataLoaderShard.total_batch_size",
    "A resumed loader does not know its batch size, so gather_for_metrics keeps the padding samples.",
)
def resumed_loader_knows_its_batch_size(original: Callable[..., int], loader: Any) -> int:
    from accelerate.data_loader import SkipBatchSampler
    from torch.utils.data import BatchSampler

    sampler = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    while isinstance(sampler, SkipBatchSampler):
        sampler = sampler.batch_sampler
    return original(SimpleNamespace(sampler=None, batch_sampler=sampler))


@_patch_1_15(
    "accelerate.accelerator:Accelerator.prepare",
    "FSDP replaces meta parameters, and the optimizer keeps the old ones, so nothing is trained.",
)
def refuse_optimizer_of_meta_weights(
    original: Callable[..., Any], accelerator: Any, *objects: Any, **kwargs: Any
) -> Any:
    groups = [group for each in objects for group in getattr(each, "param_groups", ())]
    if accelerator.distributed_type == "FSDP" and any(p.is_meta for group in groups for p in group["params"]):
        raise ConfigError(
            "With FSDP, Accelerate 1.15 would not train weights that are on the meta device. Prepare the "
            f"model first and make the optimizer afterwards. Or: {UPGRADE}"
        )
    return original(accelerator, *objects, **kwargs)


@_patch_1_15(
    "accelerate.utils.operations:gather_tensor_shape",
    "copy_tensor_to_devices learns its shape from a sum over uninitialised memory.",
)
def refuse_copy_tensor_to_devices(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    raise ConfigError(f"copy_tensor_to_devices reads uninitialised memory in Accelerate 1.15. {UPGRADE}")


@_patch_1_15(
    "accelerate.utils.modeling:load_checkpoint_in_model",
    "Buffers of layers that go to disk are not loaded, and keep their initial values.",
)
def refuse_to_lose_buffers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _arguments(original, args, kwargs)
    on_disk = [
        f"{name}.".lstrip(".") for name, place in (given["device_map"] or {}).items() if place == "disk"
    ]
    if on_disk and not given["offload_buffers"]:
        saved = given["model"].state_dict()
        for name, _ in given["model"].named_buffers():
            if name in saved and f"{name}.".startswith(tuple(on_disk)):
                raise ConfigError(
                    f"Accelerate 1.15 would not load the buffer {name}, since its layer goes to disk. "
                    f"Pass offload_buffers=True. Or: {UPGRADE}"
                )
    return original(*args, **kwargs)
