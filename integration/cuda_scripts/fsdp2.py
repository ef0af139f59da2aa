"""FSDP2 as it is written for CUDA, with a resume from a distributed checkpoint."""

import os

import problems
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard


def train(mesh, half, steps, resume):
    model = problems.make_gpt(seed=int(resume)).cuda()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), **problems.ADAMW)
    scaler = torch.amp.GradScaler("cuda", init_scale=1024, enabled=half)
    if resume:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=f"checkpoint-{half}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    for step in steps:
        x, y = (each.chunk(mesh.size())[dist.get_rank()].to("cuda") for each in problems.text(step))
        with torch.autocast("cuda", enabled=half):
            logits = model(x)
        scaler.scale(problems.loss_of(logits, y)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert logits.is_mps and (logits.dtype == torch.float16) == scaler.is_enabled() == half
    weights, state = get_state_dict(model, optimizer)
    if not resume:
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=f"checkpoint-{half}")
    return {name: weight.full_tensor() for name, weight in weights.items()}


if __name__ == "__main__":
    ranks = int(os.environ["WORLD_SIZE"])
    assert torch.accelerator.device_count() == ranks
    torch.cuda.set_device(torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl")
    mesh = dist.init_device_mesh("cuda", (ranks,))
    for half in (False, True):
        train(mesh, half, range(3), resume=False)
        weights = train(mesh, half, range(3, problems.STEPS), resume=True)
        if dist.get_rank() == 0:
            torch.save(weights, f"weights-{half}.pt")
    dist.destroy_process_group()
