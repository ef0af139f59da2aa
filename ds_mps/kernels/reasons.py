"""Puts the reason for a fallback in one line."""

import textwrap


def summary_of(error: BaseException) -> str:
    """The error's type and its most telling line: a compiler's first complaint, else the first line."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    line = next((line for line in lines if " error: " in line), lines[0])
    label = "" if isinstance(error, AssertionError) and line else f"{type(error).__name__}: "
    return textwrap.shorten(label + line, 300)
