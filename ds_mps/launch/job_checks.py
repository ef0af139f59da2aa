"""What is checked before any rank starts. Each failure is one error that names the host."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ds_mps.launch import host_checks
from ds_mps.launch.job import Job
from ds_mps.launch.links import Link, find_links
from ds_mps.launch.session import HostError, Session, ask_all
from ds_mps.launch.workspace import Workspace
from ds_mps.log import logger

_MEASURE_SECONDS = 0.2


def prepare(job: Job, sessions: Sequence[Session]) -> tuple[Link, int]:
    """The link and the port to use, once the hosts have passed every check."""
    machines = host_checks.describe_all(sessions, job.env)
    differences = list(
        host_checks.mismatches({session.host.name: found for session, found in machines.items()})
    )
    host_checks.raise_for(differences)
    for difference in differences:
        logger.warning(difference.detail)
    _check_files(job, sessions)
    if job.master_port and not sessions[0].call("port_is_free", port=job.master_port):
        raise HostError(
            f"Port {job.master_port} is in use on {job.hosts[0].name}, perhaps by another job.",
            "Stop that program, or choose another port with --master_port.",
        )

    (link, *slower), failures = find_links(machines, job.chosen_interface, _MEASURE_SECONDS)
    for failure in failures:
        logger.warning(failure.problem)
    logger.info(" ".join([f"Using {link}.", *(f"Slower: {other}." for other in slower)]))
    return link, job.master_port or sessions[0].call("free_port")


def _check_files(job: Job, sessions: Sequence[Session]) -> None:
    answers = ask_all(sessions, "files", kind=job.kind, target=job.target, arguments=job.arguments)
    # The copy that the user has just edited counts, even if this machine runs no rank.
    here = Workspace(str(Path.home()), os.getcwd(), job.env).fingerprints(job.kind, job.target, job.arguments)
    copies = {"this machine": here} if here else {}
    for host, answer in zip(job.hosts, answers, strict=True):
        copy = (
            f"Copy the project there, as with: rsync -a ./ {shlex.quote(host.name + ':' + answer['folder'])}/"
        )
        if not answer["folder_exists"]:
            raise HostError(f"{host.name} has no folder {answer['folder']} to run in.", copy)
        if not answer["digests"]:
            missing = f"{host.name} has no {job.kind} {job.target}, looking from {answer['folder']}."
            raise HostError(missing, copy if here else "Check its name.")
        copies[host.name] = answer["digests"]
        original = next(iter(copies))
        if answer["digests"][job.target] != copies[original][job.target]:
            raise HostError(f"{job.target} on {host.name} differs from the one on {original}.", copy)

    # Only a warning: these may be files that the job never reads, or the outputs of an earlier run.
    names = {name for digests in copies.values() for name in digests}
    differing = [name for name in names if len({each[name] for each in copies.values() if name in each}) > 1]
    if differing:
        logger.warning(f"The machines have different copies of {', '.join(sorted(differing))}.")
