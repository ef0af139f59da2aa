"""ZeRO-3 on two hosts at the default limit, with no launcher that could stop the survivors for us."""

import contextlib
import json
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support import training
from tests.support.network import Network, why_unavailable
from tests.support.processes import run
from tests.support.puppets import started

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("watched_training.py")


@contextlib.contextmanager
def job(folder, *arguments):
    """Two ranks, paused after three steps until each is sent a line. Each has a working folder of its own."""
    with Network() as network:
        (link,) = network.links
        env = {"MASTER_ADDR": link.addresses[0], "MASTER_PORT": 29500, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        in_own_folder = ["sh", "-c", 'mkdir -p "$0/mac$RANK" && cd "$0/mac$RANK" && exec "$@"', folder]
        command = [*in_own_folder, sys.executable, SCRIPT, *arguments]
        with started(command, folder, [None, None], network, env, seconds=800) as ranks:
            yield link, ranks
            assert network.leftovers(10) == []


def assert_stopped(process, since, within, *words):
    assert process.exit_code(120) != 0
    seconds = time.monotonic() - since
    line = next(line for line in process.output.splitlines() if line.startswith("[ds_mps] error: Rank"))
    print(f"after {seconds:.1f} s: {line}")
    assert seconds < within
    assert all(word in line for word in words)


def assert_finished(ranks, first_step=0):
    for process in ranks:
        assert process.exit_code(400) == 0, process.output
        (line,) = (line for line in process.output.splitlines() if line.startswith("losses "))
        assert json.loads(line.removeprefix("losses ")) == pytest.approx(REFERENCE[first_step:], abs=1e-5)


def killed_rank_0(link, ranks):
    ranks[1].do("")
    time.sleep(5)
    ranks[0].popen.kill()
    assert_stopped(ranks[1], time.monotonic(), 10, "rank 0 on", link.addresses[0], "all_gather", "killed")


def stopped_rank_0(link, ranks):
    ranks[1].do("")
    ranks[0].signal_group(signal.SIGSTOP)
    assert_stopped(ranks[1], time.monotonic(), 45, "rank 0 on", link.addresses[0], "during all_gather")
    ranks[0].signal_group(signal.SIGCONT)
    ranks[0].do("")  # Until it waits for the other rank, it has its grace period.
    assert ranks[0].exit_code() != 0


def link_down(link, ranks):
    since = time.monotonic()
    link.down()
    for process in ranks:
        process.do("")
    for process, other in zip(ranks, (1, 0), strict=True):
        assert_stopped(process, since, 45, f"rank {other} on", link.addresses[other], "during all_gather")


SCENARIOS = [
    killed_rank_0,
    stopped_rank_0,
    link_down,
]
REFERENCE = training.plain_training()[0]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The scenarios mostly sleep, so they run at once, after all the jobs have paid for their imports."""
    if reason := why_unavailable(False):
        pytest.skip(reason)
    with contextlib.ExitStack() as jobs, ThreadPoolExecutor(len(SCENARIOS)) as pool:
        ready = [jobs.enter_context(job(tmp_path_factory.mktemp(each.__name__))) for each in SCENARIOS]
        yield {each: pool.submit(each, *parts) for each, parts in zip(SCENARIOS, ready, strict=True)}


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_scenario(outcomes, scenario):
    outcomes[scenario].result()


def test_kill_during_a_second_save_under_one_tag_loses_only_that_save(tmp_path):
    save = "engine.save_checkpoint('run', 'last', client_state={{'bomb': {}}})"
    bomb = "type('Bomb', (), {'__reduce__': lambda _: os.kill(os.getpid(), 9)})()"
    with job(tmp_path) as (_, ranks):
        for process, second in zip(ranks, (None, bomb), strict=True):
            process.do(f"{save.format(None)}; engine.global_steps = 5; {save.format(second)}")
        assert all(process.exit_code(200) != 0 for process in ranks)
    with job(tmp_path, "--checkpoints", "run") as (_, ranks):
        for process in ranks:
            process.do("")
        assert_finished(ranks, first_step=3)

    # The merge that docs/checkpoints.md describes after a kill, on the Mac that did not have rank 0.
    shutil.copytree(tmp_path / "mac0/run/last", tmp_path / "mac1/run/last", dirs_exist_ok=True)
    (clone,) = (tmp_path / "mac1/run/last/.ds_mps-earlier-v1").glob("save-*")
    arguments = [clone.parent, "merged", "--tag", clone.name, "--safe_serialization"]
    run([sys.executable, "run/zero_to_fp32.py", *arguments], cwd=tmp_path / "mac1")
    merged = safetensors.torch.load_file(tmp_path / "mac1/merged/model.safetensors")
    torch.testing.assert_close(merged, training.plain_training(steps=3)[1], rtol=0, atol=1e-5)
