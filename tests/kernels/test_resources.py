"""Compiles every GPU product, which needs no GPU, and reads what the compiler made of it."""

import itertools

import pytest

import tilewright as tw
from tilewright import driver
from tilewright.arrays.view import Device
from tilewright.driver import nvrtc

from support.catalogue import GPU_PRODUCTS

LAYOUTS = ["nn", "nt", "tn", "tt"]

# A function, and the strides of its arguments.
EPILOGUES = {
    "none": (lambda acc: acc, []),
    "gelu": (lambda acc, bias: tw.math.gelu(acc + bias), [(0, 1)]),
    "residual": (lambda acc, bias, skip: tw.math.silu(acc + bias) + skip, [(0, 1), (4096, 1)]),
}


def product(dtype, layout, epilogue, out_dtype=None, m=4096, n=4096, k=4096):
    def matrix(dtype, rows, columns, letter="n"):
        return tw.ArraySpec((rows, columns), dtype, (columns, 1) if letter == "n" else (1, rows))

    function, strides = EPILOGUES[epilogue]
    operands = matrix(dtype, m, k, layout[0]), matrix(dtype, k, n, layout[1]), matrix(out_dtype or dtype, m, n)
    extras = [tw.ArraySpec((m, n), dtype, x) for x in strides]
    return tw.GemmArguments(*operands, epilogue=function, epilogue_args=extras)


def resources_of(name, arguments, cc=90):
    """Fails on a spill, on local memory, and on ptxas's notes that it ignored setmaxnreg or serialised wgmma."""
    (kernel,) = tw.find_kernels(arguments, filter=lambda metadata: metadata.name == name, cc=cc)
    compiled = kernel.compile(arguments)._loaded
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


@pytest.mark.parametrize("kernel", GPU_PRODUCTS)
@pytest.mark.parametrize(
    "case", QUICK + [pytest.param(x, marks=pytest.mark.exhaustive) for x in ALL if x not in QUICK], ids=str
)
def test_nothing_spills(kernel, case):
    resources_of(kernel, product(*case))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float8_e4m3fn"])
def test_the_portable_kernels_compile_for_ampere(dtype):
    arguments = product(dtype, "nt", "none", "float32")
    names = [kernel.metadata.name for kernel in tw.find_kernels(arguments, cc=80)]
    assert names == ["portable_128x64", "portable_32x32"]
    for name in names:
        resources_of(name, arguments, cc=80)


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
    assert tw.find_kernels(product(dtype, "nt", "none", m=m, n=n, k=k), cc=90)[0].metadata.name.startswith(family)


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", GPU_PRODUCTS)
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
