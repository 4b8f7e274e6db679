"""Kernels in CUDA C++. What the driver receives is checked in `recorded_launches.py`."""

import operator
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.catalog import CudaKernel, Launch

from support.matmuls import options, refused
from support.providers import kernel_class, only_kernel, registered, run_tests

HERE = Path(__file__).parent
FILL = tw.FillArguments(tw.ArraySpec((100,), "float32"), 1.5)
ADD = r"""
extern "C" __global__ void add(const float* __restrict__ a, const float* b, float* out, long long n, int step) {
  extern __shared__ float staged[];
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    staged[16000 + threadIdx.x] = a[i] + b[i];
    out[i * step] = staged[16000 + threadIdx.x];
  }
}"""


def compiled(signature, arguments, *, prefix='extern "C" __global__', entry="f", body="", **keywords):
    def build(kernel, args):
        return kernel.build(args, f"{prefix} void f({signature}) {{ {body} }}", entry, **{"block": 32} | keywords)

    cls = kernel_class(CudaKernel, tw.FillArguments, build, lambda args, _: Launch(*arguments(args), grid=1))
    return only_kernel(cls, FILL).compile(FILL)


def test_the_compiler_tells_the_types_of_the_parameters():
    signature = "float* __restrict__, const volatile void*, bool, unsigned char, short, size_t, const double, float4*"
    artifact = compiled(signature, lambda x: (x.out, None, True, (200, -5), x.out.shape, x.value, x.out))
    types = [parameter[2] for parameter in artifact.details["interface"]["parameters"]]
    assert types == ["float32", "", "bool", "uint8", "int16", "uint64", "float64", "float32"]


def test_a_kernel_may_have_no_parameters():
    assert compiled("", lambda x: ()).payload.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("signature", "arguments", "words"),
    [
        ("float*, int", lambda x: (x.out,), "f takes 2 arguments, and the launch gives 1"),
        ("float*", lambda x: (7,), "parameter 0 of f takes an array, not a number"),
        ("long long", lambda x: (x.out,), "parameter 0 of f takes a number, not an array"),
        ("int", lambda x: (x.value,), "takes int32, not a float"),
        ("int", lambda x: (2**31,), "does not fit in int32"),
        ("unsigned", lambda x: (-1,), "does not fit in uint32"),
        ("int", lambda x: ("seven",), "takes a number, not 'seven'"),
        ("int", lambda x: (None,), "takes a number, not None"),
        ("double*", lambda x: (x.out,), "points to float64, and the array is float32"),
        ("const short*", lambda x: (x.out,), "points to int16, and the array is float32"),
        ("float2", lambda x: (1.0,), "has 8 bytes, and is no pointer, plain number or tensor map"),
    ],
)
def test_arguments_that_do_not_suit_the_source_are_refused(signature, arguments, words):
    with refused(ValueError, words):
        compiled(signature, arguments)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"body": "oops;"}, RuntimeError, r'f.cu\(1\).*"oops" is undefined'),
        ({"entry": "g"}, RuntimeError, 'the entry given to build.*"g" is undefined'),
        ({"entry": "f<1>"}, ValueError, 'name of an extern "C" kernel'),
        ({"prefix": "__global__"}, RuntimeError, 'declare it extern "C"'),
        ({"prefix": 'extern "C" __global__ __launch_bounds__(16)'}, ValueError, "32 threads, and f allows 16"),
        ({"block": 2048}, ValueError, "the limit is 1024 threads"),
        ({"shared_bytes": -1}, ValueError, "shared_bytes"),
        ({"options": "-DX"}, TypeError, "list of strings"),
        ({"options": ["-arch=sm_80"]}, ValueError, "name an architecture"),
    ],
)
def test_a_bad_build_names_its_cause(keywords, error, words):
    with refused(error, words):
        compiled("float*", lambda x: (x.out,), **keywords)


def test_an_array_from_elsewhere_is_refused():
    with refused(TypeError, "an array that is not from its arguments"):
        compiled("float*", lambda x: (torch.ones(3),))


def test_the_cache_serves_the_same_source_and_notices_a_changed_header(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    (inner := tmp_path / "inner.h").write_text("#define VALUE 1.5f\n")
    prefix = '#include "outer.h"\nextern "C" __global__'

    def build():
        return compiled("float* x", lambda x: (x.out,), prefix=prefix, body="*x = VALUE;", options=[f"-I{tmp_path}"])

    first = build()
    with options(on_compile="error"):
        assert build().payload == first.payload
        inner.write_text("#define VALUE 2.5f\n")
        with refused(RuntimeError, "the kernel f for sm_.* is not in the cache"):
            build()
    assert build().payload != first.payload


def adder():
    def launch(args, _):
        return Launch(args.a, args.b, args.out, args.out.shape, args.out.strides, grid=10**6, persistent=True)

    def build(kernel, args):
        return kernel.build(args, ADD, "add", block=128, shared_bytes=65536)

    return kernel_class(CudaKernel, tw.ElementwiseArguments, build, launch, members={"implements": operator.add})


def test_host_arrays_pass_it_by():
    x = torch.ones(5)
    with registered(adder()):
        assert "CUDA C++, which does not run on cpu" in tw.explain(tw.ElementwiseArguments(x, x, x)).reasons["mine"]
        assert tw.elementwise(operator.add)(x, x).tolist() == [2] * 5


def test_what_the_driver_receives(tmp_path):
    pytest.importorskip("triton")
    compiler = shutil.which("c++") or shutil.which("g++") or "clang++"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([compiler, HERE / "recording_driver.cpp", *flags, "-ldl"], check=True)
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("LD_LIBRARY_PATH"))))
    run_tests(HERE / "recorded_launches.py", LD_LIBRARY_PATH=path)


@pytest.mark.gpu
@pytest.mark.parametrize("native", [True, False])
def test_elementwise_chooses_it_and_every_call_is_right(native):
    with registered(adder()), options(use_tvm_ffi=native):
        for n in (1000, 1000, 300_001):
            a, b, out = torch.randn(n, device="cuda"), torch.randn(n, device="cuda"), torch.zeros(n, 2, device="cuda")
            assert tw.explain(tw.ElementwiseArguments(a, b, out[:, 1])).chosen.metadata.name == "mine"
            tw.elementwise(operator.add)(a, b, out=out[:, 1])
            assert torch.equal(out[:, 1], a + b)
            assert not out[:, 0].any()


def mapped_filler():
    source = r"""
    struct alignas(64) Map { char opaque[128]; };
    extern "C" __global__ void __cluster_dims__(2) f(float value, const __grid_constant__ Map map, unsigned* sizes) {
      __shared__ alignas(128) float tile[32];
      tile[threadIdx.x] = value;
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncthreads();
      if (threadIdx.x) return;
      asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(sizes[blockIdx.x]));
      asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%1}], [%2];"
                   "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                   :: "l"(&map), "r"(blockIdx.x * 32), "r"(unsigned(__cvta_generic_to_shared(tile))) : "memory");
    }"""
    return kernel_class(
        CudaKernel,
        tw.FillArguments,
        lambda kernel, args: kernel.build(args, source, "f", block=32),
        lambda args, workspace: Launch(args.value, tw.tensor_map(args.out, (32,)), workspace, grid=4),
        members={"workspace_bytes": lambda self, args: 16},
    )


def test_the_source_declares_the_cluster_and_a_stand_in_has_a_tensor_map():
    with registered(mapped_filler()):
        interface = tw.find_kernels(FILL, cc=90)[0].compile(FILL).details["interface"]
    assert interface["cluster"] == (2, 1, 1)
    assert [kind for _, kind, *_ in interface["parameters"]] == ["a number", "a tensor map", "an array"]


@pytest.mark.hopper
def test_a_cluster_a_tensor_map_and_a_workspace():
    outs, sizes = torch.zeros(2, 128, device="cuda"), torch.zeros(4, dtype=torch.int32, device="cuda")
    kernel = only_kernel(mapped_filler(), tw.FillArguments(outs[0], 0.0))
    for out, value in zip(outs, (1.5, -2.0), strict=True):
        kernel.run(tw.FillArguments(out, value), workspace=sizes)
    assert outs.tolist() == [[1.5] * 128, [-2.0] * 128]
    assert sizes.tolist() == [2] * 4
