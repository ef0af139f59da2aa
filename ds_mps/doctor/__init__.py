"""The checks of `ds-mps doctor` and `ds-mps selftest`."""
