"""Frameworks built on transformers' Trainer. TRL's SFT is in integration/huggingface/test_trainer.py.

Each step takes the whole data set, so the order in which a framework shuffles it does not matter.
"""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support import tiny
from tests.support.huggingface import fresh_accelerate
from tests.support.processes import free_port, run

STRATEGIES = ["plain", pytest.param("zero3", marks=pytest.mark.slow)]
ROWS = tiny.tokens(tiny.GLOBAL_BATCH)
# fp32 and SGD: only the order of sums differs, by about 1e-7 a step.
CLOSE = {"rtol": 0, "atol": 1e-5}


def make_tokenizer():
    """Reads "3 14" as the tokens 3 and 14. Token 0 ends a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"<end>": 0} | {str(number): number for number in range(1, tiny.VOCABULARY)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny.make_model().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def texts(rows):
    return ["".join(f"{token} " for token in row.tolist()) for row in rows]


def descend(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LEARNING_RATE)
    for _ in range(tiny.STEPS):
        optimizer.zero_grad()
        loss(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), tiny.CLIP)
        optimizer.step()
    return model.state_dict()


def finish(trainer):
    trainer.train()
    assert next(trainer.model.parameters()).is_mps
    trainer.save_model()


PROMPTS, CHOSEN, REJECTED, BETA = ROWS[:, :2], ROWS[:, 2:5], ROWS[:, 5:], 0.5


@fresh_accelerate()
def train_dpo(base, output, strategy):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    data = Dataset.from_dict({"prompt": texts(PROMPTS), "chosen": texts(CHOSEN), "rejected": texts(REJECTED)})
    arguments = DPOConfig(**tiny.arguments(output, strategy, bf16=False, beta=BETA))
    finish(DPOTrainer(str(base), args=arguments, train_dataset=data, processing_class=make_tokenizer()))


def preference(model):
    def log_probability(answers):
        rows = F.pad(torch.cat([PROMPTS, answers], dim=1), (0, 1))  # TRL adds the end token, 0.
        losses = F.cross_entropy(model(rows).logits[:, :-1].transpose(1, 2), rows[:, 1:], reduction="none")
        return -losses[:, PROMPTS.shape[1] - 1 :].sum(dim=1)

    return log_probability(CHOSEN) - log_probability(REJECTED)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_dpo_matches_plain_pytorch(ranks, base, tmp_path, strategy):
    ranks(2).run(train_dpo, base, tmp_path, strategy)
    at_start = preference(tiny.load(base)).detach()
    expected = descend(
        tiny.load(base), lambda model: -F.logsigmoid(BETA * (preference(model) - at_start)).mean()
    )
    torch.testing.assert_close(tiny.load(tmp_path).state_dict(), expected, **CLOSE)


def share_of_high_tokens(completion_ids, **_):
    return [sum(token > tiny.VOCABULARY // 2 for token in row) / len(row) for row in completion_ids]


@fresh_accelerate()
def train_grpo(base, output, strategy):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    changes = {
        "num_generations": 4,
        "max_completion_length": 3,
        "optim": "adamw_torch",
        "learning_rate": 0.02,
    }
    changes |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, "max_steps": 12}
    arguments = GRPOConfig(**tiny.arguments(output, strategy, bf16=False, **changes))
    data = Dataset.from_dict({"prompt": texts(PROMPTS)})
    finish(GRPOTrainer(str(base), share_of_high_tokens, arguments, data, processing_class=make_tokenizer()))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_grpo_learns_its_reward(ranks, base, tmp_path, strategy):
    """It trains on its own samples, and the CPU's generator would draw others, so there is no reference."""
    ranks(2).run(train_grpo, base, tmp_path, strategy)
    before, after = (
        tiny.load(folder)(PROMPTS).logits[:, -1].softmax(-1)[:, tiny.VOCABULARY // 2 + 1 :].sum(-1).mean()
        for folder in (base, tmp_path)
    )
    # The rewarded tokens are half of all. Training must at least halve the chance of the others.
    assert before < 0.55 and after > 0.78


FIRST, SECOND, SCORES = ROWS[:, :4], ROWS[:, 4:], torch.linspace(0, 1, len(ROWS))


@fresh_accelerate()
def train_embeddings(base, output):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    arguments = st.SentenceTransformerTrainingArguments(**tiny.arguments(output, "plain"))
    model = st.SentenceTransformer(str(base), local_files_only=True)
    data = Dataset.from_dict({"first": texts(FIRST), "second": texts(SECOND), "score": SCORES.tolist()})
    finish(st.SentenceTransformerTrainer(model, arguments, data, loss=CosineSimilarityLoss(model)))


@pytest.mark.slow
def test_sentence_transformers_matches_plain_pytorch(ranks, tmp_path):
    from transformers import BertConfig, BertModel

    def loss(model):
        first, second = (model(rows).last_hidden_state.mean(dim=1) for rows in (FIRST, SECOND))
        return F.mse_loss(F.cosine_similarity(first, second), SCORES)

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = BertModel(BertConfig(vocab_size=tiny.VOCABULARY, **sizes, **no_dropout))
    for part in (model, make_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    ranks(2).run(train_embeddings, tmp_path / "base", tmp_path / "trained")
    trained = BertModel.from_pretrained(tmp_path / "trained")
    torch.testing.assert_close(trained.state_dict(), descend(model, loss), **CLOSE)


@pytest.mark.slow
@pytest.mark.skipif(
    "LLAMA_FACTORY_VENV" not in os.environ,
    reason="LLaMA-Factory needs an older transformers, so it is not installed here. Set LLAMA_FACTORY_VENV "
    "to an environment that has it; docs/frameworks.md says how.",
)
@pytest.mark.parametrize("size", [1, 2])
def test_llama_factory_matches_plain_pytorch(base, tmp_path, size):
    prompts, answers = ROWS[:, :3], ROWS[:, 3:]
    rows = [
        {"instruction": a, "input": "", "output": b}
        for a, b in zip(texts(prompts), texts(answers), strict=True)
    ]
    config = {
        "model_name_or_path": str(base),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "full",
        "dataset": "rows",
        "dataset_dir": ".",
        "template": "empty",
        **tiny.arguments(tmp_path / "trained", "plain", per_device_train_batch_size=len(ROWS) // 2 // size),
    }
    files = {
        "rows.json": rows,
        "dataset_info.json": {"rows": {"file_name": "rows.json"}},
        "config.yaml": config,
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))  # JSON is YAML too.
    python = Path(os.environ["LLAMA_FACTORY_VENV"]) / "bin" / "python"
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [python, *(launcher if size > 1 else []), "-m", "llamafactory.cli", "train", "config.yaml"]
    output = run(command, cwd=tmp_path, env={"HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": 1}).stdout
    assert "device: mps" in output
    labels = torch.cat([torch.full_like(prompts, -100), answers], dim=1)
    expected = descend(tiny.load(base), lambda model: model(ROWS, labels=labels).loss)
    torch.testing.assert_close(tiny.load(tmp_path / "trained").state_dict(), expected, **CLOSE)
