import subprocess
import sys

import pytest

from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError, SetupError
from tilewright.driver import nvrtc

SHARED = """
extern "C" __global__ void reverse(float* x) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[63 - threadIdx.x];
}
"""
HUNGRY = """
extern "C" __global__ void hungry(volatile float* x) {
  float kept[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
}
"""
REPORT = ["-arch=sm_90a", "-Xptxas=-v"]


def test_compiles_to_cubin_and_ptx_with_a_report_every_time():
    for _ in range(2):
        compiled = nvrtc.compile_source(SHARED, "reverse.cu", REPORT)
        assert compiled.cubin.startswith(b"\x7fELF")
        assert ".entry reverse" in compiled.ptx
        assert "\0" not in compiled.ptx + compiled.log
        used = nvrtc.resources(compiled.log)
        assert (used.static_shared_bytes, used.barriers, used.spill_store_bytes, used.stack_bytes) == (256, 1, 0, 0)
        assert 0 < used.registers < 32


def test_reports_spills():
    used = nvrtc.resources(nvrtc.compile_source(HUNGRY, "hungry.cu", [*REPORT, "-maxrregcount=32"]).log)
    assert used.registers == 32
    assert min(used.spill_store_bytes, used.spill_load_bytes, used.stack_bytes) >= 4 * 32


def test_a_virtual_architecture_gives_only_ptx():
    compiled = nvrtc.compile_source(SHARED, "reverse.cu", ["-arch=compute_80"])
    assert (compiled.cubin, compiled.log) == (b"", "")
    assert ".target sm_80" in compiled.ptx
    with pytest.raises(ArgumentError, match="-Xptxas=-v"):
        nvrtc.resources(compiled.log)


def test_errors_carry_the_log():
    with pytest.raises(CompileError, match=r'bad\.cu\(2\): error: identifier "missing" is undefined'):
        nvrtc.compile_source("\n__global__ void f() { missing(); }", "bad.cu", REPORT)
    with pytest.raises(CompileError, match="--nonsense"):
        nvrtc.compile_source(SHARED, "reverse.cu", ["--nonsense"])
    with pytest.raises(ArgumentTypeError, match="list of strings"):
        nvrtc.compile_source(SHARED, "reverse.cu", "-arch=sm_90a")


def test_the_version_is_that_of_the_library_in_use(monkeypatch):
    ptx = nvrtc.compile_source(SHARED, "reverse.cu", REPORT).ptx
    assert f"V{nvrtc.version()}" in ptx
    monkeypatch.setattr(sys, "path", [])
    assert f"V{nvrtc.version.__wrapped__()}." in ptx


def test_a_missing_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(SetupError, match=r"pip install 'cuda-bindings\[all\]'"):
        nvrtc._bindings.__wrapped__()


def test_importing_loads_no_cuda_and_starts_no_thread():
    script = """
import sys, threading
from tilewright import driver, tma
print([name for name in sys.modules if name.startswith("cuda.")], threading.active_count())
print("libcuda" in open("/proc/self/maps").read())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "1", "False"]
