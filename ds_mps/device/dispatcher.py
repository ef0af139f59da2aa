"""Puts a Python kernel in front of one of torch's own. `import torch` runs this, so it must be quick."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[..., Any]
_libraries: list[Any] = []


def override(operator: str, make: Callable[[Kernel], Kernel], key: str = "MPS") -> None:
    """`make` gets torch's kernel and returns ours. Both take the dispatch keys, then the arguments.

    Ours is not given trailing arguments that equal their defaults, so it must repeat those.
    """
    torchs: Any = torch.library.get_kernel(f"aten::{operator}", key)
    kernel = make(torchs.call_boxed)
    _hide_from_dynamo(kernel)
    # torch.library.Library would look up its caller's source file, which takes longer than all of activation.
    library: Any = torch._C._dispatch_library("IMPL", "aten", "")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator, getattr(torch.DispatchKey, key), kernel, True)
    _libraries.append(library)


def _hide_from_dynamo(kernel: Kernel) -> None:
    """Between two graphs, torch.compile traces each Python function that runs, even one that C++ calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
