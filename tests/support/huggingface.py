import contextlib
import os
from unittest import mock

from ds_mps.patching import versions


@contextlib.contextmanager
def fresh_accelerate():
    """The shared ranks outlive a test, and Accelerate and transformers keep their choices in globals."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()


def is_before_1_16():
    return versions.is_among("accelerate", "<1.16")
