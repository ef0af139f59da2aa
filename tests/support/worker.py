"""One rank of a `Pool`: runs the functions it is sent, and checks each against a Mac's rules."""

from tests.support import like_macos  # noqa: F401

# isort: split
import os
import pickle
import socket
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection
from unittest import mock

import deepspeed
import torch.distributed as dist

from tests.support import mac_rules


def main():
    deepspeed.init_distributed(timeout=timedelta(seconds=300))
    mac_rules.install()
    client = socket.socket(socket.AF_UNIX)
    client.connect(sys.argv[1])
    link = Connection(client.detach())
    link.send((dist.get_rank(), os.getpid()))
    while True:
        try:
            task = link.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs, env = pickle.loads(task)
            with mock.patch.dict(os.environ, env), mac_rules.no_faults():
                answer = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        sys.stdout.flush()
        link.send_bytes(answer)


if __name__ == "__main__":
    main()
