"""Importing this gives a process macOS's habits. Do so first, before any library looks at the system."""

import multiprocessing
import os
import resource

import psutil

OPEN_FILES = 256

multiprocessing.set_start_method("spawn", force=True)
resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
for name in dir(os):
    if name == "O_DIRECT" or name.startswith("sched_"):
        delattr(os, name)
if hasattr(psutil.Process, "cpu_affinity"):
    del psutil.Process.cpu_affinity
