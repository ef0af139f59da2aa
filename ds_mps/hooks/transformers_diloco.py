"""Under DiLoCo, Trainer, transformers and PEFT evaluate, save and hand back the merged model."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch

_ONE_RANK = "It takes one rank's weights for the model."
_UNTIL = "The library knows of training in which the ranks' weights differ."


def _worker(model: Any) -> Any:
    if "ds_mps.diloco" not in sys.modules:
        return None
    from ds_mps.diloco.worker import worker_of

    return worker_of(model)


def _save_merged(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if worker := _worker(model):
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments | kwargs
        if given.get("state_dict") is None:
            with worker.merged_if_all_ask("save_pretrained"):
                return original(model, *args, **kwargs)
    return original(model, *args, **kwargs)


@patch("transformers.modeling_utils:PreTrainedModel.save_pretrained", why=_ONE_RANK, remove_when=_UNTIL)
def save_merged_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _save_merged(original, *args, **kwargs)


@patch("peft.peft_model:PeftModel.save_pretrained", why=_ONE_RANK, remove_when=_UNTIL)
def save_merged_adapter(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _save_merged(original, *args, **kwargs)


@patch(
    "transformers.trainer:Trainer.evaluation_loop",
    why="Each rank would score its own weights, and the metric would belong to no model that is saved.",
    remove_when=_UNTIL,
)
def evaluate_merged_model(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not (worker := _worker(trainer.model)):
        return original(trainer, *args, **kwargs)
    with worker.merged():
        return original(trainer, *args, **kwargs)


@patch(
    "transformers.trainer:Trainer._finalize_training",
    why="Training can end between outer steps, and leave the ranks with different weights.",
    remove_when=_UNTIL,
)
def merge_when_training_ends(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if worker := _worker(trainer.model):
        worker.synchronize()
    return original(trainer, *args, **kwargs)


@patch(
    "transformers.trainer:Trainer._load_best_model",
    why="It resumes the best checkpoint, which gives each worker its own weights again.",
    remove_when=_UNTIL,
)
def merge_best_model(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, *args, **kwargs)
    if worker := _worker(trainer.model):
        worker.synchronize()
    return result
