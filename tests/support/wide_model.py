"""The training problem with a million weights, so that they outweigh buckets and protocol overhead."""

from torch import nn

from tests.support.training import CLASSES, FEATURES, Classifier


class WideClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, 1009), nn.Tanh(), nn.Linear(1009, 997), nn.Tanh(), nn.Linear(997, CLASSES)
        )
