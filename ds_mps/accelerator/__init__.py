"""DeepSpeed's accelerator for mps."""

# DeepSpeed asks for the class while it loads, so it has to start loading first.
import deepspeed  # noqa: F401

from ds_mps.accelerator.interface import MPSAccelerator

__all__ = ["MPSAccelerator"]
