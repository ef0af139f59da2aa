"""A pytest plugin for reading what ds_mps has warned of."""

import logging

import pytest

from ds_mps import log


@pytest.fixture
def warnings_given(monkeypatch):
    """A function that lists this test's warnings. Those that earlier tests gave can be given again."""
    monkeypatch.setattr(log, "_said", set())
    messages = []

    class Collector(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())

    monkeypatch.setattr(log.logger, "handlers", [*log.logger.handlers, Collector(logging.WARNING)])
    return messages.copy
