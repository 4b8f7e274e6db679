import ctypes
import gc
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tilewright import driver
from tilewright.base.errors import ArgumentError
from tilewright.driver import api, nvrtc, pointers
from tilewright.driver.stream import handle_of

gpu, hopper = pytest.mark.gpu, pytest.mark.hopper

SOURCE = """
struct Pair { int a; float b; };
__constant__ int table[16];

extern "C" __global__ void add(int* x, int amount) { x[blockIdx.x * blockDim.x + threadIdx.x] += amount; }

extern "C" __global__ void nothing() {}

extern "C" __global__ void echo(double* out, signed char a, long long b, float c, double d, Pair e, int* null) {
  out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e.a; out[5] = e.b; out[6] = null == nullptr;
}

extern "C" __global__ void fill_late(int* x, int value) {
  for (long long start = clock64(); clock64() - start < 100000000;) {}
  x[threadIdx.x] = value;
}

extern "C" __global__ __launch_bounds__(128) void roomy(int* x, int last) {
  __shared__ volatile int fixed[256];
  extern __shared__ volatile int dynamic[];
  volatile int local[32];
  local[last % 32] = table[last % 16];
  fixed[threadIdx.x] = local[x[1]];
  dynamic[last] = 41;
  __syncthreads();
  x[0] = dynamic[last] + 1 + fixed[last % 256] * x[1];
}

#if __CUDA_ARCH__ >= 900
__device__ void note_cluster(int* x) {
  unsigned rank, size;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  x[blockIdx.y * gridDim.x + blockIdx.x] = size * 10 + rank;
}
extern "C" __global__ void any_cluster(int* x) { note_cluster(x); }
extern "C" __global__ __cluster_dims__(2, 1, 1) void pairs(int* x) { note_cluster(x); }
#endif
"""


@pytest.fixture(scope="module")
def compiled():
    major, minor = driver.Device(0).compute_capability
    return nvrtc.compile_source(SOURCE, "kernels.cu", [f"-arch=sm_{major}{minor}"])


@pytest.fixture
def module(compiled):
    return driver.Module(compiled.cubin, 0)


def ints(count, kind="device"):
    buffer = driver.Buffer(4 * count, 0, kind=kind)
    buffer.write(bytes(4 * count))
    return buffer


def read(buffer, stream=None):
    return np.frombuffer(buffer.read(stream=stream), np.int32).tolist()


def test_the_kernels_below_compile():
    assert ".entry pairs" in nvrtc.compile_source(SOURCE, "kernels.cu", ["-arch=sm_90"]).ptx


@gpu
def test_a_device_is_as_pytorch_sees_it():
    torch = pytest.importorskip("torch")
    ours, theirs = driver.Device(0), torch.cuda.get_device_properties(0)
    assert driver.device_count() == torch.cuda.device_count()
    assert (ours.name, ours.compute_capability) == (theirs.name, (theirs.major, theirs.minor))
    assert (ours.multiprocessors, ours.l2_bytes) == (theirs.multi_processor_count, theirs.L2_cache_size)
    assert ours.shared_memory_per_block == theirs.shared_memory_per_block_optin
    assert 0 < ours.free_memory <= ours.total_memory == theirs.total_memory
    x = torch.zeros(4, device="cuda")
    assert driver.Device.of_address(x.data_ptr()) is driver.Device.current() is ours
    assert int(api.call("cuCtxGetCurrent")) == ours.context


@gpu
def test_modules_load_from_cubin_ptx_and_source(compiled):
    x = ints(4)
    for module in (driver.Module(compiled.cubin), driver.Module(compiled.ptx), driver.Module.from_source(SOURCE)):
        module.function("nothing").launch(grid=1, block=1)
        module.function("add").launch(x, 5, grid=2, block=2)
        module.device.synchronize()
        module.close()
    assert read(x) == [15] * 4


@gpu
def test_a_module_says_what_is_wrong(module):
    with pytest.raises(ArgumentError, match=r"no kernel 'ad'; it has \['add', "):
        module.function("ad")
    with pytest.raises(driver.DriverError, match=r"(?s)INVALID_PTX.*line \d"):
        driver.Module(".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry f() { nonsense; }")
    with pytest.raises(driver.OutOfMemoryError):
        driver.Buffer(2 * module.device.total_memory)


@gpu
def test_scalars_and_structures_pass_by_value(module):
    out = driver.Buffer(56)
    module.function("echo").launch(
        out, -3, 2**40, 0.5, ctypes.c_double(1e100), struct.pack("if", 7, 2.5), None, grid=1, block=1
    )
    assert np.frombuffer(out.read()).tolist() == [-3, 2**40, 0.5, 1e100, 7, 2.5, 1]


@gpu
def test_attributes_and_large_shared_memory(module):
    kernel, x = module.function("roomy"), ints(2)
    capability, most = module.device.compute_capability, module.device.shared_memory_per_block - 1024
    expected = {
        "static_shared_bytes": 1024,
        "constant_bytes": 64,
        "max_threads_per_block": 128,
        "ptx_version": capability,
        "binary_version": capability,
        "cache_mode_ca": False,
        "max_dynamic_shared_bytes": 47 * 1024,
        "shared_carveout": -1,
    }
    before = {name: getattr(kernel, name) for name in expected}
    kernel.launch(x, most // 4 - 1, grid=1, block=1, shared_bytes=most)
    assert (read(x), kernel.max_dynamic_shared_bytes) == ([42, 0], most)
    with pytest.raises(ArgumentError, match=f"{most + 1} bytes of dynamic shared memory"):
        kernel.reserve_shared(most + 1)
    kernel.shared_carveout = 50
    assert kernel.shared_carveout == 50
    assert 0 < kernel.registers < 64
    assert kernel.local_bytes >= 128
    assert before == expected


@hopper
def test_cluster_launches(module):
    free, fixed, x = module.function("any_cluster"), module.function("pairs"), ints(8)
    free.launch(x, grid=(4, 2), block=1, cluster=(2, 2))
    assert read(x) == [40, 41, 40, 41, 42, 43, 42, 43]
    fixed.launch(x, grid=8, block=1)
    assert read(x) == [20, 21] * 4
    processors = module.device.multiprocessors
    assert processors // 2 - 8 <= free.max_active_clusters(384, 2, 200_000) <= processors // 2
    assert processors - 8 <= free.max_active_clusters(384, 1, 200_000) <= processors


@hopper
def test_cluster_attributes(module):
    free, fixed = module.function("any_cluster"), module.function("pairs")
    names = ("required_cluster", "non_portable_cluster_allowed", "cluster_scheduling_policy")
    seen = [fixed.required_cluster, free.cluster_size_must_be_set, *(getattr(free, name) for name in names)]
    for name, value in zip(names, ((4, 1, 1), True, "spread"), strict=True):
        setattr(free, name, value)
        seen.append(getattr(free, name))
    assert seen == [(2, 1, 1), False, None, False, "default", (4, 1, 1), True, "spread"]


@gpu
def test_streams_wait_and_events_time(module):
    late, add = module.function("fill_late"), module.function("add")
    first, second, x = driver.Stream(), driver.Stream(priority=-1), ints(4)
    start = first.record(timing=True)
    late.launch(x, 4, grid=1, block=4, stream=first)
    end = first.record(timing=True)
    running = not first.done and not end.done
    second.wait(first)
    add.launch(x, 1, grid=1, block=4, stream=second)
    assert read(x, second) == [5] * 4
    assert (running, first.done, end.done) == (True, True, True)
    assert 0.02 < end.seconds_since(start) < 2


@gpu
def test_streams_and_arrays_of_pytorch(module):
    torch = pytest.importorskip("torch")
    side, ours = torch.cuda.Stream(), driver.Stream()
    x = torch.zeros(4, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    module.function("fill_late").launch(x, 4, grid=1, block=4, stream=side)
    ours.wait(side)
    module.function("add").launch(x, 1, grid=1, block=4, stream=ours)
    ours.synchronize()
    assert (x.tolist(), handle_of(side)) == ([5] * 4, side.cuda_stream)
    assert pointers.suits_any_device(x.cpu().pin_memory().data_ptr())
    with pytest.raises(ArgumentError, match="ordinary host memory"):
        module.function("add").launch(x.cpu(), 1, grid=1, block=4)


@gpu
def test_streams_and_arrays_of_cupy(module):
    cupy = pytest.importorskip("cupy")
    side, buffer = cupy.cuda.Stream(), ints(4)
    x = cupy.asarray(buffer).view(cupy.int32)
    module.function("add").launch(x, 3, grid=1, block=4, stream=side)
    assert (read(buffer, side), handle_of(side)) == ([3] * 4, side.ptr)


@gpu
@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
def test_memory_of_each_kind(module, kind):
    x, y = ints(4, kind), ints(4)
    x.fill(1)
    module.function("add").launch(x, 1, grid=1, block=4)
    y.copy_from(x)
    assert read(y) == [0x01010102] * 4
    assert (pointers.locate(x.address + 4).kind, pointers.suits_any_device(x.address)) == (kind, kind != "device")
    assert driver.Buffer(0, kind=kind).read() == b""
    if kind != "device":
        assert np.asarray(x).view(np.int32).tolist() == read(y)


@gpu
def test_a_new_thread_needs_no_context_and_is_left_with_none(compiled):
    x = ints(4)

    def work():
        driver.Module(compiled.cubin, driver.Device.of_address(x.address)).function("add").launch(x, 2, grid=1, block=4)
        return read(x), int(api.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == ([2] * 4, 0)


@gpu
def test_a_graph_replays_and_allows_loading_during_capture(compiled):
    graph, x = driver.Graph(), ints(4)
    with pytest.raises(KeyError), graph.capture():
        raise KeyError
    with graph.capture() as stream:
        scratch = driver.Buffer(16)
        scratch.copy_from(x, stream=stream)
        driver.Module(compiled.cubin).function("add").launch(scratch, 3, grid=1, block=4, stream=stream)
        x.copy_from(scratch, stream=stream)
    del scratch
    gc.collect()
    assert read(x) == [0] * 4
    graph.launch()
    graph.launch()
    assert read(x) == [6] * 4


@hopper
def test_a_kernel_loads_inside_a_pytorch_capture(compiled):
    torch = pytest.importorskip("torch")
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(4, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph):
        add = driver.Module(compiled.cubin).function("add")
        assert add.max_active_clusters(4, 2, 100_000) > 0
        add.launch(x, 3, grid=1, block=4, stream=torch.cuda.current_stream())
    del add
    gc.collect()
    graph.replay()
    graph.replay()
    assert x.tolist() == [6] * 4
