"""Where several patches wrap one target, their order is behaviour."""

import functools
import importlib
import inspect

import pytest

_C10D, _ENGINE = "torch.distributed.distributed_c10d:", "deepspeed.runtime.engine:DeepSpeedEngine."
OUTERMOST_FIRST = {
    f"{_C10D}init_process_group": ["start_watchdog", "start_groups_on_gloo", "advise_loop_on_slow_link"],
    f"{_C10D}destroy_process_group": ["stop_watchdog", "drain_before_destroy"],
    f"{_ENGINE}__init__": ["guard_copies_of_engine", "diloco_from_config"],
    f"{_ENGINE}save_checkpoint": ["save_checkpoint_safely", "guard_copies_of_state"],
    f"{_ENGINE}load_checkpoint": [
        "load_the_same_checkpoint",
        "resume_from_ssd_like_from_memory",
        "guard_copies_of_state",
    ],
    "accelerate.checkpointing:save_accelerator_state": ["accelerate_saves_mps_rng", "save_diloco_workers"],
    "accelerate.checkpointing:load_accelerator_state": ["accelerate_restores_mps_rng", "load_diloco_workers"],
}


@pytest.mark.parametrize("target", OUTERMOST_FIRST)
def test_wrappers_keep_their_order(target):
    from ds_mps.hooks.accelerate_limits import is_before_1_16

    module, _, path = target.partition(":")
    function, found = functools.reduce(getattr, path.split("."), importlib.import_module(module)), []
    while "replacement" in function.__code__.co_freevars:
        held = inspect.getclosurevars(function).nonlocals
        found.append(held["replacement"].__name__)
        function = held["original"]
    assert found == [name for name in OUTERMOST_FIRST[target] if is_before_1_16() or "mps_rng" not in name]
