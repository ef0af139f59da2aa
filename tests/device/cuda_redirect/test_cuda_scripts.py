from pathlib import Path

import pytest

from tests.device.cuda_redirect import checks

WITH, WITHOUT = (Path(__file__).with_name(name) for name in ("with_setting.py", "without_setting.py"))
NEEDED_WITH = {
    "factories": ["cuda-switch", "cuda-tensors"],
    "types": ["cuda-types"],
    "loading": ["cuda-loading"],
    "device_count": ["cuda-functions"],
    "spawned_ranks_are_counted": ["cuda-spawn"],
    "autocast": ["cuda-autocast"],
    "mesh": ["cuda-mesh"],
    "fsdp1": ["cuda-fsdp1"],
    "device_map": ["cuda-device-map"],
    "compile": ["cuda-compile"],
    "missing_packages": ["cuda-missing-packages"],
}
NEEDED_WITHOUT = {
    "errors_keep_their_type_and_name_the_setting": ["cuda-errors"],
    "a_scaler_that_turned_itself_off": ["cuda-scaler-off", "cuda-unscaled-fp16"],
}


@pytest.fixture(scope="module")
def with_setting(tmp_path_factory):
    env = {"DS_MPS_CUDA": 1, "LOCAL_WORLD_SIZE": 3}
    return checks.failures_of(WITH, tmp_path_factory.mktemp("with"), env)


@pytest.fixture(scope="module")
def without_setting(tmp_path_factory):
    return checks.failures_of(WITHOUT, tmp_path_factory.mktemp("without"), {"DS_MPS_CUDA": None})


@pytest.mark.parametrize("check", checks.cases(WITH, NEEDED_WITH))
def test_with_the_setting(with_setting, check):
    assert with_setting[check] is None, with_setting[check]


@pytest.mark.parametrize("check", checks.cases(WITHOUT, NEEDED_WITHOUT))
def test_without_the_setting(without_setting, check):
    assert without_setting[check] is None, without_setting[check]
