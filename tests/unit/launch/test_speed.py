import contextlib

import pytest

from ds_mps.launch.speed import Listener, measure


def test_the_listener_serves_only_callers_with_its_token_and_only_until_closed():
    with contextlib.closing(Listener("127.0.0.1")) as listener:
        with pytest.raises(ConnectionError):
            measure("127.0.0.1", listener.port, "x" * len(listener.token), 0)
        assert measure("127.0.0.1", listener.port, listener.token, 0.05)["bits_per_second"] > 0
    with pytest.raises(ConnectionRefusedError):
        measure("127.0.0.1", listener.port, listener.token, 0)
