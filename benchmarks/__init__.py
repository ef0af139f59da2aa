"""Measurements that the docs quote. Run them from the top of the repository, with `python -m`."""
