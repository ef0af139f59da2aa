"""Resuming at ZeRO-3 with a layer that looks at its child's weight, as PEFT's layers do."""

import pytest

from tests.support import training
from tests.support.offload import config, train, train_with_a_restart


class ReadsItsChildsDtype(training.Classifier):
    def forward(self, inputs, labels):
        return super().forward(inputs.to(self.layers[3].weight.dtype), labels)


@pytest.mark.needs_patches("zero3-adapter-resume")
def test_it_resumes_with_small_weights_kept_gathered(ranks, tmp_path):
    settings = config(3, zero={"stage3_param_persistence_threshold": 10**4, "stage3_prefetch_bucket_size": 0})
    options = {"model_class": ReadsItsChildsDtype}
    [expected] = ranks(1).run(train, settings, 4, **options)
    [actual] = ranks(1).run(train_with_a_restart, settings, tmp_path, 4, **options)
    training.assert_same_training(actual, expected, tolerance=0)
