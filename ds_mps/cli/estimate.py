"""`ds-mps estimate`: the memory that a model needs on each Mac, and a DeepSpeed config that fits."""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from ds_mps import settings
from ds_mps.cli.arguments import positive
from ds_mps.doctor import remote_checks
from ds_mps.errors import ConfigError, DsMpsError
from ds_mps.estimate.footprint import gibibytes, in_words, model_states, on_ssd
from ds_mps.estimate.models import ModelSize, size_of
from ds_mps.estimate.plans import WIDTHS, Candidate, plans_for
from ds_mps.launch.hosts import add_host_arguments, hosts_from
from ds_mps.launch.ssh import Access, add_access_arguments

# The rest of the budget is left for activations, which depend on the batch and are not estimated.
USABLE_SHARE = 0.8
SHOWN_LORA_RANK = 16


class Cluster(NamedTuple):
    """`slots` and `budget` are those of the Mac with the least memory for each of its ranks."""

    macs: int
    ranks: int
    slots: int
    budget: int

    def need(self, plan: Candidate) -> int:
        return self.slots * plan.peak()

    def verdict(self, plan: Candidate) -> str:
        need = self.need(plan)
        return "fits" if need <= USABLE_SHARE * self.budget else "tight" if need <= self.budget else "no"


def _memory(text: str) -> int:
    try:
        size = settings.parse_size(text)
    except ValueError:
        size = 0
    if size < 2**20:
        raise argparse.ArgumentTypeError(f"expected a size with its unit, such as 24GiB, not {text!r}")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a hub name, a folder, or a parameter count such as 7B"
    )
    add_host_arguments(parser)
    parser.add_argument("--macs", type=positive, metavar="N", help="this many Macs like this one (default 1)")
    parser.add_argument(
        "--memory", type=_memory, metavar="SIZE", help="each Mac's GPU budget, about two thirds of its RAM"
    )
    parser.add_argument(
        "--dtype", choices=WIDTHS, default="bf16", help="the dtype to plan for (default bf16)"
    )
    parser.add_argument("--lora", type=positive, metavar="RANK", help="plan for LoRA of this rank")
    parser.add_argument(
        "--diloco",
        nargs="?",
        const="fp32",
        choices=("fp32", "bf16", "int8"),
        help="plan for DiLoCo, with this wire",
    )
    parser.add_argument(
        "--write", type=Path, metavar="FILE", help="save the simplest DeepSpeed config that fits"
    )
    parser.add_argument("--auto", action="store_true", help='write "auto" values, for Trainer and Accelerate')
    parser.add_argument(
        "--ssd-folder",
        default="offload",
        metavar="FOLDER",
        help="nvme_path, if the written config offloads to SSD (default: offload, in the job's folder)",
    )
    add_access_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.write and args.write.exists():
        raise ConfigError(f"{args.write} exists already. Delete it, or give --write another name.")
    cluster = _cluster(args)
    model = size_of(args.model)
    _show(args, model, cluster)
    plan = _simplest(args, model, cluster)
    training = f"{'LoRA' if args.lora else 'full training'} in {args.dtype}"
    if plan is None:
        message = f"Nothing fits for {training}. {_way_out(args, model, cluster)}"
        if args.write:
            raise DsMpsError(f"{args.write} was not written. {message}")
        print(message)
        return 0
    left = in_words(cluster.budget - cluster.need(plan))
    print(f"Simplest fit for {training}: {plan.strategy.name}, which leaves {left} for activations.")
    if ssd := cluster.slots * on_ssd(plan.setup):
        print(f"It takes {in_words(ssd)} of SSD on each Mac.")
    if plan.strategy.stage == 3:
        print(
            "Build the model under deepspeed.zero.Init, as Trainer does, or each rank first loads all of it."
        )
    if args.write:
        _write(args, plan)
    return 0


def _write(args: argparse.Namespace, plan: Candidate) -> None:
    try:
        args.write.write_text(json.dumps(plan.config(args.ssd_folder, auto=args.auto), indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"Cannot write {args.write}: {error.strerror}. Check the path.") from None
    advice = " Set its batch size and learning rate; for Trainer or Accelerate, write it with --auto."
    print(f"Wrote {args.write}.{'' if args.auto else advice}")


def _cluster(args: argparse.Namespace) -> Cluster:
    hosts = hosts_from(args)
    if hosts and args.macs:
        raise ConfigError("--macs and a list of hosts both say how many Macs there are. Give one of them.")
    if not hosts:
        return Cluster(args.macs or 1, args.macs or 1, 1, args.memory or _own_budget())
    if args.memory:
        budgets = [args.memory] * len(hosts)
    else:
        budgets = remote_checks.memory_budgets(hosts, Access(args.ssh_port, args.python))
    budget, host = min(zip(budgets, hosts, strict=True), key=lambda pair: pair[0] / pair[1].slots)
    return Cluster(len(hosts), sum(host.slots for host in hosts), host.slots, budget)


def _own_budget() -> int:
    import torch

    if not torch.backends.mps.is_available():
        raise ConfigError(
            "This machine has no mps device to ask for its budget. Give one, as in --memory 24GiB."
        )
    return torch.mps.recommended_max_memory()


def _simplest(args: argparse.Namespace, model: ModelSize, cluster: Cluster) -> Candidate | None:
    plans = plans_for(model, args.dtype, cluster.ranks, args.lora, args.diloco)
    return next((plan for plan in plans if cluster.verdict(plan) == "fits"), None)


def _way_out(args: argparse.Namespace, model: ModelSize, cluster: Cluster) -> str:
    lora = "" if args.lora else " Or try --lora 16."
    for macs in range(cluster.macs + 1, 65):
        if plan := _simplest(args, model, cluster._replace(macs=macs, ranks=macs * cluster.slots)):
            return f"It would with {macs} such Macs and {plan.strategy.name}.{lora}"
    least = min(map(cluster.need, plans_for(model, args.dtype, cluster.ranks, args.lora, args.diloco)))
    return f"It takes a budget of {math.ceil(least / USABLE_SHARE / 2**30)} GiB on each Mac.{lora}"


def _show(args: argparse.Namespace, model: ModelSize, cluster: Cluster) -> None:
    macs = "1 Mac" if cluster.macs == 1 else f"{cluster.macs} Macs"
    ranks = "" if cluster.ranks == cluster.macs else f" ({cluster.ranks} ranks)"
    method = "Adam and DiLoCo" if args.diloco else "Adam"
    print(f"{args.model}: {model.parameters:,} parameters, trained with {method} on {macs}{ranks}.")
    print(f"GiB on each Mac, against a budget of {in_words(cluster.budget)}:")
    dtypes = ("fp32", "fp16" if args.dtype == "fp16" else "bf16")
    lora_rank = args.lora or SHOWN_LORA_RANK
    for title, lora in (("Full training", None), (f"LoRA, rank {lora_rank}", lora_rank)):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column(title)
        for dtype in dtypes:
            table.add_column(f"{dtype} states", justify="right")
            table.add_column("peak", justify="right")
            table.add_column("")
        columns = [plans_for(model, dtype, cluster.ranks, lora, args.diloco) for dtype in dtypes]
        for plans in zip(*columns, strict=True):
            cells = [plans[0].strategy.name]
            for plan in plans:
                states = cluster.slots * model_states(plan.setup)
                cells += [gibibytes(states), gibibytes(cluster.need(plan)), cluster.verdict(plan)]
            table.add_row(*cells)
        print()
        Console(width=120, highlight=False).print(table)
    print("\nStates are weights, gradients and optimizer; the peak adds DeepSpeed's buffers.")
    print(f"Activations come on top, so a fit leaves {1 - USABLE_SHARE:.0%} of the budget free.")
    if model.guessed:
        print("Adapter and buffer sizes assume a typical transformer; name the model for its own.")
    print()
