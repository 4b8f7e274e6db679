import itertools

import pytest

from tilewright import driver
from tilewright.base.errors import ArgumentError
from tilewright.driver import nvrtc

HUNGRY = """
#define KERNEL(REGISTERS, COUNT) \\
extern "C" __global__ __maxnreg__(REGISTERS) void hungry##REGISTERS(volatile float* x) { \\
  __shared__ volatile float tile[COUNT]; \\
  float kept[COUNT]; \\
  _Pragma("unroll") for (int i = 0; i < COUNT; ++i) kept[i] = x[i]; \\
  tile[threadIdx.x] = kept[0]; \\
  __syncthreads(); \\
  _Pragma("unroll") for (int i = 0; i < COUNT; ++i) x[i] = kept[COUNT - 1 - i] + tile[1]; \\
}
KERNEL(24, 8) KERNEL(48, 33) KERNEL(80, 61) KERNEL(168, 150) KERNEL(255, 230)
"""


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "threads", "more", "blocks", "limited_by"),
    [
        (32, 0, 256, {}, 8, "warps"),
        (16, 0, 32, {}, 32, "blocks"),
        (33, 0, 256, {}, 6, "registers"),
        (168, 0, 384, {}, 1, "registers"),
        (169, 0, 384, {}, 0, "registers"),
        (200, 0, 96, {}, 2, "registers"),  # three would fit if the four schedulers pooled their registers
        (32, 113 * 1024, 128, {}, 2, "shared memory"),
        (32, 113 * 1024 + 1, 128, {}, 1, "shared memory"),
        (32, 227 * 1024 + 1, 128, {}, 0, "shared memory"),
        (32, 20_000, 128, {"carveout": 25}, 3, "shared memory"),
        (32, 20_000, 128, {"carveout": 0}, 1, "shared memory"),
        (32, 0, 128, {"barriers": 16}, 4, "barriers"),
        (32, 0, 1024, {"compute_capability": (8, 9)}, 1, "warps"),
        (32, 48 * 1024, 128, {"compute_capability": (8, 0)}, 3, "shared memory"),
    ],
)
def test_the_model_names_the_limiting_resource(registers, shared_bytes, threads, more, blocks, limited_by):
    result = driver.occupancy(registers=registers, shared_bytes=shared_bytes, threads=threads, **more)
    assert (result.blocks, result.limited_by, result.limits[limited_by]) == (blocks, limited_by, blocks)


def test_a_partial_warp_takes_a_whole_one():
    result = driver.occupancy(registers=128, shared_bytes=0, threads=100)
    assert (result.blocks, result.warps, result.fraction) == (4, 16, 0.25)


@pytest.mark.parametrize(
    "bad", [{"registers": 256}, {"threads": 0}, {"shared_bytes": -1}, {"carveout": 101}, {"compute_capability": (7, 0)}]
)
def test_bad_numbers_are_refused(bad):
    with pytest.raises(ArgumentError, match=next(iter(bad))):
        driver.occupancy(**{"registers": 32, "shared_bytes": 0, "threads": 32, **bad})


def test_the_kernels_below_use_many_registers():
    log = nvrtc.compile_source(HUNGRY, "hungry.cu", ["-arch=sm_90a", "-Xptxas=-v"]).log
    assert nvrtc.resources(log).registers > 200


@pytest.mark.gpu
@pytest.mark.parametrize("carveouts", [(-1,), (0, 25, 50, 100)], ids=["default", "carved"])
def test_the_model_agrees_with_the_driver(carveouts):
    module, mismatches = driver.Module.from_source(HUNGRY), []
    for cap, carveout in itertools.product((24, 48, 80, 168, 255), carveouts):
        kernel = module.function(f"hungry{cap}")
        kernel.shared_carveout = carveout
        static = kernel.static_shared_bytes
        sizes = (0, 1, 6000, 20_000, 49_152, 76_800 - static, kernel.device.shared_memory_per_block - static)
        for threads, dynamic in itertools.product((1, 32, 96, 100, 128, 256, 384, 640, 1024), sizes):
            case = {"registers": kernel.registers, "shared_bytes": static + dynamic, "threads": threads}
            model = driver.occupancy(**case, carveout=carveout, compute_capability=kernel.device.compute_capability)
            if (actual := kernel.max_active_blocks(threads, dynamic)) != model.blocks:
                mismatches.append(f"{case}, carveout {carveout}: driver {actual}, model {model.limits}")
    assert not mismatches, f"{len(mismatches)} differ:\n" + "\n".join(mismatches[:: 1 + len(mismatches) // 30])
