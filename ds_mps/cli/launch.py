"""`ds-mps launch`: start a script on several Macs over ssh."""

import argparse
import os
import shlex

from ds_mps import settings
from ds_mps.errors import ConfigError
from ds_mps.launch import environment
from ds_mps.launch.hosts import add_host_arguments, hosts_from
from ds_mps.launch.job import Job
from ds_mps.launch.launcher import launch
from ds_mps.launch.ssh import Access, add_access_arguments, port_number
from ds_mps.launch.workspace import PYTHON_FLAGS, kind_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_host_arguments(parser, required=True)
    add_access_arguments(parser)
    parser.add_argument(
        "--interface", metavar="NAME", help="use this link of the first host, not the fastest"
    )
    parser.add_argument(
        "--master-port",
        "--master_port",
        type=port_number,
        default=0,
        metavar="PORT",
        help="by default a free one",
    )
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="forward one more variable; repeatable",
    )
    parser.add_argument(
        "--cuda", action="store_true", help="serve a script written for CUDA with mps (sets DS_MPS_CUDA=1)"
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("-m", "--module", action="store_true", help="run SCRIPT as `python -m` would")
    kind.add_argument("--no-python", "--no_python", action="store_true", help="run SCRIPT as a program")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and contact no host")
    # One argument for both: given two, argparse would drop a `--` from the script's own arguments.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="and its arguments")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ConfigError("Name the script to run, as in: ds-mps launch --hosts a,b train.py")
    job = Job(
        hosts=hosts_from(args),
        kind=kind_of(module=args.module, no_python=args.no_python),
        target=command[0],
        arguments=command[1:],
        env=environment.forwarded(args.env) | ({settings.CUDA.name: "1"} if args.cuda else {}),
        access=Access(args.ssh_port, args.python),
        interface=args.interface,
        master_port=args.master_port,
    )
    if not args.dry_run:
        return launch(job)
    _print_commands(job)
    return 0


def _print_commands(job: Job) -> None:
    print("# Values in <angle brackets> are found once the hosts are connected.")
    python = [] if job.kind == "program" else [job.access.pythons()[0], *PYTHON_FLAGS[job.kind]]
    for node, host in enumerate(job.hosts):
        print(f"\n# Connect to {host.name}:\n{shlex.join(job.access.command(host))}")
        interface, address = job.chosen_interface or "<fastest link>", f"<address of {job.hosts[0].name}>"
        for rank in job.ranks_on(node, interface, address, job.master_port or "<free port>"):
            env = [
                f"{name}={environment.for_display(name, value)}"
                for name, value in (job.env | rank.env).items()
            ]
            command = shlex.join(["env", *env, *python, job.target, *rank.arguments])
            print(f"# Rank {rank.number}, on {host.name}:\ncd {shlex.quote(os.getcwd())} && {command}")
