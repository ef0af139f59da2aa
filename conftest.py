import signal

import pytest
import torch

from tests.support.huggingface import is_before_1_16
from tests.support.ranks import Pools, is_emulated

pytest_plugins = ["tests.support.logs", "integration.matrix.support_table"]


def pytest_configure():
    # A shell starts background jobs deaf to Ctrl-C, and what the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if "ranks" in item.fixturenames:
        item.add_marker("ranks")
    if "ranks" in item.fixturenames or item.path.is_relative_to(item.config.rootpath / "integration"):
        item.add_marker("device")


def pytest_collection_finish(session):
    needs_device = any(item.get_closest_marker("device") for item in session.items)
    if needs_device and not torch.backends.mps.is_available():
        raise pytest.UsageError("There is no mps device. On Linux, run: ds-mps emulate -- pytest")


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulator") and not is_emulated():
        pytest.skip("needs the emulator's counters or faults, and this device is real")
    if item.get_closest_marker("fsdp2") and is_before_1_16():
        pytest.skip("FSDP2 is refused before Accelerate 1.16")


@pytest.fixture(autouse=True)
def _no_unmarked_processes(request, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("A test that starts a process needs the marker `device`, which keeps `make quick` quick.")

    if not request.node.get_closest_marker("device"):
        monkeypatch.setattr("subprocess.Popen.__init__", refuse)
        monkeypatch.setattr("os.fork", refuse)


@pytest.fixture(scope="session")
def pools():
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def ranks(pools):
    """`ranks(2).run(function, *args)` runs a module-level function on two ranks and returns their results."""
    return pools.get


@pytest.fixture(autouse=True)
def _fresh_ranks(pools):
    """Only between tests, since a test may leave something on its ranks for its next call."""
    pools.retire_crowded_and_idle()


@pytest.fixture(params=[True, False], ids=["zero-copy", "copy"])
def staging(request):
    """The environment for each staging path, to pass as `env=`."""
    return {"DS_MPS_ZERO_COPY": str(int(request.param))}
