"""The bytes that reach the driver. `test_providers_cuda.py` runs this file against `recording_driver.cpp`.

Nothing here may import PyTorch, whose CUDA build would meet the fake driver.
"""

import ctypes
import struct
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl

import tilewright as tw
from tilewright import driver
from tilewright.base.errors import ArgumentError
from tilewright.catalog import CudaKernel, Launch, TritonKernel

from support.providers import kernel_class, only_kernel

DATA = Path(__file__).parents[1] / "data/artifacts_1"
FAKE = ctypes.CDLL("libcuda.so.1")
SHAPES = (ctypes.c_uint64 * 7).in_dll(FAKE, "last_launch")  # grid, block, shared bytes


def vector(n, ordinal=0, offset=0):
    memory = driver.Buffer(4 * n + offset, ordinal)
    interface = {"version": 3, "data": (memory.address + offset, False), "shape": (n,), "typestr": "<f4"}
    return SimpleNamespace(__cuda_array_interface__=interface, memory=memory, address=memory.address + offset)


def received(codes, run):
    """The parameters of the launch that `run` makes, which `codes` describe for `struct`."""
    (ctypes.c_int * 32).in_dll(FAKE, "expected_sizes")[: len(codes) + 1] = [*map(struct.calcsize, codes), 0]
    try:
        run()
    finally:
        ctypes.c_int.in_dll(FAKE, "expected_sizes").value = 0
    return struct.unpack_from("<" + "".join(codes), (ctypes.c_char * 1024).in_dll(FAKE, "received"))


def filler(base, build, launch, **keywords):
    """A kernel for fills, and a list that grows each time that it plans."""
    planned = []

    def counted(args, workspace):
        planned.append(args.out.shape)
        return launch(args)

    cls = kernel_class(base, tw.FillArguments, build, counted, **keywords)
    return only_kernel(cls, tw.FillArguments(vector(4))), planned


def cuda_filler(signature, launch, attribute="", **keywords):
    source = f'struct alignas(64) Map {{ char x[128]; }}; extern "C" __global__ void {attribute} f({signature}) {{}}'
    return filler(CudaKernel, lambda kernel, args: kernel.build(args, source, "f", **{"block": 64} | keywords), launch)


@pytest.mark.parametrize("native", [True, False])
def test_cuda_parameters_are_renewed_without_planning(native, monkeypatch):
    kernel, planned = cuda_filler(
        "bool, float*, short, float, const __grid_constant__ Map, double, void*, long long",
        lambda x: Launch(True, x.out, -3, x.value, tw.tensor_map(x.out, (32,)), 2, None, x.out.shape, grid=(5, 2)),
        shared_bytes=100_000,
    )
    monkeypatch.setattr(tw.options, "use_tvm_ffi", native)
    for out, value in [(vector(64), 1.5), (vector(64), -2.25)]:
        planned.clear()
        codes = [*"?Qhf", "Q120x", *"dQq"]
        parameters = received(codes, lambda: kernel.run(tw.FillArguments(out, value)))  # noqa: B023
        assert parameters == (True, out.address, -3, value, out.address, 2.0, 0, 64)
    assert list(SHAPES) == [5, 2, 1, 64, 1, 1, 100_000]
    assert bool(planned) is not native


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("callers", "used"), [(0, 2), (1, 2), (2, 2), (3, 2), (4, 4)])
def test_a_call_runs_in_the_callers_context_if_that_is_on_its_device(callers, used, native, monkeypatch):
    """The primary context of device 1 is 2, and 4 is another of that device. A thread with no context keeps none."""
    monkeypatch.setattr(tw.options, "use_tvm_ffi", native)
    out, synchronized = vector(64, 1), (ctypes.c_uint64 * 2).in_dll(FAKE, "last_synchronized")

    def fill():
        driver.api.call("cuCtxSetCurrent", callers)
        tw.fill_(out, 1.0)
        return int(driver.api.call("cuCtxGetCurrent")), ctypes.c_uint64.in_dll(FAKE, "last_context").value

    for _ in ("cold", "warm"):
        synchronized[:] = 0, 0
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(fill).result() == (callers, used)
        assert list(synchronized) == [1, used]  # 1 is the legacy stream, whatever cuda-bindings takes 0 for


@pytest.mark.parametrize(("declared", "code"), [("float", "f"), ("int", "i"), ("short", "h"), ("long long", "q")])
def test_an_integer_of_the_call_is_converted_every_time(declared, code):
    kernel, _ = cuda_filler(declared, lambda x: Launch(x.value, grid=1))
    out = vector(4)
    for value in (3, -7):
        assert received(code, lambda: kernel.run(tw.FillArguments(out, value))) == (value,)  # noqa: B023
    if code in "ih":
        with pytest.raises(ArgumentError, match="the value of parameter 0 of f does not fit"):
            kernel.run(tw.FillArguments(out, 2**40))


def test_the_grid_is_cut_checked_or_empty():
    def run(grid, persistent=False, **keywords):
        kernel, _ = cuda_filler("", lambda x: Launch(grid=grid, persistent=persistent), **keywords)
        kernel.run(tw.FillArguments(vector(4)))

    run(10**6, persistent=True)
    assert SHAPES[0] == 132 * 2048 // 64
    run(0)
    assert SHAPES[0] == 132 * 2048 // 64
    with pytest.raises(ArgumentError, match="not a whole number of clusters"):
        run(3, attribute="__cluster_dims__(2)")
    with pytest.raises(ArgumentError, match="beyond the limit"):
        run((1, 70_000))
    with pytest.raises(ArgumentError, match="block has 1024 threads, and f allows 512"):
        run(1, block=1024)
    with pytest.raises(ArgumentError, match="bytes of dynamic shared memory"):
        run(1, shared_bytes=300_000)


def test_saved_artifacts_of_format_1_are_launched_as_when_they_were_made():
    def launch(x):
        return Launch(x.out, x.value, tw.tensor_map(x.out, (32,)), x.out.shape, grid=2)

    kernel, _ = cuda_filler("float*, float, const __grid_constant__ Map, int", launch, shared_bytes=128)
    out, artifact = vector(64), tw.Artifact.load(DATA / "cuda_source_sm_90a.bin")
    parameters = received(["Q", "f", "Q120x", "i"], lambda: kernel.run(tw.FillArguments(out, 1.5), artifact))
    assert (parameters, list(SHAPES)) == ((out.address, 1.5, out.address, 64), [2, 1, 1, 64, 1, 1, 128])


@triton.jit
def fill(out, BLOCK: tl.constexpr, value, layout, unused, nothing, big: tl.int64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i * layout[1], value, mask=i < layout[0] + big)


def triton_filler(block=lambda n: 256, **options):
    compiled = []

    def build(kernel, args):
        compiled.append(args.out.shape)
        return kernel.build(args, fill, **options)

    def launch(x):
        (n,) = x.out.shape
        return Launch(x.out, block(n), x.value, (n, 1), True, None, 0, grid=-(-n // block(n)))

    return *filler(TritonKernel, build, launch, attributes={"alignment": 16}), compiled


def test_triton_gets_no_constants_and_two_null_pointers_on_each_device():
    kernel, planned, compiled = triton_filler(num_warps=2)
    for out, value in [(vector(1000), 1.5), (vector(1000), 2.5), (vector(1000, ordinal=1), 3.5)]:
        parameters = received("Qfii?qQQ", lambda: kernel.run(tw.FillArguments(out, value)))  # noqa: B023
        assert parameters == (out.address, value, 1000, 1, True, 0, 0, 0)
        assert list(SHAPES) == [4, 1, 1, 64, 1, 1, 0]
    assert len(planned) - len(compiled) == 2
    with pytest.raises(ArgumentError, match="not aligned to 16 bytes"):
        kernel.run(tw.FillArguments(vector(1000, offset=4), 1.5), assume_supported_args=True)


def test_triton_compiles_once_for_each_specialization():
    kernel, _, compiled = triton_filler(block=lambda n: 128 if n < 500 else 512)
    for n in (1, 16, 499, 500, 17, 4096, 1001):
        kernel.run(tw.FillArguments(vector(n), 1.5))
    assert compiled == [(1,), (500,)]


def test_a_broken_promise_or_another_constant_launches_nothing():
    kernel, _, _ = triton_filler(block=lambda n: 128 if n < 500 else 512)
    artifact, before = kernel.compile(tw.FillArguments(vector(16), 1.5)), ctypes.c_int.in_dll(FAKE, "launches").value
    with pytest.raises(ArgumentError, match="another class of arguments: BLOCK is 512, not 128"):
        kernel.run(tw.FillArguments(vector(600), 1.5), artifact)
    with pytest.raises(ArgumentError, match="another class of arguments: value takes a number, not None"):
        kernel.run(tw.FillArguments(vector(16)), artifact)
    assert ctypes.c_int.in_dll(FAKE, "launches").value == before


def test_triton_counts_its_grid_in_clusters():
    kernel, _, _ = triton_filler(num_ctas=2, launch_pdl=True)
    kernel.run(tw.FillArguments(vector(1000), 1.5))
    assert list(SHAPES)[:6] == [8, 1, 1, 128, 1, 1]
    assert ctypes.c_int.in_dll(FAKE, "used_pdl").value


def test_a_saved_artifact_serves_another_size_with_no_triton_and_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(tw.options, "vendor", "kunlunxin")
    args = tw.FillArguments(tw.ArraySpec((10**6,), "float32"), 0.5)
    tw.find_kernels(args)[0].compile(args).save(tmp_path / "fill")
    script = """
        import ctypes, struct, sys, types
        sys.modules["triton"] = sys.modules["cuda.bindings.nvrtc"] = None
        import tilewright as tw
        fake, memory = ctypes.CDLL("libcuda.so.1"), tw.driver.Buffer(400_004)
        (ctypes.c_int * 4).in_dll(fake, "expected_sizes")[:] = 8, 4, 4, 4
        interface = {"version": 3, "data": (memory.address, False), "shape": (100_001,), "typestr": "<f4"}
        args = tw.FillArguments(types.SimpleNamespace(__cuda_array_interface__=interface), 2.5)
        kernel = tw.find_kernels(args)[0]
        kernel.run(args, tw.Artifact.load(sys.argv[1]))
        address, *numbers = struct.unpack_from("<Qfii", (ctypes.c_char * 20).in_dll(fake, "received"))
        print(address == memory.address, *numbers, ctypes.c_uint64.in_dll(fake, "last_launch").value)
        try:
            kernel.run(args)
        except tw.SetupError as error:
            print(error)
    """
    monkeypatch.setenv("TILEWRIGHT_VENDOR", "kunlunxin")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script), tmp_path / "fill"], text=True)
    assert output.splitlines()[0] == "True 2.5 100001 16384 12"
    assert "pip install 'triton" in output
