"""Turns the savings of `ds_mps.low_memory` on for unchanged scripts."""
