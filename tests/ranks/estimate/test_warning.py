from unittest import mock

import pytest
import torch

from ds_mps import log
from tests.support import training

MIB = 2**20


def initialize(stage, budget_of_mac, sharded_init=False, optimizer=None):
    """Returns the warnings for a model of 2**18 parameters: one byte for each makes 0.25 MiB."""
    import deepspeed

    config = training.deepspeed_config(stage)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=sharded_init):
        model = torch.nn.Linear(512, 512, bias=False)
    options = {}
    if optimizer:
        del config["optimizer"]
        options["optimizer"] = optimizer(model.parameters(), lr=0.1)
    with (
        mock.patch("torch.mps.recommended_max_memory", return_value=budget_of_mac),
        mock.patch.object(log, "_said", set()),
        mock.patch.object(log.logger, "warning") as warning,
    ):
        training.make_engine(config, model, **options).destroy()
    return [call.args[0] for call in warning.call_args_list if "model states" in call.args[0]]


@pytest.mark.parametrize(
    ("options", "needed", "shortfall"),
    [({"stage": 0}, "4.0", "2.5"), ({"stage": 3, "sharded_init": True}, "2.0", "0.5")],
)
def test_initialize_names_the_shortfall(ranks, options, needed, shortfall):
    for (warning,) in ranks(2).run(initialize, budget_of_mac=3 * MIB, **options):
        assert f"need {needed} MiB" in warning
        assert f"{shortfall} MiB more than its budget of 1.5 MiB" in warning


def test_no_warning_when_sharding_or_a_lean_optimizer_makes_it_fit(ranks):
    assert ranks(2).run(initialize, 3, 5 * MIB) == [[], []]
    assert ranks(2).run(initialize, 0, 5 * MIB, optimizer=torch.optim.SGD) == [[], []]
