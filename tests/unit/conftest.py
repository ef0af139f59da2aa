"""These tests need no device and start no process, which keeps `make quick` quick."""

import pytest


@pytest.fixture(autouse=True)
def _no_child_processes(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("A test that starts a process belongs in tests/device or tests/ranks.")

    monkeypatch.setattr("subprocess.Popen.__init__", refuse)
    monkeypatch.setattr("os.fork", refuse)
