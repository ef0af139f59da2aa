"""Checks, on the device itself, of everything that ds_mps assumes about it."""
