"""Spawned workers, slow name lookups, forks, and the features that need Linux."""

import contextlib
import sys

import pytest
from accelerate import notebook_launcher

from tests.support import processes

UNGUARDED = """
import torch

torch.distributed.init_process_group()
# Larger than a pipe, so the parent is still writing it when the worker stops.
samples = list(range(200_000))
next(iter(torch.utils.data.DataLoader(samples, num_workers=1, multiprocessing_context="spawn")))
"""
FAILING_TORCHRUN = """
import socket
socket.getfqdn = lambda name="": print("looked up") or "mac.invalid"
from torch.distributed.run import main
main(["--no-python", "false"])
"""


def test_a_worker_of_an_unguarded_script_is_told_of_the_guard(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    env = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": processes.free_port()}
    result = processes.run([sys.executable, "train.py"], cwd=tmp_path, env=env, check=False, timeout=200)
    assert result.returncode == 1
    assert "train.py. macOS starts each worker" in result.stdout
    assert 'under `if __name__ == "__main__":`' in result.stdout and "in use" not in result.stdout


@pytest.mark.needs_patches("torchrun-host-name")
def test_torchrun_starts_and_reports_a_failure_without_looking_up_its_name():
    output = processes.python(FAILING_TORCHRUN, check=False).stdout
    assert "false FAILED" in output and "looked up" not in output


@pytest.mark.needs_patches("notebook-fork")
@pytest.mark.parametrize(("ranks", "on_cpu", "warned"), [(2, "0", True), (1, "0", False), (2, "1", False)])
def test_notebook_launcher_warns_of_its_fork(warnings_given, monkeypatch, ranks, on_cpu, warned):
    monkeypatch.setenv("ACCELERATE_USE_CPU", on_cpu)
    with contextlib.suppress(ValueError):  # The bad precision stops it before it forks this process.
        notebook_launcher(print, num_processes=ranks, mixed_precision="none such")
    assert any("forks its 2 ranks" in warning for warning in warnings_given()) == warned
