"""Takes cases to their sites: the shared ranks, or one launch for all the cases that go there."""

import dataclasses
import os
import pickle
import sys

from integration.matrix import runner
from integration.matrix.case import Outcome
from tests.support import processes


def command_and_environment(site, folder):
    port, module = processes.free_port(), ["-m", runner.__name__, folder]
    torchrun = [
        "torchrun",
        f"--nproc-per-node={site.ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    if site.launcher == "python":
        return [sys.executable, *module], {}
    if site.launcher == "torchrun":
        return [*torchrun, *module], {}
    if site.launcher == "accelerate":
        flags = [f"--num_processes={site.ranks}", f"--main_process_port={port}"]
        return ["accelerate", "launch", *flags, *module], {"HF_HOME": folder}
    assert site.launcher == "cpu"
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [path for path in paths if path and not path.endswith(os.path.join("emulator", "site"))]
    no_mps = {"PYTHONPATH": os.pathsep.join([*paths, str(processes.ROOT)]), "DS_MPS_DISABLE": "1"}
    return [*torchrun, *module], {"DS_ACCELERATOR": "cpu", **no_mps}


class Launches:
    def __init__(self, selected, ranks, make_folder):
        self._selected, self._ranks, self._make_folder = selected, ranks, make_folder
        self._folders, self._outcomes = {}, {}

    def outcomes(self, case, leg):
        """What each rank saw on this leg, which is run now unless it has been."""
        if leg:
            self.outcomes(case, leg - 1)
        site = case.route[leg]
        if (case.name, leg) not in self._outcomes:
            if site.launcher == "deepspeed":
                pool = self._ranks(site.ranks)
                self._outcomes[case.name, leg] = pool.run(runner.run_case, self._placed(case, leg))
            else:
                self._launch(site)
        return self._outcomes[case.name, leg]

    def _placed(self, case, leg):
        if case.name not in self._folders:
            self._folders[case.name] = self._make_folder(case.feature.name)
        return dataclasses.replace(case, leg=leg, folder=self._folders[case.name])

    def _launch(self, site):
        cases = [self._placed(case, case.route.index(site)) for case in self._selected if site in case.route]
        for case in cases:
            if case.leg:
                self.outcomes(case, case.leg - 1)
        folder = self._make_folder(str(site))
        (folder / "cases").write_bytes(pickle.dumps(cases))
        command, env = command_and_environment(site, folder)
        try:
            processes.run(command, env=env, cwd=folder, timeout=800)
            crash = ""
        except AssertionError as error:
            crash = str(error)
        for case in cases:
            files = [case.folder / f"outcome-{case.leg}-{rank}" for rank in range(site.ranks)]
            unfinished = Outcome(f"The launch ended before this case did. {crash}")
            outcomes = [pickle.loads(file.read_bytes()) if file.exists() else unfinished for file in files]
            self._outcomes[case.name, case.leg] = outcomes
        assert not crash, crash
