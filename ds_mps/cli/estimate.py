"""`ds-mps estimate`: whether a job fits on each Mac, and a DeepSpeed config with which it does."""

import argparse
import contextlib
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from ds_mps import settings
from ds_mps.cli.arguments import positive
from ds_mps.doctor import remote_checks
from ds_mps.errors import ConfigError, DsMpsError
from ds_mps.estimate import report
from ds_mps.estimate.advice import Estimate
from ds_mps.estimate.cluster import Cluster
from ds_mps.estimate.models import read_model
from ds_mps.estimate.plans import PLAIN
from ds_mps.estimate.training_command import OWN_SCRIPT, training_command
from ds_mps.estimate.workload import OPTIMIZERS, WIDTHS, Workload
from ds_mps.launch.hosts import add_host_arguments, hosts_from
from ds_mps.launch.ssh import Access, add_access_arguments

_HOST_OPTIONS = ("hosts", "hostfile", "ssh_port", "python")


def _count(text: str) -> int:
    if positive(text) > 10**7:
        raise argparse.ArgumentTypeError(f"expected at most 10000000, not {text!r}")
    return int(text)


def _memory(text: str) -> int:
    try:
        size = settings.parse_size(text)
    except (ValueError, OverflowError):
        size = 0
    if size < 2**20:
        raise argparse.ArgumentTypeError(f"expected a size with its unit, such as 24GiB, not {text!r}")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a hub name, a folder, or a parameter count such as 7B"
    )
    add_host_arguments(parser)
    parser.add_argument("--macs", type=_count, metavar="N", help="this many Macs like this one (default 1)")
    parser.add_argument(
        "--memory", type=_memory, metavar="SIZE", help="each Mac's GPU budget, about two thirds of its RAM"
    )
    parser.add_argument(
        "--dtype", choices=WIDTHS, default="bf16", help="the dtype to plan for (default bf16)"
    )
    parser.add_argument("--lora", type=_count, metavar="RANK", help="plan for LoRA of this rank")
    parser.add_argument("--quantize", choices=["nf4"], help="keep LoRA's frozen weights in 4 bits (QLoRA)")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw")
    parser.add_argument(
        "--tokens", type=_count, metavar="N", help="count activations for sequences this long"
    )
    parser.add_argument("--batch", type=_count, default=1, metavar="N", help="sequences at once on each rank")
    parser.add_argument("--accumulation", type=_count, default=1, metavar="N", help="batches in a step")
    parser.add_argument(
        "--checkpointing",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="activation checkpointing (on by default)",
    )
    parser.add_argument("--trl", action="store_true", help="plan for TRL's SFTTrainer, not for Trainer")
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
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")
    add_access_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.write and os.path.lexists(args.write):
        raise ConfigError(f"{args.write} exists already. Delete it, or give --write another name.")
    workload, cluster = _workload(args), _cluster(args)
    with contextlib.redirect_stdout(sys.stderr):  # Libraries print there.
        estimate = Estimate(read_model(args.model), workload, cluster, deepspeed_only=bool(args.write))
        answer = report.as_json(_printable(args.model), estimate)
    written = None
    if args.write and estimate.simplest:
        _write(args.write, estimate.simplest.plan.config(args.ssd_folder, auto=args.auto))
        written = _printable(str(args.write))
    words = _next_command(args, estimate)
    command = _printable(shlex.join(words))
    if args.json:
        print(json.dumps(answer | {"written": written, "next": command}, indent=2))
    else:
        report.print_tables(answer["model"], estimate)
    if args.write and not written:
        raise DsMpsError(f"{args.write} was not written. {' '.join(report.conclusion(estimate))}")
    if not args.json:
        print(*report.conclusion(estimate), sep="\n")
        if written:
            advice = " Set its batch size and learning rate; for Trainer or Accelerate, write it with --auto."
            print(f"Wrote {written}.{'' if args.auto else advice}")
        print(f"\nNext{f', with your script for {OWN_SCRIPT}' if OWN_SCRIPT in words else ''}:\n  {command}")
    return 0


def _printable(argument: str) -> str:
    """A file's name need not be valid UTF-8."""
    return os.fsencode(argument).decode(errors="replace")


def _workload(args: argparse.Namespace) -> Workload:
    diloco = None
    if args.diloco:
        from ds_mps.diloco.options import Options

        diloco = Options(wire=args.diloco)
    alike = ("dtype", "quantize", "optimizer", "tokens", "batch", "accumulation", "checkpointing", "trl")
    return Workload(lora_rank=args.lora, diloco=diloco, **{name: getattr(args, name) for name in alike})


def _cluster(args: argparse.Namespace) -> Cluster:
    hosts = hosts_from(args)
    if hosts and args.macs:
        raise ConfigError("--macs and a list of hosts both say how many Macs there are. Give one of them.")
    if not hosts:
        return Cluster.alike(args.macs or 1, args.memory or _own_budget())
    if args.memory:
        budgets = [args.memory] * len(hosts)
    else:
        budgets = remote_checks.memory_budgets(hosts, Access(args.ssh_port, args.python))
    return Cluster.of(budgets, [host.slots for host in hosts])


def _own_budget() -> int:
    import torch

    if not torch.backends.mps.is_available():
        raise ConfigError(
            "This machine has no mps device to ask for its budget. Give one, as in --memory 24GiB."
        )
    return torch.mps.recommended_max_memory()


def _write(path: Path, config: dict[str, Any]) -> None:
    try:
        path.write_text(json.dumps(config, indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Check the path.") from None


def _next_command(args: argparse.Namespace, estimate: Estimate) -> list[str]:
    if not estimate.simplest:
        changes = estimate.ways_out[0].options
        return _again(args, **(dict.fromkeys(_HOST_OPTIONS) if "macs" in changes else {}), **changes)
    if estimate.simplest.plan.strategy is not PLAIN and not args.write:
        return _again(args, write="ds.json", auto=True)
    hosts = (
        _flags({name: getattr(args, name) for name in _HOST_OPTIONS}) if args.hosts or args.hostfile else []
    )
    if not hosts and estimate.cluster.macs > 1:
        hosts = ["--hosts", ",".join(f"mac{number + 1}" for number in range(estimate.cluster.macs))]
    return training_command(args.model, estimate.model, estimate.workload, hosts, args.write, args.auto)


def _again(args: argparse.Namespace, **changes: Any) -> list[str]:
    """This command, with other values for some options."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults, values = vars(parser.parse_args([""])), vars(args) | changes
    given = {name: values[name] for name in defaults if name != "model" and values[name] != defaults[name]}
    if "memory" in given:
        given["memory"] = f"{given['memory'] / 2**30:.4f}".rstrip("0").rstrip(".") + "GiB"
    return ["ds-mps", "estimate", args.model, *_flags(given)]


def _flags(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return words
