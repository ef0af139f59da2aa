"""Some libraries, such as Lightning, accept mps only if Python also names an ARM processor."""

import platform


def install() -> None:
    # `platform.machine()` stays true, since compilers and installers choose their code by it.
    platform.processor = lambda: "arm"
