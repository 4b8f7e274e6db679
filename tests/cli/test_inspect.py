import re
from pathlib import Path

import pytest

from tilewright.catalog.machine import imagined
from tilewright.cli.kernels import catalog
from tilewright.driver import nvrtc
from tilewright.targets.cuda import cuda_target

KERNELS = Path(__file__).with_name("inspected_kernels.py")
NAMES = list(catalog(imagined((9, 0))))
HOPPER = next(name for name in NAMES if name.startswith("hopper") and name.endswith("cluster2"))
PORTABLE = "portable_32x32"
AXPY = (f"{KERNELS}:axpy", "2.0", "float32[1024]", "float32[1024]")


@pytest.fixture
def inspect(cli, no_gpu):
    return lambda *arguments: cli("inspect", *arguments)


def test_the_list_follows_the_architecture(inspect):
    assert [line.split()[0] for line in inspect().out.splitlines()[2:]] == NAMES
    older = inspect("--arch", "sm_80").out
    assert PORTABLE in older
    assert "hopper" not in older


def test_a_hopper_kernel(inspect):
    outcome = inspect(HOPPER, "--bias", "--activation", "gelu")
    assert outcome.fact("Target") == "sm_90a"
    assert outcome.fact("Block").endswith("in clusters of 2 blocks")
    assert outcome.fact("Occupancy").startswith("1 block per multiprocessor")
    assert "shared memory" in outcome.fact("Limited by")


def test_the_warnings_of_ptxas_are_shown_also_from_the_cache(inspect):
    assert inspect(*AXPY, "--block", "256").fact("Warnings") == "none"
    for _ in range(2):
        outcome = inspect(f"{KERNELS}:serialized", "float32[2]", "--block", "128")
        assert re.search(r"(?m)^Warnings +\(C75\d\d\) .*wgmma", outcome.out)


def test_each_option_changes_the_source(inspect):
    options = [(), ("--dtype", "float32"), ("--out-dtype", "float32"), ("--layout", "nn"), ("--layout", "tt")]
    options += [("--bias",), ("--activation", "relu"), ("--function", f"{KERNELS}:double")]
    outputs = [inspect(PORTABLE, "--source", *option).out for option in options]
    assert len({re.sub(r"(?m)^// .*\n", "", output) for output in outputs} - {""}) == len(options)


def test_one_source_serves_every_shape(inspect):
    outputs = [inspect(PORTABLE, "--source", "--shape", shape).out for shape in ("33,35,37", "4096,4096,4096")]
    assert outputs[0] != outputs[1]
    assert len({re.sub(r"(?m)^// .*\n", "", output) for output in outputs}) == 1


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("elementwise", "fill"))])
def test_a_pointwise_kernel(inspect, name):
    outcome = inspect(name, "--dtype", "float16")
    assert outcome.fact("Arguments").startswith("float16, 4096 x 4096")
    assert (outcome.fact("Shared memory") != "0 bytes per block") == ("tiled" in name)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("reduction")][::16])
def test_a_row_kernel(inspect, name):
    assert inspect(name).fact("Arguments").endswith("softmax")


@pytest.mark.parametrize("function", ["var", "argmax", "add_rms_norm", "layer_norm", "cross_entropy"])
def test_the_function_of_a_row_kernel(inspect, function):
    sources = [inspect("reduction_along_looped_32x4_whole", "--source", *x).out for x in ([], ["--function", function])]
    assert len({re.sub(r"(?m)^// .*\n", "", source) for source in sources} - {""}) == 2


def test_the_printed_source_compiles_to_the_printed_figures(inspect):
    source = inspect(*AXPY, "--block", "256", "--source").out
    used = nvrtc.resources(nvrtc.compile_source(source, "saved.cu", cuda_target((9, 0)).flags).log)
    assert f"// Registers       {used.registers} per thread" in source


def test_ptx_is_for_the_chosen_architecture(inspect):
    ptx = inspect(*AXPY, "--block", "256", "--ptx", "--arch", "8.6").out
    assert ".target sm_86" in ptx
    assert ".entry tw_axpy" in ptx


@pytest.mark.parametrize(
    ("size", "threads", "occupancy", "limit"),
    [
        (256, 256, "8 blocks per multiprocessor, 100%", "warps"),
        (32, 32, "32 blocks per multiprocessor, 50%", "blocks"),
        (16384, 128, "3 blocks per multiprocessor, 19%", "shared memory"),
    ],
)
def test_the_limiting_resource(inspect, size, threads, occupancy, limit):
    outcome = inspect(f"{KERNELS}:staged", "float32[8,256].T", size, "--block", threads)
    assert outcome.fact("Shared memory") == f"{4 * size} bytes per block"
    assert outcome.fact("Occupancy").startswith(occupancy)
    assert outcome.fact("Limited by") == limit


def test_spills(inspect):
    kernel = f"{KERNELS}:spilling", "float32[4096]"
    assert inspect(*kernel, "--block", "128").fact("Spills") == "none"
    assert re.match(r"[1-9]\d* bytes stored", inspect(*kernel, "--block", "32,32").fact("Spills"))


def test_a_module_and_a_name_in_it(inspect, monkeypatch):
    monkeypatch.chdir(KERNELS.parent)
    outcome = inspect(f"{KERNELS.stem}:staged", "int8[64,8]", "64", "double", "--block", "64", "--cluster", "4")
    assert outcome.fact("Block") == "64 threads, in clusters of 4 blocks"


def test_a_file_named_like_a_standard_module(inspect, tmp_path):
    (tmp_path / "wave.py").write_text(KERNELS.read_text())
    assert inspect(f"{tmp_path / 'wave.py'}:axpy", *AXPY[1:], "--block", "32").fact("Spills") == "none"


def test_a_tensor_map(inspect):
    argument = "tensor_map(float16[512,512], (32,64), swizzle='128B')"
    output = inspect(f"{KERNELS}:load_box", argument, "--block", "32", "--ptx").out
    assert "cp.async.bulk.tensor.2d" in output
    assert 0 < int(re.search(r"Shared memory +(\d+)", output)[1]) - 32 * 64 * 2 <= 1024


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gemm"], f"no kernel 'gemm' for sm_90a; it has {NAMES[0]}"),
        ([HOPPER, "--arch", "8.0"], f"no kernel {HOPPER!r} for sm_80"),
        ([HOPPER, "--dtype", "float32"], "a is float32"),
        ([HOPPER, "--shape", "64x64x63"], "not divisible by 8"),
        ([PORTABLE, "--dtype", "halve"], "--dtype is 'halve'"),
        ([PORTABLE, "--shape", "64,64"], "must be M,N,K"),
        ([PORTABLE, "--shape", "64,0,64"], "positive integers"),
        ([PORTABLE, "--layout", "rc"], "one of nn, nt, tn, tt"),
        ([PORTABLE, "--activation", "swish"], "one of relu"),
        ([PORTABLE, "--block", "32"], "--block is for your own kernels"),
        ([PORTABLE, "float32[4]"], "takes no arguments"),
        (["--ptx"], "--ptx needs a KERNEL"),
        (["--arch", "hopper"], "such as 9.0"),
        (["--arch", "7.5"], "oldest supported is 8.0"),
        (["--arch", "9.9"], "compiles for 8.0, 8.6"),
        ([PORTABLE, "--arch", "9.9"], "compiles for 8.0, 8.6"),
        (["--arch", "cpu"], "inspect is for NVIDIA GPUs"),
        (["fill_vector", "--bias"], "--bias is not for fill"),
        (
            [f"{KERNELS}:load_box", "tensor_map(float16[512,512],(32,64))", "--block", "32", "--arch", "8.0"],
            "source is a tensor map that needs compute capability 9.0, not sm_80",
        ),
        (AXPY, "--block 256"),
        ([*AXPY, "--block", "2048"], "1024 threads"),
        ([*AXPY, "--block", "1,1,1,1"], "one to three"),
        ([*AXPY, "--block", "32", "--dtype", "float16"], "--dtype is for the catalog's"),
        ([*AXPY, "--block", "32", "--cluster", "2", "--arch", "8.0"], "a cluster needs"),
    ],
)
def test_wrong_options(inspect, arguments, words):
    assert words in inspect(*arguments).refusal()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py:axpy"], "there is no file absent.py"),
        (["absent_module:axpy"], "No module named 'absent_module'"),
        ([f"{KERNELS}:double"], "no @tw.kernel function named 'double'; it has: axpy, staged"),
        (AXPY[:3], "missing a required argument: 'y'"),
        ([*AXPY[:3], "3"], "y is annotated Tensor"),
        ([*AXPY[:3], "float32[4"], "cannot read the argument 'float32[4'"),
        ([*AXPY[:3], "print(1)"], "cannot read the argument"),
        ([*AXPY[:3], "float31[4]"], "the dtype is float31"),
        ([*AXPY[:3], "float32[-4]"], "none negative"),
        ([*AXPY[:3], "triple"], "triple is neither a dtype nor a name"),
        ([f"{KERNELS}:load_box", "tensor_map(float16[512,512],(300,64))"], "256"),
        ([f"{KERNELS}:load_box", "tensor_map(float16[512,512],box=(8,8))"], "'box'"),
        ([f"{KERNELS}:broken", "float32[4]"], "x[0] = x.no_such_attribute"),
    ],
)
def test_wrong_kernels_and_arguments(inspect, arguments, words):
    assert words in inspect(*arguments, "--block", "32").refusal()


def test_a_file_that_fails_to_import_is_blamed_by_line(inspect, tmp_path):
    (path := tmp_path / "mine.py").write_text("import json\njson.loads('')\n")
    assert f"{path}:2: JSONDecodeError" in inspect(f"{path}:kernel", "--block", "32").refusal()


def test_the_driver_is_asked_only_about_its_own_architecture(fresh_cli, fake_gpu):
    answer = fresh_cli("inspect", *AXPY, "--block", "512", "--cluster", "2", **fake_gpu).fact("Driver")
    assert answer == "4 blocks per multiprocessor of the Fake 0, 66 clusters in all"
    other = fresh_cli("inspect", *AXPY, "--block", "512", "--arch", "8.0", **fake_gpu)
    assert other.fact("Target") == "sm_80"
    assert "Driver" not in other.out


@pytest.mark.gpu
@pytest.mark.parametrize("name", [PORTABLE, pytest.param(HOPPER, marks=pytest.mark.hopper)])
def test_the_model_agrees_with_the_driver(cli, name):
    outcome = cli("inspect", name)
    assert outcome.fact("Driver").split()[:2] == outcome.fact("Occupancy").split()[:2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("conv_portable_32x32 --groups 2", "filters 128,3"),
        (f"{PORTABLE} --groups 4", "groups 4"),
        ("hopper_weights_8x64 --b-format int4:1x128", "b format int4:1x128"),
    ],
)
def test_convolution_grouped_and_quantized_kernels(inspect, arguments, words):
    assert words in inspect(*arguments.split()).fact("Arguments")
