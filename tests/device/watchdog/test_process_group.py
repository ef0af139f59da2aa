"""The watchdog follows torch's default process group, with no launcher to help it."""

import sys

import pytest

from tests.support.processes import free_port
from tests.support.puppets import started

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group()
print("ready", flush=True)
for line in sys.stdin:
    exec(line)
    sys.stdout.flush()
"""


def torch_ranks(folder):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return started([sys.executable, "-c", SCRIPT], folder, [30, 30], env=env, seconds=300)


@pytest.mark.needs_patches("watchdog")
def test_loss_of_rank_0_is_named_in_a_group_that_was_started_again(tmp_path):
    with torch_ranks(tmp_path) as ranks:
        first_watchdogs = [process.watchdog() for process in ranks]
        for process in ranks:
            process.do("dist.destroy_process_group(); print('destroyed', os._exit)")
        for process in ranks:
            process.expect("destroyed <built-in function _exit>")
        assert not any(child.is_running() for child in first_watchdogs)
        port = free_port()
        for process in ranks:
            process.do(f"os.environ['MASTER_PORT'] = '{port}'; dist.init_process_group()")
            process.do("dist.all_reduce(torch.ones(1, device='mps')); print('again')")
        for process in ranks:
            process.expect("again")
        ranks[1].do("dist.broadcast(torch.ones(1, device='mps'), 0)")
        ranks[0].do("time.sleep(2); os.kill(os.getpid(), 9)")
        assert ranks[1].exit_code() != 0
        line = next(line for line in ranks[1].output.splitlines() if "Rank 1 stops" in line)
        assert "broadcast: rank 0 on" in line
        assert "was killed" in line


def test_rank_that_ends_with_os_exit_0_is_not_missed(tmp_path):
    with torch_ranks(tmp_path) as (saver, finisher):
        finisher.do("os._exit(0)")
        assert finisher.exit_code() == 0
        saver.do("time.sleep(3)")
        assert saver.finish() == 0
        assert "stops" not in saver.output
