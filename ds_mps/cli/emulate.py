"""`ds-mps emulate -- COMMAND`: run a command, and all that it starts, with an emulated mps device."""

import argparse
import os
import platform
import sys
from pathlib import Path

from ds_mps import settings
from ds_mps.emulator import library
from ds_mps.errors import ConfigError, DsMpsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what to run")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ConfigError("No command was given. For example: ds-mps emulate -- deepspeed train.py")
    if platform.system() != "Linux":
        raise DsMpsError(
            "The emulator runs only on Linux, where there is no real mps device for it to hide. "
            "On a Mac, run the command as it is."
        )
    settings.check()
    print(
        "[ds_mps] The mps device is EMULATED on the CPU: this checks logic, not Metal or speed. "
        "The first run compiles it, which takes about a minute.",
        file=sys.stderr,
        flush=True,
    )
    library.compiled()
    site = str(Path(library.__file__).with_name("site"))
    others = [
        folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", site)
    ]
    # The command is found as in an activated environment, so `.venv/bin/ds-mps emulate -- deepspeed` works.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([site, *others]), "PATH": path}
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        raise DsMpsError(f"Cannot run {command[0]!r}: {error.strerror}. Check its name and path.") from None
