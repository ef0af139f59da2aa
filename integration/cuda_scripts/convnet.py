"""A classifier as it is written for CUDA: mp.spawn, SyncBatchNorm and the older spellings of AMP."""

import sys

import problems
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


def worker(gpu, gpus, port):
    assert torch.cuda.device_count() == gpus
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=gpu, world_size=gpus)
    torch.cuda.set_device(gpu)
    torch.backends.cudnn.benchmark = True
    for half in (False, True):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(problems.make_convnet()).cuda(gpu)
        ddp = nn.parallel.DistributedDataParallel(model, device_ids=[gpu])
        optimizer = torch.optim.SGD(ddp.parameters(), **problems.SGD)
        scaler = torch.cuda.amp.GradScaler(init_scale=1024, enabled=half)
        for step in range(problems.STEPS):
            # Two ranks get three images and five.
            x, y = (
                each.tensor_split([3][: gpus - 1])[gpu].cuda(gpu, non_blocking=True)
                for each in problems.images(step)
            )
            with torch.cuda.amp.autocast(enabled=half):
                logits = ddp(x)
            optimizer.zero_grad()
            scaler.scale(problems.loss_of(logits, y) * len(y) * gpus / problems.BATCH).backward()
            scaler.step(optimizer)
            scaler.update()
        assert logits.is_mps and (logits.dtype == torch.float16) == scaler.is_enabled() == half
        if gpu == 0:
            torch.save(model.state_dict(), f"weights-{half}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    mp.spawn(worker, args=(gpus, sys.argv[1]), nprocs=gpus)
