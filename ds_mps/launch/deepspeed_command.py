"""Turns the arguments of the `deepspeed` command into a job, where they name several hosts."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from ds_mps.errors import ConfigError
from ds_mps.launch import environment
from ds_mps.launch.hosts import Host
from ds_mps.launch.job import Job
from ds_mps.launch.ssh import Access
from ds_mps.launch.workspace import kind_of
from ds_mps.log import warn_once

_WITHOUT_EFFECT = ("launcher_args", "save_pid", "bind_cores_to_rank", "bind_core_list")


def run(stock: Callable[[list[str] | None], Any], argv: list[str] | None) -> Any:
    """Do what `deepspeed ARGV` asks. Whatever needs neither pdsh nor `hostname -I` is left to `stock`."""
    from deepspeed.launcher import runner

    args = runner.parse_args(argv)
    if not os.path.isfile(args.hostfile) or args.launcher.lower() != "pdsh" or args.autotuning:
        return stock(argv)
    hosts = _active_hosts(runner, args)
    if len(hosts) == 1 and not args.force_multi:
        # DeepSpeed runs a lone host's ranks on this machine. The user's own flags come later, and win.
        return stock(["--no_ssh_check", "--master_addr=127.0.0.1", *(sys.argv[1:] if argv is None else argv)])
    if args.no_ssh:
        if not args.master_addr:
            raise ConfigError(
                "--no_ssh needs --master_addr. Give the first Mac's address on the link to use."
            )
        return stock(argv)

    from ds_mps.launch.launcher import launch

    if code := launch(_job(args, hosts)):
        sys.exit(code)
    return None


def _active_hosts(runner: Any, args: argparse.Namespace) -> list[Host]:
    if (args.num_nodes >= 0 or args.num_gpus >= 0) and (args.include or args.exclude):
        raise ConfigError("--num_nodes and --num_gpus cannot go with --include or --exclude. Use one kind.")
    pool = runner.fetch_hostfile(args.hostfile)
    if args.num_nodes > len(pool):
        raise ConfigError(
            f"--num_nodes is {args.num_nodes}, but {args.hostfile} has {len(pool)}. Correct one."
        )
    try:
        active = runner.parse_inclusion_exclusion(pool, args.include, args.exclude)
    except ValueError as error:
        raise ConfigError(f"--include or --exclude does not fit {args.hostfile}: {error}") from None
    if not active:
        raise ConfigError(f"--exclude leaves none of the hosts in {args.hostfile}. Exclude fewer.")
    active = runner.apply_num_nodes_and_gpus(active, args.num_nodes, args.num_gpus)
    return [Host(name, len(slots)) for name, slots in active.items()]


def _job(args: argparse.Namespace, hosts: list[Host]) -> Job:
    for flag in _WITHOUT_EFFECT:
        if getattr(args, flag, None):
            warn_once(f"--{flag} has no effect: ds_mps starts the ranks over ssh, without pdsh.")
    env = environment.forwarded()
    # As under pdsh, the ranks can import from the current folder.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), env.get("PYTHONPATH")]))
    return Job(
        hosts=hosts,
        kind=kind_of(module=args.module, no_python=args.no_python),
        target=args.user_script,
        arguments=args.user_args,
        env=env,
        access=Access(args.ssh_port, activate=args.venv_script),
        master_address=args.master_addr,
        master_port=args.master_port,
        pass_local_rank=not args.no_local_rank,
        log_folder=None if args.enable_each_rank_log == "None" else args.enable_each_rank_log,
    )
