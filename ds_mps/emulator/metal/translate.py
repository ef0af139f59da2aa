"""Wraps a Metal source in the C++ that runs each of its kernels over a grid."""

import re
from pathlib import Path

from ds_mps.kernels.signature import Parameter, without_comments

FLAGS = (
    "-O2",
    "-fsigned-char",
    "-fsingle-precision-constant",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-Wno-attributes",
    "-nostdinc",
    "-Wfatal-errors",
)
_HERE = Path(__file__).parent
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<metal_stdlib>.*$", re.MULTILINE)
_AXES = {"uint": 1, "uint2": 2, "uint3": 3}
_SUPPLIED = {
    "thread_position_in_grid": "shim_at[{0}]",
    "threads_per_grid": "shim_grid[{0}]",
    "thread_position_in_threadgroup": "shim_at[{0}] % shim_group[{0}]",
    "threadgroup_position_in_grid": "shim_at[{0}] / shim_group[{0}]",
}
_ENTRY = """
extern "C" bool shim_run_{name}(void** shim_buffers, const uint* shim_grid, const uint* shim_group) {{
  return shim::{run}(shim_grid, shim_group, [=](const uint* shim_at) {{ ::{name}({arguments}); }});
}}
"""
_COOPERATION = re.compile(r"\b(threadgroup|threadgroup_barrier|simd_sum|simd_max)\b")
# A variable, not a pointer. One threadgroup runs at a time, and finds there what the one before it left.
_SHARED_VARIABLE = re.compile(r"\bthreadgroup(?=\s[\w\s]+[\[;,])")


def to_cpp(source: str, kernels: dict[str, list[Parameter]]) -> str:
    def standard_library(include: re.Match[str]) -> str:
        next_line = source.count("\n", 0, include.start()) + 2
        return f"{(_HERE / 'metal_stdlib.h').read_text()}#line {next_line}"

    run = "run_in_groups" if _COOPERATION.search(without_comments(source)) else "run_alone"
    entries = [
        _ENTRY.format(name=name, run=run, arguments=", ".join(map(_argument, parameters)))
        for name, parameters in kernels.items()
    ]
    body = _INCLUDE.sub(standard_library, _SHARED_VARIABLE.sub("static", source))
    return "\n".join([(_HERE / "language.h").read_text(), '#line 1 "shader"', body, *entries])


def _argument(parameter: Parameter) -> str:
    if parameter.buffer is not None:
        pointer = f"static_cast<{parameter.type}*>(shim_buffers[{parameter.buffer}])"
        return pointer if parameter.form == "*" else f"*{pointer}"
    if parameter.attribute not in _SUPPLIED or parameter.type not in _AXES:
        raise SyntaxError(
            f"the mps emulator cannot supply {parameter.type} [[{parameter.attribute}]]. "
            f"It has {', '.join(_SUPPLIED)}, each as {', '.join(_AXES)}."
        )
    axes = map(_SUPPLIED[parameter.attribute].format, range(_AXES[parameter.type]))
    return f"{parameter.type}{{{', '.join(axes)}}}"
