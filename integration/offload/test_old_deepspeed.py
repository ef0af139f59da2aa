"""What is refused on DeepSpeed 0.19."""

from unittest import mock

import pytest

from ds_mps.patching import installed_since
from integration.offload.support import config
from integration.offload.test_ssd_offload import PLACES, error_of_starting, ssd_config


def error_of_starting_on_0_19(settings):
    with mock.patch("ds_mps.hooks.deepspeed_ssd.installed_since", return_value=False):
        return error_of_starting(settings)


@pytest.mark.parametrize("place", ["optimizer", "parameters"])
def test_ssd_offload_asks_for_an_upgrade(ranks, tmp_path, place):
    [error] = ranks(1).run(error_of_starting_on_0_19, ssd_config(tmp_path, **PLACES[place]))
    assert '"nvme" needs DeepSpeed 0.20' in error


@pytest.mark.skipif(installed_since("deepspeed", "0.20"), reason="the patch is for earlier releases")
def test_quantized_weights_ask_for_an_upgrade(ranks):
    [error] = ranks(1).run(error_of_starting, config(3, zero={"zero_quantized_weights": True}))
    assert "Quantized weights need DeepSpeed 0.20" in error
