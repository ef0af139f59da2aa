"""Files that a feature adds to some saves only. One left over would pass for part of the next save."""

# A library's file, and the files beside it that must go when it is replaced. Features add their own.
COMPANIONS: dict[str, list[str]] = {}
