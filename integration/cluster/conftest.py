import subprocess
import textwrap
import time

import pytest

from tests.support import processes
from tests.support.network import Network


class Site:
    """Two hosts with sshd, and a project folder. Commands run on the first host, in that folder."""

    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.first, self.second = network.hosts
        self.output = folder.parent / "output"
        self._started = []

    def write(self, name, code):
        (self.folder / name).write_text(textwrap.dedent(code))

    def run(self, *command, env=None, check=True, timeout=120):
        env = self.network.env | (env or {})
        return processes.run(
            self.first.command(*command), env=env, cwd=self.folder, check=check, timeout=timeout
        )

    def launch(self, *arguments, **options):
        return self.run("ds-mps", "launch", "--hosts", self.network.names, *arguments, **options)

    def start(self, *arguments, env=None):
        """`ds-mps launch` in the background, once both ranks have printed "ready"."""
        with self.output.open("wb") as output:
            launcher = subprocess.Popen(
                self.first.command("ds-mps", "launch", "--hosts", self.network.names, *arguments),
                env=processes.environment(self.network.env | (env or {})),
                cwd=self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._started.append(launcher)
        deadline = time.monotonic() + 300
        while self.output.read_text().count("] ready") < 2:
            assert launcher.poll() is None and time.monotonic() < deadline, self.output.read_text()
            time.sleep(0.05)
        return launcher

    def close(self):
        for launcher in self._started:
            launcher.kill()
            launcher.wait()


@pytest.fixture
def site(tmp_path):
    """The hosts' names lead to link0, at 100 Mbit/s. link1 carries 1 Gbit/s."""
    folder = tmp_path / "the user's project"
    folder.mkdir()
    with Network(rates=["100mbit", "1gbit"], sshd=True) as network:
        site = Site(network, folder)
        yield site
        site.close()
