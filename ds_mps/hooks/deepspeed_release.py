"""Refuses a DeepSpeed that is too old, but only when it is used: other libraries import it unasked."""

from collections.abc import Callable
from typing import Any

from ds_mps.errors import DsMpsError
from ds_mps.hooks.deepspeed_startup import deepspeed_is_on_mps
from ds_mps.patching import patch

_OLD_RELEASE: dict[str, Any] = {
    "why": "Earlier releases of DeepSpeed train wrongly, in ways that no config key gives away.",
    "remove_when": "pip refuses an install that breaks another package's bounds.",
}


@patch("deepspeed.runtime.config:DeepSpeedConfig.__init__", **_OLD_RELEASE)
@patch("deepspeed.inference.engine:InferenceEngine.__init__", **_OLD_RELEASE)
def refuse_old_deepspeed(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    import deepspeed

    from ds_mps.versions import deepspeed_problem

    if (problem := deepspeed_problem(deepspeed.__version__)) and deepspeed_is_on_mps():
        raise DsMpsError(" ".join(problem))
    original(*args, **kwargs)
