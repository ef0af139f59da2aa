"""Starts `accelerate launch` as a user would, but clear of the user's own default config."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import ROOT, free_port, run

CONFIGS = ROOT / "configs" / "accelerate"


def launch(folder, *arguments, port=None, command=("accelerate", "launch"), env=None, **options):
    env = {"HF_HOME": folder / "hf", **(env or {})}
    return run(
        [*command, f"--main_process_port={port or free_port()}", *arguments], cwd=folder, env=env, **options
    )


def launch_on_two_machines(folder, *arguments, network=None):
    """Two launchers that meet on loopback, or on the link between the hosts of a test network."""
    port, address = free_port(), network.links[0].addresses[0] if network else "127.0.0.1"

    def on_machine(rank):
        command = [*(network.hosts[rank].command() if network else []), "accelerate", "launch"]
        flags = [f"--main_process_ip={address}", f"--machine_rank={rank}"]
        return launch(folder, *flags, *arguments, port=port, command=command)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(on_machine, range(2)))
