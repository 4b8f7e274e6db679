"""Kunlunxin's kernels, forced on Triton's interpreter and on an NVIDIA GPU. No test here has an XPU."""

import dataclasses
import math
import sys
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright.arrays.dtypes import BY_NAME
from tilewright.catalog import machine
from tilewright.vendors import kunlunxin

from support.matmuls import options, refused, run_python
from support.providers import INTERPRETING, in_interpreter, registered, where_triton_runs

triton = pytest.importorskip("triton")

LAYOUTS = {
    "contiguous": lambda x: x[1],
    "stepped": lambda x: x.flatten()[1::3],
    "columns": lambda x: x[:, :, :, 1::3],
    "permuted": lambda x: x.permute(3, 1, 0, 2)[1:, ::2, 1:, :4],
    "one element": lambda x: x[1, 2, 3, 4],
}


@pytest.fixture(autouse=True)
def forced():
    with options(vendor="kunlunxin"):
        yield


def launch_for(n, on):
    args = tw.FillArguments(tw.ArraySpec((n,), "float32")).on_machine(on)
    launch = kunlunxin.Fill.launch(None, args, None)
    _, count, block, _, _, tile = launch.arguments
    assert (count, launch.grid) == (n, (12, 1, 1))
    return block, tile


def test_the_descriptor():
    described = machine.vendor_named("kunlunxin")
    assert (described.device_name, described.dispatch_key) == ("cuda", "CUDA")
    assert (described.target, described.compute_units) == ("xpu", 12)


def test_detection_needs_the_chip_and_its_pytorch(monkeypatch, tmp_path):
    monkeypatch.setattr(kunlunxin, "_CONTROL_DEVICE", str(chip := tmp_path / "xpuctrl"))
    chip.touch()
    assert machine.detected("cuda").name == "nvidia"
    (tmp_path / "torch_xmlir.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert machine.detected("cuda").name == "kunlunxin"
    chip.unlink()
    assert machine.detected("cuda").name == "nvidia"


@pytest.mark.parametrize(
    ("n", "block"),
    [(1, 1), (12, 1), (13, 2), (1000, 128), (12 << 10, 1024), ((12 << 10) + 1, 2048), (1 << 33, 1 << 30)],
)
def test_the_block_is_the_next_power_of_two_of_a_twelfth(n, block):
    xpu = machine.Machine(machine._foreign("xpu"), 12, kunlunxin.KUNLUNXIN, None, None)
    assert launch_for(n, xpu) == (block, min(block, triton.language.TRITON_MAX_TENSOR_NUMEL))
    assert launch_for(n, machine.imagined((9, 0))) == (block, min(block, 4096))


@pytest.mark.parametrize(
    ("dtype", "value"), [("float8_e4m3fn", None), ("bfloat16", 1.5), ("int64", 2.0), ("bool", True)]
)
def test_the_kernels_only_write_and_stock_triton_gets_no_vendor_option(dtype, value, monkeypatch, tmp_path):
    seen, compile = [], triton.compile

    def watched(source, **keywords):
        seen.append((keywords["options"], compiled := compile(source, **keywords)))
        return compiled

    monkeypatch.setattr(triton, "compile", watched)
    args = tw.FillArguments(tw.ArraySpec((3, 5), dtype, strides=(2**31, 2)), value)
    with options(cache_dir=tmp_path):
        tw.find_kernels(args, cc=80)[0].compile(args)
    ((given, compiled),) = seen
    assert not given.keys() & {"buffer_size_limit", "isCloseDtypeConvert"}
    assert "st.global" in compiled.asm["ptx"]
    assert "ld.global" not in compiled.asm["ptx"]


@pytest.fixture
def xpu(monkeypatch):
    """Host tensors pass for an XPU's, and a Triton that drives `backend` records its launches."""
    fake = SimpleNamespace(backend="xpu", launches=[])
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: fake))
    monkeypatch.setattr(sys.modules["triton.runtime"], "driver", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda _, *values, **rest: fake.launches.append((values, rest)))
    with registered(dataclasses.replace(kunlunxin.KUNLUNXIN, name="xpu", device_name="cpu", detect=lambda: True)):
        yield fake


@pytest.mark.parametrize(
    ("backend", "expected"), [("xpu", {"buffer_size_limit": 2048, "isCloseDtypeConvert": True}), ("cuda", {})]
)
def test_only_the_vendors_triton_gets_the_options(xpu, backend, expected):
    xpu.backend, x = backend, torch.ones(1001)
    tw.fill_(x[1:], 2.5)
    tw.fill_(x[1:], 3.5)
    tw.zero_(x[:0])
    assert [values[1:] for values, _ in xpu.launches] == [(value, 1000, 128, None, None, 128) for value in (2.5, 3.5)]
    for (out, *_), keywords in xpu.launches:
        assert (out.data_ptr(), out.dtype) == (x[1:].data_ptr(), torch.float32)
        assert keywords == {"grid": (12, 1, 1), "warmup": False, **expected}


def test_what_an_xpu_cannot_run_is_refused(xpu):
    with refused(ValueError, "no kernel takes these arguments.*not on xpu"):
        tw.matmul(torch.ones(2, 2), torch.ones(2, 2))
    with refused(TypeError, "x is not a PyTorch tensor"):
        tw.zero_(torch.ones(3).numpy())


def test_host_arrays_get_generic_kernels_outside_the_interpreter():
    assert tw.fill_(torch.zeros(3), 2).tolist() == [2, 2, 2]


def test_the_interpreter():
    in_interpreter(__file__)


def chosen(x, value=None):
    return tw.explain(tw.FillArguments(x, value)).chosen.metadata.name


@where_triton_runs
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_views_elements_change(place, layout):
    x, expected = torch.ones(2, 3, 5, 6, 10, device=place)
    view = LAYOUTS[layout](x)
    assert (chosen(view), chosen(view, 2.5)) == ("kunlunxin_zero", "kunlunxin_fill")
    for value in (2.5, -4.0, None):
        tw.zero_(view) if value is None else tw.fill_(view, value)
        LAYOUTS[layout](expected).fill_(value or 0)
        assert torch.equal(x, expected)


@where_triton_runs
@pytest.mark.parametrize("name", BY_NAME)
def test_every_dtype(place, name):
    dtype = getattr(torch, name)
    values = [True, 100, 3.0]
    if dtype.is_floating_point:
        values += [2.75, 0.1, 1 + 2**-8, 1 + 3 * 2**-8, -0.0, -math.inf, math.nan]
    elif dtype is torch.bool:
        values += [1e-60, False, 256]
    else:
        values += [min(torch.iinfo(dtype).max, 2**63 - 1), torch.iinfo(dtype).min]
    if is_float8 := name.startswith("float8"):
        values = [2.0]
    x = torch.full((50 * dtype.itemsize,), 0x55, dtype=torch.uint8, device=place).view(dtype)
    for value in values:
        assert (chosen(x, value) == "kunlunxin_fill") is not is_float8
        expected = torch.tensor(value, dtype=torch.float64 if type(value) is float else None).to(dtype).item()
        assert list(map(repr, tw.fill_(x, value).tolist())) == [repr(expected)] * 50
    assert not tw.zero_(x, kernel="kunlunxin_zero").view(torch.uint8).any()


@where_triton_runs
@pytest.mark.parametrize("n", [0, 11, 13, (12 << 20) + 1])
def test_every_size_even_beyond_tritons_largest_block(place, n):
    x = torch.ones(n + 2, dtype=torch.int8, device=place)
    tw.zero_(x[1:-1], kernel="kunlunxin_zero")
    assert x.nonzero().flatten().tolist() == [0, n + 1]


if INTERPRETING:

    def test_a_reversed_numpy_view_is_interpreted():
        x = torch.ones(7).numpy()
        tw.fill_(x[5::-2], 3, kernel="kunlunxin_fill")
        assert x.tolist() == [1, 3, 1, 3, 1, 3, 1]


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    x = torch.ones(2**31 + 70, dtype=torch.int8, device="cuda")
    tw.fill_(x.as_strided((3, 64), (2**30, 1)), 5, kernel="kunlunxin_fill")
    assert x[2**31 - 1 :].tolist() == [1] + [5] * 64 + [1] * 6
    assert not tw.zero_(x, kernel="kunlunxin_zero").any()


@pytest.mark.gpu
def test_the_interpreter_serves_gpu_tensors():
    script = """
        import torch, tilewright as tw
        x = torch.ones(7, device="cuda")
        tw.zero_(x[1::2], kernel="kunlunxin_zero")
        print(*x.int().tolist())
    """
    assert run_python(script, TILEWRIGHT_VENDOR="kunlunxin", TRITON_INTERPRET=1) == "1 0 1 0 1 0 1"
