"""Resizing an mps storage, which torch refuses and FSDP needs in order to free parameters."""

from typing import Any

import torch


def resize_(storage: Any, nbytes: int) -> None:
    """Swap in a new buffer, keeping the bytes that fit. Tensors over the storage follow it."""
    if nbytes == storage.nbytes():
        return
    with torch.inference_mode():
        new = torch.empty(nbytes, dtype=torch.uint8, device="mps")
        if kept := min(nbytes, storage.nbytes()):
            new[:kept].copy_(new.new_empty(0).set_(storage)[:kept])
        # Two buffers can be swapped only if they are the same size or one of them is empty.
        storage._swap_data_ptr_(new.new_empty(0).untyped_storage())
        storage._swap_data_ptr_(new.untyped_storage())
