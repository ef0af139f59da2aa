"""DiLoCo from a DeepSpeed config, and advice on a slow link for those who train without it."""

import inspect
from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch


@patch(
    "deepspeed.runtime.engine:DeepSpeedEngine.__init__",
    why='DeepSpeed ignores the "ds_mps" section of its config, and has no way to plug in an engine.',
    remove_when="DeepSpeed has DiLoCo.",
    required=True,
)
def diloco_from_config(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    from ds_mps.diloco import engine as diloco
    from ds_mps.diloco.options import from_deepspeed_config

    given = inspect.signature(original).bind(engine, *args, **kwargs).arguments
    config = given["config_class"]
    options = from_deepspeed_config(config._param_dict)
    if options:
        diloco.refuse_unsupported(config, given["model"], given.get("mpu"), given.get("mesh_device"))
    # An engine without an optimizer, such as a reference model's, never steps.
    if not options or not (given.get("optimizer") or config.optimizer_name):
        return original(engine, *args, **kwargs)
    diloco.become_worker(engine)
    original(engine, *args, **kwargs)
    diloco.start(engine, options)


@patch(
    "deepspeed.runtime.engine:DeepSpeedEngine._take_model_step",
    why="Nothing tells the user that the link, and not the GPU, sets the pace.",
    remove_when="DeepSpeed has a hook for the end of a step.",
)
def advise_engine_on_slow_link(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    from ds_mps.comm import advice

    advice.ignore(engine.basic_optimizer)
    result = original(engine, *args, **kwargs)
    worker = vars(engine).get("diloco")
    advice.count_step(engine, worker and worker.options.every)
    return result
