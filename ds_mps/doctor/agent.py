"""The launcher's agent, with two more requests for the doctor."""

import dataclasses

from ds_mps.doctor import system_checks
from ds_mps.launch import agent
from ds_mps.launch.messages import Message


class DoctorRequests(agent.Requests):
    def examine(self) -> list[Message]:
        return [dataclasses.asdict(finding) for finding in system_checks.examine(self._workspace.env)]

    def memory(self) -> Message:
        return dataclasses.asdict(system_checks.examine_memory(self._workspace.env))


def main() -> None:
    agent.main(DoctorRequests)
