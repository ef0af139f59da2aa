"""Checks that torch's faults on a Mac stay corrected. Each returns what is wrong, or None."""

import os

import torch

from ds_mps.device import memory
from ds_mps.patching import versions


def skips_work_in_silence() -> bool:
    return versions.is_among("torch", "<2.15")


def _queue_work() -> torch.Tensor:
    """Enough that the GPU is still busy with it when the host goes on. The result is all fifties."""
    tensor = torch.zeros(2**21, device="mps")
    for _ in range(50):
        tensor += 1
    return tensor


def non_blocking_copies() -> str | None:
    values = torch.arange(2**18, dtype=torch.float32)
    _queue_work()
    changed = values.clone()
    uploads = {
        "changed": changed.to("mps", non_blocking=True),
        "freed": (values + 0).to("mps", non_blocking=True),
    }
    changed.zero_()
    torch.zeros_like(values)  # Likely to take the freed source's place.
    for fate, upload in uploads.items():
        if not torch.equal(upload.cpu(), values):
            return f"a non-blocking upload read its source after that was {fate}"
    download = torch.zeros(2**21).copy_(_queue_work(), non_blocking=True)
    has_arrived = bool(download.eq(50).all())
    torch.mps.synchronize()
    return None if has_arrived else "a non-blocking download had not arrived when it was read"


def pinning() -> str | None:
    torch.ones(1).to("mps")  # The factories are corrected from a job's first copy on.
    pinned = {"pin_memory()": torch.ones(9).pin_memory(), "pin_memory=True": torch.ones(9, pin_memory=True)}
    for way, tensor in pinned.items():
        if tensor.device.type != "cpu" or tensor.sum() != 9:
            return f"{way} gave {tensor}"
    return None


def long_norms() -> str | None:
    values = torch.randn(2**21 + 7, generator=torch.Generator().manual_seed(0))
    # One rounding of the result to bfloat16, and in float32 the error of long sums.
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 2**-7)):
        tensor, expected = values.to(dtype).to("mps"), values.to(dtype).double().norm().item()
        for norm in (tensor.norm(2).item(), torch.linalg.vector_norm(tensor).item()):
            if not abs(norm / expected - 1) <= tolerance:
                return f"the norm of a long {dtype} tensor is {norm:.6g} and should be {expected:.6g}"
    return None


def checkpointed_attention_dropout() -> str | None:
    """With the identity for values, the output is the weights, and their gradient is the transpose."""
    from torch.utils.checkpoint import checkpoint

    keys = torch.randn(1, 1, 32, 32, generator=torch.Generator().manual_seed(0)).to("mps") / 4
    identity = torch.eye(32, device="mps")[None, None]
    values = identity.clone().requires_grad_()

    def attend(values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(keys, keys, values, dropout_p=0.5)

    weights = checkpoint(attend, values, use_reentrant=True)
    weights.backward(identity)
    if not 0.3 < weights.eq(0).float().mean().item() < 0.7:
        return "attention did not drop about half of its weights"
    if values.grad is None or not torch.allclose(values.grad.mT, weights, rtol=0, atol=1e-5):
        return "the backward pass dropped other attention weights than the forward pass"
    return None


def memory_limit() -> str | None:
    if skips_work_in_silence() and memory.allocation_limit() > 1:
        return (
            "the watermark variables allow more than the recommended memory, where this torch can give "
            "garbage with no error. Unset PYTORCH_MPS_HIGH_WATERMARK_RATIO and its LOW twin"
        )
    return None


def cache_trimming() -> str | None:
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1).to("mps"))])
    torch.mps.empty_cache()
    optimizer.step()
    start = torch.mps.driver_allocated_memory()
    tensors = [torch.ones(2**21 - 2**14 * index, device="mps") for index in range(20)]
    del tensors
    held, saved = torch.mps.driver_allocated_memory(), dict(os.environ)
    # As if so many ranks shared this Mac that each had no more than is held now.
    os.environ["LOCAL_WORLD_SIZE"] = str(torch.mps.recommended_max_memory() // held + 1)
    try:
        optimizer.step()
    finally:
        os.environ.clear()
        os.environ.update(saved)
    if torch.mps.driver_allocated_memory() > (start + held) / 2:
        return "a step that ended with memory full did not give freed blocks back"
    return None
