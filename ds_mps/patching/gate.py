"""The one answer to "is this job on mps?". On the CPU, the libraries are left as they are."""

import os
from typing import Any

# torch has no device for a whole job, so its patches look at the tensors that they are given.
GATED_LIBRARIES = ("deepspeed", "accelerate", "transformers", "peft", "trl")


def job_is_on_mps(library: str, subject: Any = None) -> bool:
    """As `library` sees it. `subject` is a call's first argument: a Trainer or Accelerator knows best."""
    if library == "deepspeed":
        from deepspeed.accelerator import get_accelerator

        return get_accelerator().device_name() == "mps"
    if library not in GATED_LIBRARIES:
        return os.environ.get("DS_ACCELERATOR", "mps") == "mps" and not _accelerate_is_told_cpu()
    from accelerate import Accelerator, PartialState
    from accelerate.utils import is_mps_available

    accelerator = getattr(subject, "accelerator", subject)
    # Making a PartialState to ask it would start a process group. Its instances all share this dict.
    device = getattr(PartialState, "_shared_state", {}).get("device")
    if isinstance(accelerator, Accelerator):
        device = getattr(getattr(accelerator, "state", None), "__dict__", {}).get("device", device)
    return device.type == "mps" if device else is_mps_available() and not _accelerate_is_told_cpu()


def _accelerate_is_told_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "y", "yes", "t", "true", "on")
