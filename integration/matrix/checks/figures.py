"""What DeepSpeed's timers, profiler and loggers report."""

import contextlib
import io
import re
import time
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.utils import see_memory_usage

from integration.matrix.checks import problem
from tests.support import training

GIB = 2**30
QUEUED_SECONDS = 0.05
LATE_SECONDS = 1.0


@contextlib.contextmanager
def printed():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        yield text


@contextlib.contextmanager
def slow_forward(model):
    """As on a GPU, the forward pass returns at once, and whoever synchronises next waits for it."""
    queued, synchronize = [], torch.mps.synchronize

    def wait():
        while queued:
            time.sleep(queued.pop())
        synchronize()

    hook = model.register_forward_hook(lambda *_: queued.append(QUEUED_SECONDS))
    with hook, mock.patch.object(torch.mps, "synchronize", wait):
        yield


def wall_clock_breakdown(case):
    settings = problem.config(case, accumulation=1, wall_clock_breakdown=True, steps_per_print=1)
    with problem.engine_for(settings) as engine, slow_forward(engine.module.layers), printed() as text:
        start = time.perf_counter()
        problem.assert_trains_as_plain(case, engine)
        elapsed = time.perf_counter() - start
    if dist.get_rank() == 0:
        phases = [re.findall(rf"\| {name}: ([\d.]+)", text.getvalue()) for name in ("fwd", "bwd", "step")]
        forward, backward, step = ([float(ms) / 1000 for ms in phase] for phase in phases)
        assert len(forward) == len(backward) == len(step) == problem.STEPS, text.getvalue()
        assert min(forward) >= QUEUED_SECONDS, f"the forward timer did not wait for the device: {forward}"
        assert min(backward + step) > 0
        assert sum(forward + backward + step) <= elapsed


def memory_usage(case):
    def report():
        with printed() as text:
            see_memory_usage("now", force=True)
        return [float(figure) for figure in re.findall(r"MA ([\d.]+) GB", text.getvalue())]

    report()  # Collects garbage, and resets the peak.
    start = torch.mps.current_allocated_memory() / GIB
    # In pieces of 8 MiB, since a Mac reserves 1 GiB for a tensor of 10.
    pieces = [torch.empty(GIB // 128, dtype=torch.uint8, device="mps") for _ in range(24)]
    del pieces[8:]
    now, peak = report()
    assert now == pytest.approx(start + 1 / 16, abs=0.01)  # It prints two decimals.
    assert peak == pytest.approx(start + 3 / 16, abs=0.01)


def flops_profiler(case):
    file = case.folder / "profile"
    profiler = {"enabled": True, "profile_step": 1, "output_file": str(file)}
    with problem.engine_for(problem.config(case, accumulation=1, flops_profiler=profiler)) as engine:
        problem.assert_trains_as_plain(case, engine)
    if dist.get_rank() == 0:
        model, samples = training.make_model(), training.GLOBAL_BATCH // dist.get_world_size()
        expected = {
            "params per GPU": sum(parameter.numel() for parameter in model.parameters()),
            "fwd MACs per GPU": samples * sum(p.numel() for p in model.parameters() if p.dim() == 2),
        }
        for label, figure in expected.items():
            number, thousands = re.search(rf"{label}: +([\d.]+) ?(K?)", file.read_text()).groups()
            assert float(number) * (1000 if thousands else 1) == pytest.approx(figure, abs=5), label


def comms_logger(case):
    from deepspeed.comm import comm
    from deepspeed.utils.comms_logging import CommsLogger

    size = dist.get_world_size()
    with mock.patch.object(comm, "comms_logger", CommsLogger()) as logger:
        with problem.engine_for(problem.config(case, comms_logger={"enabled": True})) as engine:
            problem.assert_trains_as_plain(case, engine)
        tensor = torch.ones(100_003, device=problem.device())
        start = time.perf_counter()
        for _ in range(3):
            deepspeed.comm.all_reduce(tensor)
        elapsed = time.perf_counter() - start
        count, milliseconds, gigabits, _ = logger.comms_dict["all_reduce"][tensor.nbytes]
        gathered = tensor.new_empty(size * tensor.numel())
        dist.barrier()
        time.sleep(LATE_SECONDS * (dist.get_rank() == 1))
        deepspeed.comm.all_gather_into_tensor(gathered, tensor, async_op=True).wait()
        _, (gather_ms,), _, _ = max(logger.comms_dict["all_gather_into_tensor"].items())[1]
        with printed() as text:
            deepspeed.comm.log_summary(show_straggler=True)
    assert (count, tensor[-1].item()) == (3, size**3)
    assert 0 < sum(milliseconds) <= elapsed * 1000
    assert gigabits == pytest.approx([2 * 8 * tensor.nbytes / (ms * 1e6) for ms in milliseconds])
    # ZeRO-3's gathers are asynchronous like this one, whose time must include the wait for rank 1.
    assert dist.get_rank() or gather_ms > LATE_SECONDS * 1000 / 4
    assert dist.get_rank() or re.search(r"390.64 KB +3 ", text.getvalue()), text.getvalue()
