"""Faults that a library has on any device, one to a file, with the releases that have it."""
