import logging

import deepspeed
import pytest
import torch

from ds_mps import log, versions
from ds_mps.errors import DsMpsError
from ds_mps.hooks import deepspeed_release
from tests.support.processes import ROOT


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


@pytest.mark.parametrize("version", ["0.9.30", "0.19.9", "0.20.2+1a2b3c4"])
def test_an_older_deepspeed_is_refused_on_mps_alone(monkeypatch, version):
    monkeypatch.setattr(deepspeed, "__version__", version)
    with pytest.raises(DsMpsError, match=r"needs 0\.20\.3 or later.*pip install"):
        deepspeed.DeepSpeedConfig({"train_batch_size": 1})
    with pytest.raises(DsMpsError, match=r"needs 0\.20\.3 or later"):
        deepspeed.init_inference(torch.nn.Linear(1, 1))
    monkeypatch.setattr(deepspeed_release, "deepspeed_is_on_mps", lambda: False)
    assert deepspeed.DeepSpeedConfig({"train_batch_size": 1}).train_batch_size == 1


def test_the_oldest_deepspeed_accepted_is_the_one_that_pip_is_told():
    oldest = ".".join(map(str, versions.OLDEST_DEEPSPEED))
    assert f'"deepspeed>={oldest}"' in (ROOT / "pyproject.toml").read_text()
    assert not any(map(versions.deepspeed_problem, [oldest, f"{oldest}+1a2b3c4", "0.100.0", "1.0"]))
