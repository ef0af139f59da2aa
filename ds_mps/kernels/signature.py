"""Reads the parameter lists of the kernels in a Metal source."""

import re
from typing import NamedTuple

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(r"\bkernel\s+void\s+(\w+)\s*\(([^{;]*)\)\s*\{")
_PARAMETER = re.compile(r"([\w\s]+?)\s*([*&]|\s)\s*(\w+)\s*(?:\[\[\s*(\w+)\s*(?:\(\s*(\d+)\s*\))?\s*\]\])?")
_QUALIFIERS = ("device", "constant", "const")


class Parameter(NamedTuple):
    name: str
    type: str
    form: str  # "*" for a pointer, "&" for a reference, "" for a value that Metal supplies
    buffer: int | None  # the index that a pointer or reference binds to
    attribute: str | None  # what Metal supplies, such as thread_position_in_grid


def without_comments(source: str) -> str:
    return _COMMENT.sub(" ", source)


def parse_kernels(source: str) -> dict[str, list[Parameter]]:
    """Find each `kernel void name(...)` that is written out, so not those that macros or templates make."""
    kernels = _KERNEL.findall(without_comments(source))
    return {name: _parse_parameters(name, declarations) for name, declarations in kernels}


def _parse_parameters(kernel: str, declarations: str) -> list[Parameter]:
    parameters = []
    next_buffer = 0
    for declaration in filter(None, map(str.strip, declarations.split(","))):
        match = _PARAMETER.fullmatch(declaration)
        if not match:
            raise SyntaxError(f"cannot read the parameter `{declaration}` of the kernel {kernel}")
        words, form, name, attribute, index = match[1].split(), match[2].strip(), *match.group(3, 4, 5)
        type_name = " ".join(word for word in words if word not in _QUALIFIERS)
        if form and {"device", "constant"} & set(words):
            buffer = int(index) if index else next_buffer
            next_buffer = buffer + 1
            parameters.append(Parameter(name, type_name, form, buffer, None))
        elif not form and attribute:
            parameters.append(Parameter(name, type_name, form, None, attribute))
        else:
            raise SyntaxError(
                f"`{declaration}` in the kernel {kernel} must be a `device` or `constant` pointer or "
                "reference, or carry an attribute such as [[thread_position_in_grid]]"
            )
    return parameters
