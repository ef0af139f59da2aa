import logging

import torch

from ds_mps import log, versions


def test_a_newer_library_gets_one_notice(monkeypatch, caplog):
    monkeypatch.setattr(log.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "_said", set())
    with caplog.at_level(logging.INFO, "ds_mps"):
        monkeypatch.setattr(torch, "__version__", "2.16.9+cpu")
        versions.notice_untested()
        assert not caplog.messages
        monkeypatch.setattr(torch, "__version__", "2.100.0.dev1")
        versions.notice_untested()
        versions.notice_untested()
    assert len(caplog.messages) == 1 and "torch 2.100.0.dev1 (tested up to 2.16)" in caplog.messages[0]
