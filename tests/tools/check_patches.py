"""`make check-patches`: turns each patch group off in turn, and expects the tests marked for it to fail.

Arguments name the groups to try; by default all. That those tests pass otherwise is `make matrix`'s job.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from ds_mps.patching import registry
from tests.support import processes

PYTEST = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]


def pytest_addoption(parser):
    parser.addoption("--list-patch-tests", help="write each group's tests to this file")


def pytest_collection_finish(session):
    by_group = {}
    for item in session.items:
        for mark in item.iter_markers("needs_patches"):
            if mark.kwargs.get("case", "") in item.name:
                for group in mark.args:
                    by_group.setdefault(group, []).append(item.nodeid)
    Path(session.config.getoption("--list-patch-tests")).write_text(json.dumps(by_group))


def marked_tests():
    with tempfile.NamedTemporaryFile() as file:
        command = [
            *PYTEST,
            "--collect-only",
            "-p",
            "tests.tools.check_patches",
            f"--list-patch-tests={file.name}",
        ]
        processes.run(command, cwd=processes.ROOT)
        return json.loads(Path(file.name).read_text())


def first_failure(group, tests):
    # Our patches have put memory limits in this process's environment. The test must not inherit them.
    env = {name: None for name in os.environ if name.startswith("PYTORCH_MPS_")}
    env["DS_MPS_SKIP_PATCHES"] = group.name
    output = processes.run([*PYTEST, *tests], env=env, cwd=processes.ROOT, check=False, timeout=1800).stdout
    return next((line[7:] for line in output.splitlines() if line.startswith("FAILED ")), None)


def main(names):
    import torch  # noqa: F401 (importing it is what activates ds_mps)

    groups = {group.name: group for group in registry.all_groups()}
    tests, unproven = marked_tests(), []
    for group in [groups[name] for name in names] or groups.values():
        group.arm()
        group.settle()
        if group.state == "not needed":
            print(f"{group.name}: not needed with these versions", flush=True)
            continue
        failure = group.name in tests and first_failure(group, tests[group.name])
        print(f"{group.name}: {failure or 'NO TEST FAILS WITHOUT IT'}", flush=True)
        if not failure:
            unproven.append(group.name)
    return f"No test needs: {', '.join(unproven)}" if unproven else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
