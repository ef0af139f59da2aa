"""Every Metal source passes clang, for each dtype.

Linux has no Metal compiler, and the emulator's g++ knows neither address spaces nor Metal's overloads.
C++ for OpenCL has address spaces, and the headers in clang/ declare the overloads.
"""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ds_mps
from ds_mps.kernels.kernel import MetalKernel
from ds_mps.kernels.shader import METAL_TYPES

CLANG = "clang-19"
HEADERS = Path(__file__).with_name("clang")
PACKAGE = Path(ds_mps.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.metal"))
# Without the generic address space, a pointer that names none is an error where Metal's would be.
ABSENT = ",".join(
    f"-__opencl_c_{name}" for name in ("generic_address_space", "pipes", "device_enqueue", "fp64")
)
FLAGS = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "--target=amdgcn-amd-amdhsa", "-nogpulib"]
FLAGS += ["-Xclang", f"-cl-ext={ABSENT},-cl_khr_fp64", "-fsyntax-only", "-Werror", "-Wno-unknown-attributes"]
FLAGS += ["-I", HEADERS, "-include", HEADERS / "language.h"]

pytestmark = [
    pytest.mark.device,
    pytest.mark.skipif(sys.platform == "darwin", reason="a Mac compiles each kernel with Metal itself"),
    pytest.mark.skipif(not shutil.which(CLANG), reason=f"needs {CLANG}, which .ci/run installs"),
]


def errors_in(source, dtype):
    # OpenCL lets only its own kernels declare a shared array, and ours are plain functions there.
    source = re.sub(r"(threadgroup \w+) (\w+)\[\w+\];", r"\1* \2 = nullptr;", source)
    command = [CLANG, *FLAGS, f"-DVALUE_T={METAL_TYPES[dtype]}", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, timeout=60).stderr


def dtypes_of(source):
    for path in source.parent.glob("*.py"):
        if "(MetalKernel)" in path.read_text():
            importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    return {dtype for kind in MetalKernel.__subclasses__() if source == kind.SOURCE for dtype in kind.DTYPES}


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_it_compiles_for_each_of_its_dtypes(source):
    errors = {dtype: errors_in(source.read_text(), dtype) for dtype in dtypes_of(source)}
    assert errors and errors == dict.fromkeys(errors, "")


@pytest.mark.parametrize(
    ("name", "right", "wrong", "error"),
    [
        ("step_8bit", "code(device const float* map", "code(thread const float* map", "address space"),
        ("step_8bit", "code(device const float* map", "code(const float* map", "address space"),
        ("checksum", "device const long* own", "constant long* own", "cannot initialize a variable"),
        ("lamb", "sqrt(v + eps_inside)", "sqrt(i)", "ambiguous"),
        ("lamb", "sqrt(v + eps_inside)", "sqrt(exp_avg_sq[i]) + max(v, 0)", "ambiguous"),
        ("lion", "blend", "half", "error"),
        ("lion", "float blend", "double blend", "poisoned"),
    ],
)
def test_a_planted_fault_is_found(name, right, wrong, error):
    (source,) = (path.read_text() for path in SOURCES if path.stem == name)
    assert error in errors_in(source.replace(right, wrong), torch.bfloat16)
