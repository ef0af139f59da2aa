"""Runs the table in table.py."""

import re

import pytest

from integration.matrix.launches import Launches
from integration.matrix.table import CASES


@pytest.fixture(scope="module")
def launches(request, ranks, tmp_path_factory):
    selected = [item.callspec.params["case"] for item in request.session.items if item.function is test_case]
    return Launches(selected, ranks, tmp_path_factory.mktemp)


@pytest.mark.needs_patches("pipeline-clipping", case="pipeline_tied-deepspeed2-zero0-fp32")
@pytest.mark.needs_patches("profiler-parameters", "profiler-linear-layers", case="flops-deepspeed2-zero3")
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=[pytest.mark.slow] * case.slow) for case in CASES]
)
def test_case(case, launches, record_property):
    for leg, site in enumerate(case.route):
        for rank, (failure, faults, remark) in enumerate(launches.outcomes(case, leg)):
            record_property("faults", faults)
            record_property("remark", remark)
            assert not any(faults.values()), (
                f"On rank {rank} of {site} the emulator counted {faults}\n{failure}"
            )
            if expected := case.feature.upstream_failure:
                assert re.search(expected, failure), f"Rank {rank} of {site}: {failure or 'it works now'}"
            elif failure:
                pytest.fail(f"Rank {rank} of {site}:\n{failure}", pytrace=False)
