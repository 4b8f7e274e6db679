"""Compiles every GPU matmul, which needs no GPU, and reads what the compiler made of it."""

import itertools

import pytest

import tilewright as tw
from tilewright import driver
from tilewright.arrays.view import Device
from tilewright.driver import nvrtc
from tilewright.kernels.gemm import ComposedGemm

from support.catalog import Variant, case, matrix, names_for, sampled
from support.catalog_kernels import named
from support.compiled import assert_lean
from support.matmuls import options

# A function, and the strides of its arguments.
EPILOGUES = {
    "gelu": (lambda acc, bias: tw.math.gelu(acc + bias), [(0, 1)]),
    "residual": (lambda acc, bias, skip: tw.math.silu(acc + bias) + skip, [(0, 1), (4096, 1)]),
}
LAYOUTS, FUSIONS = ("nnn", "ntn", "tnn", "ttn"), ("none", "swiglu", *EPILOGUES)
PREFERRED = [
    Variant("bfloat16", "ntn", "gelu"),
    Variant("float16", "nnn", "residual"),
    Variant("bfloat16", "tnn"),
    Variant("bfloat16", "ntn", "swiglu"),
    Variant("float16", "ttn", "gelu", "float32"),
]
OTHERS = [
    *itertools.starmap(Variant, itertools.product(["bfloat16"], LAYOUTS, FUSIONS, [None, "float32"])),
    *(Variant(dtype, layout) for dtype in ("float16", "float32", "float64") for layout in LAYOUTS),
    *(Variant("int8", layout, "none", "int32") for layout in LAYOUTS),
]
CASES = list(sampled(PREFERRED, OTHERS))


def product(variant, m=4096, n=4096, k=4096):
    (dtype, layout, fusion, out_dtype), gated = variant, variant.fusion == "swiglu"
    operands = map(matrix, ((m, k), (k, n << gated), (m, n)), (dtype, dtype, out_dtype or dtype), layout)
    function, strides = EPILOGUES.get(fusion, (None, []))
    extras = [tw.ArraySpec((m, n), dtype, x) for x in strides]
    return tw.GemmArguments(*operands, activation="swiglu" if gated else None, epilogue=function, epilogue_args=extras)


def launches_of(name, variant, cc=90):
    with options(allow_tf32=True):
        return named(arguments := product(variant), name, cc=cc).compile(arguments).live_form


@pytest.mark.parametrize(("name", "variant"), [case(name, x, quick=quick) for name, x, quick in CASES])
def test_nothing_spills(name, variant):
    for compiled in launches_of(name, variant):
        assert_lean(compiled)


@pytest.mark.parametrize("skip_strides", [(3072, 1), (1, 32768)])
def test_the_usual_choice_has_registers_for_a_matrix_in_the_epilogue(skip_strides):
    shapes = (32768, 768), (768, 3072), (32768, 3072)
    a, b, out = (tw.ArraySpec(shape, "bfloat16") for shape in shapes)
    extras = tw.ArraySpec((3072,), "bfloat16"), tw.ArraySpec(out.shape, "bfloat16", skip_strides)
    arguments = tw.GemmArguments(a, b, out, epilogue=lambda acc, x, y: tw.math.gelu(acc + x) + y, epilogue_args=extras)
    assert_lean(*tw.find_kernels(arguments, cc=90)[0].compile(arguments).live_form)


def for_ampere():
    """The last name of each dtype is quick, and every matmul of tensor cores."""
    for dtype in ("bfloat16", "float32", "float64", "float8_e4m3fn"):
        names = names_for(dtype, cc=80)
        for name in names:
            yield case(name, dtype, quick=name == names[-1] or name.startswith("ampere"))


@pytest.mark.parametrize(("name", "dtype"), list(for_ampere()))
def test_the_matmuls_for_ampere_compile_for_it(name, dtype):
    for compiled in launches_of(name, Variant(dtype, "ntn", "none", "float32"), cc=80):
        assert_lean(compiled)


@pytest.mark.parametrize(
    ("dtype", "shape", "cc", "family"),
    [
        ("bfloat16", (4096, 4096, 4096), 90, "hopper"),
        ("float16", (1, 4096, 4096), 90, "hopper"),
        ("int8", (4096, 4096, 4096), 90, "hopper"),
        ("bfloat16", (4096, 4096, 4096), 80, "ampere"),
        ("bfloat16", (4096, 4095, 4095), 86, "ampere"),
        ("float32", (4096, 4096, 4096), 90, "portable"),
    ],
)
def test_the_choice_of_kernel(dtype, shape, cc, family):
    arguments = product(Variant(dtype, "ntn", "none", "int32" if dtype == "int8" else None), *shape)
    assert tw.find_kernels(arguments, cc=cc)[0].metadata.name.startswith(family)


def test_only_a_matmul_of_few_tiles_splits_k():
    for shape, splits in (((64, 64, 65536), True), ((8192, 8192, 8192), False)):
        arguments = product(Variant("bfloat16", "ntn"), *shape)
        assert (tw.find_kernels(arguments, cc=90)[0].workspace_bytes(arguments) > 0) == splits


def pointwise_kernels():
    x = tw.ArraySpec((256, 256), "bfloat16")
    for arguments in (tw.ElementwiseArguments(x.T, x, x), tw.FillArguments(x, 1.5)):
        for kernel in tw.find_kernels(arguments, cc=90):
            yield pytest.param(kernel, arguments, id=kernel.metadata.name)


each_pointwise_kernel = pytest.mark.parametrize(("kernel", "arguments"), list(pointwise_kernels()))


@each_pointwise_kernel
def test_a_pointwise_kernel_spills_two_registers_at_most(kernel, arguments):
    """The compiler gives up that many to fit in another block."""
    (compiled,) = kernel.compile(arguments).live_form
    used = nvrtc.resources(compiled.binary.log)
    assert max(used.spill_store_bytes, used.stack_bytes) <= 8, compiled.binary.log


def assert_the_occupancy_agrees(compiled):
    function, threads = compiled.function_on(Device("cuda", 0)), compiled.block[0]
    used, shared = nvrtc.resources(compiled.binary.log), compiled.shared_bytes
    model = driver.occupancy(registers=used.registers, shared_bytes=shared, threads=threads, barriers=used.barriers)
    assert (function.registers, function.max_active_blocks(threads, shared)) == (used.registers, model.blocks)


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "variant"), [case(name, x, quick=True) for name, x, quick in CASES if quick])
def test_the_occupancy_model_agrees_with_the_driver(name, variant):
    for compiled in launches_of(name, variant):
        assert_the_occupancy_agrees(compiled)


@pytest.mark.hopper
@each_pointwise_kernel
def test_the_occupancy_model_agrees_on_pointwise_kernels(kernel, arguments):
    assert_the_occupancy_agrees(*kernel.compile(arguments).live_form)


@pytest.mark.parametrize("cc", [80, 86, 90, None])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8", "float8_e4m3fn"])
def test_the_components_of_every_kernel_on_offer_fit_together(dtype, cc):
    x = tw.ArraySpec((256, 256), dtype, device="cuda" if cc else "cpu")
    with options(allow_tf32=True):
        for a, b, out_dtype in itertools.product((x, x.T), (x, x.T), ("float16", "float32")):
            out = tw.ArraySpec((256, 256), out_dtype, device="cuda" if cc else "cpu")
            for arguments in (tw.GemmArguments(a, b, out), tw.GemmArguments(a, b, out.T)):
                for kernel in tw.find_kernels(arguments, cc=cc):
                    assert ComposedGemm._kind_refusal(kernel) is None, kernel
