"""Checks of a kernel's machine code: what the compiler says of it, and compute-sanitizer's memcheck."""

import os
import shutil
import subprocess
import sys

import pytest

from tilewright.driver import nvrtc

PRELUDE = """
import torch
import tilewright as tw

def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype).cuda()

def run_all(make, family):
    kernels = tw.find_kernels(make(), filter=lambda metadata: metadata.name.startswith(family))
    assert kernels
    for kernel in kernels:
        kernel.run(make())
    torch.cuda.synchronize()
"""


def assert_lean(compiled, spill_bytes=0):
    """Fails on a spill, on local memory, and on ptxas's notes that it ignored setmaxnreg or serialized wgmma."""
    used = nvrtc.resources(compiled.binary.log)
    assert max(used.spill_store_bytes, used.spill_load_bytes, used.stack_bytes) <= spill_bytes, compiled.binary.log
    assert not used.warnings
    assert compiled.shared_bytes <= 227 * 1024


def memcheck(script, folder):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer")
    (path := folder / "script.py").write_text(PRELUDE + script)
    command = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", sys.executable, path]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def assert_in_bounds(script, folder):
    """The script follows `PRELUDE`."""
    result = memcheck(script, folder)
    assert result.returncode == 0 and "0 errors" in result.stdout, result.stdout[:3000] + result.stderr[-3000:]
