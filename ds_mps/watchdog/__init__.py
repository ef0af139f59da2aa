"""Ends a rank whose peer is lost, instead of leaving it to wait out gloo's timeout.

Each rank (`rank`) connects to every other (`mesh`) and hands the sockets to a small child process
(`monitor`), which keeps sending heartbeats while the rank holds the GIL. The child learns what its rank
is waiting in from shared memory (`board`) and decides who is lost (`judge`).

The child imports this package with the standard library alone on its path.
"""
