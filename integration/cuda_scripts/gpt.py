"""A GPT loop as it is written for CUDA: DDP, accumulation, pinned batches, a scaler and a resume."""

import contextlib
import os

import problems
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

ACCUMULATION = 2


def train(device, half, steps, resume):
    model = problems.make_gpt(seed=int(resume)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **problems.ADAMW)
    scaler = torch.amp.GradScaler("cuda", init_scale=1024, enabled=half)
    if resume:
        saved = torch.load("checkpoint.pt", map_location=device)
        for name, part in (("model", model), ("optimizer", optimizer), ("scaler", scaler)):
            part.load_state_dict(saved[name])
        torch.cuda.set_rng_state(saved["random"].cpu())
    ddp = DistributedDataParallel(model, device_ids=[torch.cuda.current_device()])
    for step in steps:
        shares = (each.chunk(dist.get_world_size())[dist.get_rank()] for each in problems.text(step))
        for micro, batch in enumerate(zip(*(each.chunk(ACCUMULATION) for each in shares), strict=True)):
            x, y = (each.pin_memory().to(device, non_blocking=True) for each in batch)
            with ddp.no_sync() if micro < ACCUMULATION - 1 else contextlib.nullcontext():
                with torch.autocast(device_type="cuda", dtype=torch.float16, enabled=half):
                    logits = ddp(x)
                scaler.scale(problems.loss_of(logits, y) / ACCUMULATION).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
    torch.cuda.synchronize()
    assert logits.is_mps and (logits.dtype == torch.float16) == scaler.is_enabled() == half
    dist.barrier()
    if dist.get_rank() == 0:
        parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save(saved | {"random": torch.cuda.get_rng_state()}, "checkpoint.pt")
        torch.save(saved["model"], f"weights-{half}.pt")
    dist.barrier()


if __name__ == "__main__":
    assert torch.cuda.is_available()
    device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=torch.device(device))
    for half in (False, True):
        train(device, half, range(3), resume=False)
        train(device, half, range(3, problems.STEPS), resume=True)
    dist.destroy_process_group()
