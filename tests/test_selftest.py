"""`ds-mps selftest` passes here, and each of its checks fails when its fault is injected."""

import contextlib
import json
from unittest import mock

import pytest
import torch

from ds_mps import cli
from ds_mps.cli import local_job
from ds_mps.cli.selftest import checks
from ds_mps.comm.reductions import Reduction
from ds_mps.comm.region import Region
from ds_mps.errors import DsMpsError
from ds_mps.kernels.checks import KERNELS
from ds_mps.transfer import copy
from tests.support import processes


def stale_view(storage):
    return torch.empty(0, dtype=torch.uint8, device="mps").set_(storage).cpu().untyped_storage()


def keep_own_share(reduction, values, out):
    """The fault in DeepSpeed's own staging: gradients come back unreduced."""
    out.copy_(values[torch.distributed.get_rank()])


@contextlib.contextmanager
def idle(kernel):
    with mock.patch.object(kernel, "fast", lambda *args: None), mock.patch.object(kernel, "_problems", {}):
        yield


FAULTS = {
    "allocation": lambda: mock.patch("torch.ones", torch.zeros),
    "safe copies": lambda: mock.patch.object(copy, "_download", lambda destination, source: None),
    "zero-copy view": lambda: mock.patch("torch.mps._host_alias_storage", stale_view),
    "storage resize": lambda: mock.patch("ds_mps.device.storage.resize_"),
    "checkpointed dropout": lambda: mock.patch("torch.mps._initialized", False),
    **{f"kernel {kernel.name}": lambda kernel=kernel: idle(kernel) for kernel in KERNELS},
    "collectives, zero-copy": lambda: mock.patch.object(Reduction, "__call__", keep_own_share),
    "collectives, copy path": lambda: mock.patch.object(Region, "write_back", lambda region: None),
    "ZeRO-3 on two ranks": lambda: mock.patch.object(Reduction, "__call__", keep_own_share),
}


def without_and_with_fault(size, name):
    check = checks.by_rank_count()[size][name]
    clean = check()
    with FAULTS[name]():
        return clean, check()


@pytest.mark.parametrize(
    ("size", "name"), [(size, name) for size, named in checks.by_rank_count().items() for name in named]
)
def test_each_check_can_fail(ranks, size, name):
    outcomes = (
        [without_and_with_fault(size, name)]
        if size == 1
        else ranks(2).run(without_and_with_fault, size, name)
    )
    assert all(clean is None and faulty for clean, faulty in outcomes)


def test_the_command_passes():
    output = processes.run([processes.BIN / "ds-mps", "selftest", "--json"], env={"HF_HUB_OFFLINE": 1}).stdout
    report = json.loads(output[output.index('{\n  "version"') :])
    assert report["ok"] and [check["name"] for check in report["checks"]] == list(FAULTS)


def test_a_crashed_rank_is_a_failed_check(monkeypatch, capsys):
    monkeypatch.setattr(local_job, "run_on_ranks", mock.Mock(side_effect=DsMpsError("Rank 0 failed")))
    assert cli.main(["selftest"]) == 1
    assert "FAIL  checks on 2 ranks: Rank 0 failed" in capsys.readouterr().out
