"""Trains with Trainer and with DeepSpeed, and saves the weights."""

import sys

import torch
from transformers import Trainer, TrainingArguments

from tests.support import tiny, training

if __name__ == "__main__":
    print("the script sees CUDA:", torch.cuda.is_available())
    weights = {}
    for name, options in {"float32": {}, "bfloat16": {"bf16": True}}.items():
        model = tiny.make_model(dropout=0.1)
        arguments = TrainingArguments(**tiny.arguments("output", "plain", **options))
        Trainer(model, arguments, train_dataset=tiny.samples()).train()
        assert model.device.type == "mps"
        weights[name] = model.state_dict()
    engine = training.make_engine(training.deepspeed_config(2))
    training.train_steps(engine, range(6))
    weights["deepspeed"] = training.full_weights(engine)
    if engine.global_rank == 0:
        torch.save(weights, sys.argv[1])
