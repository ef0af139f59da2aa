"""An ordinary Accelerate script. Each rank writes what it saw to OUTPUT/rankN.pt, for the tests to judge."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from torch.utils.data import DataLoader, TensorDataset

from tests.support import mac_rules, training

STEPS_PER_EPOCH, EPOCHS, ACCUMULATION, CLIP = 3, 2, 2, 0.62
# No batch size here divides it, so the last batch is padded.
EVALUATION_SAMPLES = 13


def dataset():
    inputs, labels = map(torch.cat, zip(*map(training.global_batch, range(STEPS_PER_EPOCH)), strict=True))
    return TensorDataset(torch.arange(len(inputs)), inputs, labels)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_epoch(accelerator, model, optimizer, loader):
    """The ids of the samples in each of this rank's batches."""
    seen = []
    for ids, inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(inputs, labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        seen.append(ids.tolist())
    return seen


def weights(accelerator, model):
    """Whole on rank 0; other ranks may get nothing."""
    return {name: value.cpu().clone() for name, value in (accelerator.get_state_dict(model) or {}).items()}


def exchange(accelerator):
    mine = torch.full(
        [accelerator.process_index + 1], accelerator.process_index + 1.0, device=accelerator.device
    )
    with accelerator.split_between_processes(list("abc")) as part:
        parts = gather_object([part])
    loader = accelerator.prepare(DataLoader(range(EVALUATION_SAMPLES), batch_size=4))
    return {
        "padded": accelerator.gather(accelerator.pad_across_processes(mine)).tolist(),
        "mean": accelerator.reduce(mine[0], "mean").item(),
        "broadcast": broadcast(mine[:1].clone(), accelerator.num_processes - 1).item(),
        "parts": parts,
        "evaluated": torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist(),
    }


def main(output):
    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION)
    model = training.make_model()
    batch_size = training.GLOBAL_BATCH // ACCUMULATION // accelerator.num_processes
    loader = DataLoader(dataset(), batch_size=batch_size, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), loader)

    epochs = [train_epoch(accelerator, model, optimizer, loader) for _ in range(EPOCHS)]
    report = {"epochs": epochs, "weights": weights(accelerator, model), "exchanged": exchange(accelerator)}
    report["state"] = (
        str(accelerator.device),
        accelerator.process_index,
        accelerator.num_processes,
        accelerator.distributed_type.value,
    )

    # On any device, Accelerate's state leaves out the generator that shuffles for several ranks.
    in_order = accelerator.prepare(DataLoader(dataset(), batch_size=batch_size))
    accelerator.save_state(output / "state")
    accelerator.wait_for_everyone()
    for attempt in ("continued", "resumed"):
        train_epoch(accelerator, model, optimizer, in_order)
        report[attempt] = weights(accelerator, model), torch.rand(3, device=accelerator.device).cpu()
        accelerator.load_state(output / "state")

    torch.save(report, output / f"rank{accelerator.process_index}.pt")
    accelerator.end_training()


if __name__ == "__main__":
    with mac_rules.no_faults():
        main(Path(sys.argv[-1]))
