"""Held-out loss on real text, with and without DiLoCo: ds-mps emulate -- python -m benchmarks.real_text"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import two_hosts
from tests.support.processes import ROOT

ROWS, WARMUP_STEPS, EVALUATE_EVERY, RATE = 8, 20, 25, "100mbit"
SYNCHRONOUS, LONE = "synchronous", "one worker"
PAIRS = {
    SYNCHRONOUS: {},
    "DiLoCo, our defaults": {"ds_mps": {"diloco": {"wire": "int8"}}},
    "DiLoCo, the paper's 0.7 and 0.9": {
        "ds_mps": {"diloco": {"wire": "int8", "outer_lr": 0.7, "outer_momentum": 0.9}}
    },
}
Curve = list[tuple[float, float]]  # seconds of training, and held-out loss


class Task(NamedTuple):
    title: str
    text: str
    steps: int
    lr: float


# Fine-tuning starts from the model that the first task's synchronous run ends with.
TASKS = [Task("From scratch, on prose", "prose", 600, 5e-3), Task("Fine-tuned on code", "code", 200, 2e-3)]


def train(task: Task, settings: dict[str, Any], seed: int, pretrained: Path) -> Curve:
    import deepspeed
    import torch
    import torch.distributed as dist

    from benchmarks.language_model import LanguageModel, Text

    torch.manual_seed(seed)
    model, text = LanguageModel(), Text(task.text)
    if task != TASKS[0]:
        model.load_state_dict(torch.load(pretrained, "cpu"))
    adam = {"lr": task.lr, "betas": (0.9, 0.99), "weight_decay": 0.01}
    config = {"train_micro_batch_size_per_gpu": ROWS, "optimizer": {"type": "AdamW", "params": adam}}
    config |= {"gradient_clipping": 1.0, "zero_optimization": {"stage": 2}, **settings}

    def up_then_down(step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, (task.steps - step) / (task.steps - WARMUP_STEPS))

    engine = deepspeed.initialize(
        model=model,
        model_parameters=model.parameters(),
        config=config,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, up_then_down),
    )[0]
    curve, seconds = [], 0.0
    for first in range(0, task.steps, EVALUATE_EVERY):
        started = time.perf_counter()
        for step in range(first, first + EVALUATE_EVERY):
            engine.backward(engine(text.batch(step, dist.get_rank(), ROWS, seed).to(engine.device)))
            engine.step()
        torch.mps.synchronize()
        dist.barrier()
        seconds += time.perf_counter() - started
        with engine.diloco.merged() if settings else contextlib.nullcontext(), torch.no_grad():
            if dist.get_rank() == 0:
                curve.append((seconds, model(text.held_out.to(engine.device)).item()))
        dist.barrier()
    if task == TASKS[0] and not settings and dist.get_world_size() > 1:
        engine.save_16bit_model(pretrained.parent, pretrained.name)
        dist.barrier()
    engine.destroy()
    return curve


def train_all(contenders: dict[str, Any], seed: int, pretrained: str, first: int) -> list[dict[str, Curve]]:
    """On each rank."""
    return [
        {name: train(task, how, seed, Path(pretrained)) for name, how in contenders.items()}
        for task in TASKS[first:]
    ]


def plot(tasks: list[Task], results: list[dict[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Two workers on {two_hosts.RATES[RATE]}, with an emulated device on Linux")
    for axes, task, curves in zip(
        figure.subplots(1, len(tasks), squeeze=False)[0], tasks, results, strict=True
    ):
        for (name, curve), marker in zip(curves.items(), "os^x", strict=True):
            axes.plot(
                *zip(*curve, strict=True), marker=marker, markersize=4, label=f"{name}: {curve[-1][1]:.3f}"
            )
        axes.set(title=f"{task.title}, {task.steps} steps", xlabel="seconds of training", xlim=(0, None))
        axes.set_ylabel("held-out loss, nats per byte")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/diloco-loss.png")
    parser.add_argument("--pretrained", type=Path, help="keep the model here; if it exists, only fine-tune")
    args = parser.parse_args()
    first = int(bool(args.pretrained and args.pretrained.exists()))
    with tempfile.TemporaryDirectory() as folder:
        pretrained = str((args.pretrained or Path(folder, "pretrained.pt")).resolve())
        pairs, lone = (
            two_hosts.run(
                "benchmarks.real_text:train_all",
                {"contenders": contenders, "seed": args.seed, "pretrained": pretrained, "first": first},
                ranks=ranks,
                rate=RATE,
            )
            for contenders, ranks in [(PAIRS, 2), ({LONE: {}}, 1)]
        )
    results = [two | one for two, one in zip(pairs, lone, strict=True)]
    rows = []
    for task, curves in zip(TASKS[first:], results, strict=True):
        for name, curve in curves.items():
            (seconds, loss), reference = curve[-1], curves[SYNCHRONOUS][-1][1]
            rows.append([task.title, name, f"{loss:.3f}", f"{loss / reference - 1:+.1%}", f"{seconds:.0f}"])
    two_hosts.print_table(["Task", "Training", "Held-out loss", "Against synchronous", "Seconds"], rows)
    plot(TASKS[first:], results, args.plot)


if __name__ == "__main__":
    main()
