"""A Trainer run with dropout that saves after steps 3 and 6: resume.py STRATEGY MODEL OUTPUT [CHECKPOINT]."""

import sys

from tests.support import tiny
from tests.support.huggingface import fresh_accelerate


@fresh_accelerate()
def train(strategy, model, output, checkpoint=None):
    from transformers import Trainer, TrainingArguments

    changes = {"save_strategy": "steps", "save_steps": 3, "train_sampling_strategy": "random"}
    changes |= {"optim": "adamw_torch_fused", "learning_rate": 0.01, "lr_scheduler_type": "linear"}
    arguments = TrainingArguments(**tiny.arguments(output, strategy, **changes))
    trainer = Trainer(tiny.load(model), arguments, train_dataset=tiny.samples())
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    train(*sys.argv[1:])
