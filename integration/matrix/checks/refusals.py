"""What cannot work on a Mac is refused at the start, with its key and what to use instead."""

import deepspeed
import pytest

from ds_mps.errors import ConfigError
from integration.matrix.checks import problem
from tests.support import training


def at_initialize(case, key, instead, **changes):
    with pytest.raises(ConfigError, match=f'"{key}".*{instead}'):
        training.make_engine(problem.config(case, **changes))


def at_init_inference(case, key, instead, **options):
    with pytest.raises(ConfigError, match=f'"{key}".*{instead}'):
        deepspeed.init_inference(training.make_model(), **options)
