"""The benchmark runs and reports. What it measures is judged by people, not here."""

import json

import pytest

from ds_mps import cli
from ds_mps.bench import steps, timing
from tests.support import processes


def test_collectives_as_json():
    command = [processes.BIN / "ds-mps", "bench", "collectives", "--sizes=1KiB", "--rounds=3", "--json"]
    output = processes.run(command).stdout
    rows = json.loads(output[output.index('{\n  "setup"') :])["suites"]["collectives"]["rows"]
    assert [(row["operator"], row["bytes"]) for row in rows] == [
        (name, 1024) for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
    ]
    assert all(row["stock / ours"] == pytest.approx(row["stock p10 ms"] / row["ours p10 ms"]) for row in rows)


@pytest.mark.parametrize("size", [1, 2])
def test_a_zero_step_synchronises_at_most_once_a_collective(ranks, size):
    for row in ranks(size).run(steps._on_each_rank, 400)[0]:
        assert row["syncs by ds_mps"] <= row["collectives"] and bool(row["collectives"]) == (size > 1)


def test_contenders_take_turns_in_changing_order():
    calls = []
    timing.interleave({name: lambda name=name: calls.append(name) for name in "abc"}, 20)
    rounds = [tuple(calls[start : start + 3]) for start in range(0, len(calls), 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds) and len(set(rounds)) > 3


def test_an_unknown_suite_is_named(capsys):
    assert cli.main(["bench", "colectives"]) == 1
    assert "no suite 'colectives'" in capsys.readouterr().err
