"""Compiles every GPU product, which needs no GPU, and reads what the compiler made of it."""

import itertools

import pytest

import tilewright as tw
from tilewright import driver
from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.view import HOST, Device, View
from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.machine import Machine
from tilewright.catalog.selection import kernels_for, select
from tilewright.driver import nvrtc
from tilewright.lang.parameters import Fixed
from tilewright.targets.cuda import cuda_target

HOPPER = Machine(cuda_target((9, 0)), 132)
KERNELS = kernels_for(GemmArguments, HOPPER.target)
LAYOUTS = ["nn", "nt", "tn", "tt"]

# A function, and the strides of its arguments.
EPILOGUES = {
    "none": (lambda acc: acc, []),
    "gelu": (lambda acc, bias: tw.math.gelu(acc + bias), [(0, 1)]),
    "residual": (lambda acc, bias, skip: tw.math.silu(acc + bias) + skip, [(0, 1), (4096, 1)]),
}


def product(dtype, layout, epilogue, out_dtype=None, machine=HOPPER, m=4096, n=4096, k=4096):
    def matrix(dtype, rows, columns, letter="n"):
        return View(256, (rows, columns), (columns, 1) if letter == "n" else (1, rows), as_dtype(dtype), HOST)

    function, strides = EPILOGUES[epilogue]
    extras = [matrix(dtype, m, n).restrided((m, n), x) for x in strides]
    operands = matrix(dtype, m, k, layout[0]), matrix(dtype, k, n, layout[1]), matrix(out_dtype or dtype, m, n)
    return GemmArguments(*operands, Fixed(function, (__name__, epilogue)), extras, machine)


def resources_of(kernel, arguments):
    """Fails on a spill, on local memory, and on ptxas's notes that it ignored setmaxnreg or serialised wgmma."""
    compiled = kernel.compile(arguments)
    used = nvrtc.resources(compiled.binary.log)
    assert (used.spill_store_bytes, used.spill_load_bytes, used.stack_bytes) == (0, 0, 0), compiled.binary.log
    assert "C75" not in compiled.binary.log and "Performance Loss" not in compiled.binary.log
    assert compiled.shared_bytes <= 227 * 1024
    return compiled, used


QUICK = [
    ("bfloat16", "nt", "gelu", None),
    ("float16", "nn", "residual", None),
    ("bfloat16", "tn", "none", None),
    ("float16", "tt", "gelu", "float32"),
]
ALL = itertools.product(["bfloat16", "float16"], LAYOUTS, EPILOGUES, [None, "float32"])


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.metadata.name)
@pytest.mark.parametrize(
    "case", QUICK + [pytest.param(x, marks=pytest.mark.exhaustive) for x in ALL if x not in QUICK], ids=str
)
def test_nothing_spills(kernel, case):
    resources_of(kernel, product(*case))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float8_e4m3fn"])
def test_the_portable_kernels_compile_for_ampere(dtype):
    machine = Machine(cuda_target((8, 0)), 108)
    kernels = kernels_for(GemmArguments, machine.target)
    assert [kernel.metadata.name for kernel in kernels] == ["portable_128x64", "portable_32x32"]
    for kernel in kernels:
        resources_of(kernel, product(dtype, "nt", "none", "float32", machine))


@pytest.mark.parametrize(
    ("dtype", "shape", "family"),
    [
        ("bfloat16", (4096, 4096, 4096), "hopper_pingpong_128x128"),
        ("float16", (1, 4096, 4096), "hopper"),
        ("bfloat16", (3000, 5000, 2008), "hopper_cooperative"),
        ("bfloat16", (4096, 4096, 4095), "portable"),
        ("float32", (4096, 4096, 4096), "portable_128x64"),
    ],
)
def test_the_choice_of_kernel(dtype, shape, family):
    m, n, k = shape
    assert select(product(dtype, "nt", "none", m=m, n=n, k=k)).metadata.name.startswith(family)


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.metadata.name)
@pytest.mark.parametrize("case", QUICK, ids=str)
def test_the_occupancy_model_agrees_with_the_driver(kernel, case):
    compiled, used = resources_of(kernel, product(*case))
    function, threads = compiled.function_on(Device("cuda", 0)), compiled.block[0]
    model = driver.occupancy(
        registers=used.registers, shared_bytes=compiled.shared_bytes, threads=threads, barriers=used.barriers
    )
    assert (function.registers, function.max_active_blocks(threads, compiled.shared_bytes)) == (
        used.registers,
        model.blocks,
    )
