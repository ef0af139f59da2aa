"""Wraps a Metal source in the C++ that runs each of its kernels over a grid."""

import re
from pathlib import Path

from ds_mps.kernels.signature import Parameter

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
# A GPU promises no order. Going backwards breaks a kernel that counts on the obvious one.
_ENTRY = """
extern "C" void shim_run_{name}(void** shim_buffers, const uint* shim_grid, const uint* shim_group) {{
  uint shim_at[3];
  for (shim_at[2] = shim_grid[2]; shim_at[2]-- > 0;)
    for (shim_at[1] = shim_grid[1]; shim_at[1]-- > 0;)
      for (shim_at[0] = shim_grid[0]; shim_at[0]-- > 0;) ::{name}({arguments});
}}
"""


def to_cpp(source: str, kernels: dict[str, list[Parameter]]) -> str:
    def standard_library(include: re.Match[str]) -> str:
        next_line = source.count("\n", 0, include.start()) + 2
        return f"{(_HERE / 'metal_stdlib.h').read_text()}#line {next_line}"

    entries = [
        _ENTRY.format(name=name, arguments=", ".join(map(_argument, parameters)))
        for name, parameters in kernels.items()
    ]
    body = _INCLUDE.sub(standard_library, source)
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
