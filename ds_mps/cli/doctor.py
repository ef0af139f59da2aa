"""`ds-mps doctor`: check this Mac, or several, and say how to fix what is wrong. It changes nothing."""

import argparse
import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator

from ds_mps.cluster import checkup, environment, survey
from ds_mps.cluster.findings import Finding
from ds_mps.cluster.hosts import Host, add_host_arguments, hosts_from
from ds_mps.cluster.links import Machines, find_links
from ds_mps.cluster.session import HostError, connect
from ds_mps.cluster.ssh import Access, add_access_arguments

_JSON_VERSION = 1
_MEASURE_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_host_arguments(parser)
    add_access_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")


def run(args: argparse.Namespace) -> int:
    hosts = hosts_from(args)
    checks: Iterable[Finding] = list(checkup.check_settings())
    if not hosts:
        checks = itertools.chain(checks, checkup.examine(os.environ))
    elif not checks:  # Connecting needs the settings.
        checks = _examine_hosts(hosts, Access(args.ssh_port, args.python))
    findings = list(checks if args.json else _shown(checks))
    problems = sum(finding.status == "problem" for finding in findings)
    if args.json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"version": _JSON_VERSION, "ok": not problems, "findings": listed}, indent=2))
    else:
        print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0


def _shown(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Print each finding as it comes, since the later ones take a while."""
    for host, group in itertools.groupby(findings, key=lambda finding: finding.host):
        if host:
            print(f"\n{host}")
        for finding in group:
            print(f"{finding.status:8} {finding.check}: {finding.detail}", flush=True)
            if finding.remedy:
                print(f"{'':8} -> {finding.remedy}", flush=True)
            yield finding


def _examine_hosts(hosts: list[Host], access: Access) -> Iterator[Finding]:
    with connect(hosts, access) as sessions:
        machines, unreachable = survey.meet(sessions, environment.forwarded())
        if len(machines) > 1:
            yield from survey.mismatches({session.host.name: found for session, found in machines.items()})
            yield from _examine_links(machines)
        yield from unreachable
        for session in machines:
            session.send("checkup")
        for session, machine in machines.items():
            name, how = session.host.name, "this machine" if access.is_local(session.host) else "connected"
            yield Finding("ssh", "ok", f"{how}, with {machine.python}", host=name)
            try:
                found = session.receive(checkup.LONGEST_SECONDS)
            except HostError as error:
                yield Finding("ssh", "problem", error.problem, error.remedy, name)
            else:
                yield from (Finding(**{**fields, "host": name}) for fields in found)


def _examine_links(machines: Machines) -> Iterator[Finding]:
    try:
        links, failures = find_links(machines, None, _MEASURE_SECONDS)
    except HostError as error:
        yield Finding("link", "problem", error.problem, error.remedy)
        return
    for link in links:
        detail = f"{link} (the fastest)" if link is links[0] else str(link)
        yield Finding("link", "ok", detail, data=dataclasses.asdict(link))
    for failure in failures:
        yield Finding("link", "warning", failure.problem, failure.remedy)
