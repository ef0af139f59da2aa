"""Warns, when a job starts, of a model that cannot fit."""
