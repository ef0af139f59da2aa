"""A script's own `torch.mps.Stream` beside our collectives and the accelerator's streams."""

import pytest
import torch
import torch.distributed as dist

from ds_mps.device import streams
from tests.support import training

pytestmark = pytest.mark.skipif(not hasattr(torch.mps, "Stream"), reason="torch.mps has streams from 2.15")


def reduce_on_a_side_stream():
    with torch.mps.stream(torch.mps.Stream()):
        tensor = torch.arange(6.0, device="mps") * (dist.get_rank() + 1)
        work = dist.all_reduce(tensor[::2], async_op=True)
    work.wait()
    return tensor[::2].tolist()


def test_a_collective_may_start_on_a_side_stream_and_be_awaited_outside(ranks, staging):
    assert ranks(2).run(reduce_on_a_side_stream, env=staging) == [[0, 6, 12]] * 2


def train_on_a_side_stream():
    with torch.mps.stream(torch.mps.Stream()):
        return training.deepspeed_training(training.deepspeed_config(3, zero={"overlap_comm": True}))


def test_the_engine_trains_on_a_side_stream(ranks, staging):
    for result in ranks(2).run(train_on_a_side_stream, env=staging):
        training.assert_same_training(result, training.plain_training())


def recorded_on(stream):
    event = streams.Event()
    with torch.mps.stream(stream):
        event.record()
    return event


@pytest.mark.emulator
@pytest.mark.parametrize(
    "wait_for",
    [
        lambda side: streams.current_stream().wait_stream(side),
        lambda side: streams.current_stream().wait_event(side.record_event()),
        lambda side: streams.current_stream().wait_event(recorded_on(side)),
        lambda side: recorded_on(side).wait(),
    ],
    ids=["stream", "its event", "our event", "Event.wait"],
)
def test_our_streams_wait_for_a_side_stream(wait_for):
    side = torch.mps.Stream()
    with torch.mps.stream(side):
        torch.ones(1, device="mps")
    assert not side.query()
    wait_for(side)
    assert side.query()


@pytest.mark.emulator
def test_our_streams_do_not_stall_the_host_for_each_other():
    torch.ones(1, device="mps")
    streams.current_stream().wait_stream(streams.Stream())
    streams.current_stream().wait_event(streams.Stream().record_event())
    assert not torch.mps.default_stream().query()
