"""How many ranks share this Mac, from what the launcher put in the environment."""

import os

# Set by torchrun and Accelerate, by DeepSpeed, and by Open MPI.
_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def local_rank_count() -> int:
    for name in _VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return max(1, int(os.environ[name]))
    return 1
