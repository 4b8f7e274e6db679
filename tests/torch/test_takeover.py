"""`enable`, `disable` and `use`, the report, and the log."""

import logging
import sys
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilewright as tw
import tilewright.torch
from tilewright.driver import nvrtc
from tilewright.torch.takeover import policy, routes
from tilewright.torch.takeover.families import overloads
from tilewright.torch.takeover.originals import wrapped_number
from tilewright.torch.takeover.routes import allocator
from tilewright.torch.takeover.switch import takeable

from support.matmuls import options, run_python

ADD = "aten::add.Tensor"


@pytest.fixture(autouse=True)
def given_back():
    yield
    tilewright.torch.disable()


@pytest.mark.parametrize(
    ("m", "n", "k", "declined"),
    [(768, 768, 32768, True), (768, 768, 2048, False), (8, 768, 32768, False), (768, 768, 50257, False)],
)
def test_a_deep_matmul_is_left_to_pytorch_unless_it_is_thin_or_unaligned(m, n, k, declined):
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((m, k), (k, n)))
    assert (policy.why_slower("mm", (a, b)) is not None) == declined


@pytest.mark.parametrize(
    ("images", "channels", "memory_format", "declined"),
    [
        (256, 64, torch.channels_last, False),
        (1, 64, torch.channels_last, True),
        (256, 24, torch.channels_last, True),
        (256, 64, torch.contiguous_format, True),
    ],
)
def test_only_large_convolutions_of_channels_last_are_taken(images, channels, memory_format, declined):
    shapes = (images, channels, 56, 56), (64, channels, 3, 3)
    x, weight = (torch.empty(y, dtype=torch.bfloat16, device="meta", memory_format=memory_format) for y in shapes)
    assert (policy.why_slower("convolution", (x, weight, None)) is not None) == declined


@pytest.mark.parametrize("shapes", [[(16, 64, 224, 224), (768, 64, 16, 16)], [(1, 4096, 32, 32), (64, 4096, 3, 3)]])
def test_large_filters_and_few_pixels_are_left_to_cudnn(shapes):
    x, weight = (torch.empty(y, dtype=torch.bfloat16, device="meta", memory_format=torch.channels_last) for y in shapes)
    assert "cuDNN" in policy.why_slower("convolution", (x, weight, None))


@pytest.mark.parametrize(
    ("of_a", "of_b", "declined"),
    [
        ((256, 4), (4, 3), False),
        ((256, 4), (4, 384), True),
        ((2, 4), (4, 384), True),
        ((256, 1), (1, 384), True),
        ((), (), True),
    ],
)
def test_only_the_usual_blocks_of_fp8_are_taken(of_a, of_b, declined):
    a, b = (torch.empty(x, dtype=torch.uint8, device="meta") for x in ((256, 512), (512, 384)))
    scales = (torch.empty(x, device="meta") for x in (of_a, of_b))
    assert (policy.why_slower("_scaled_mm", (a, b, *scales)) is not None) == declined


@pytest.mark.parametrize(("capability", "declined"), [((8, 0), True), ((9, 0), False), ((10, 0), True)])
def test_matmuls_are_taken_only_on_hopper(capability, declined, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with FakeTensorMode():
        x = torch.empty(512, 512, dtype=torch.int8, device="cuda")
    assert (policy.why_slower("_int_mm", (x, x)) is not None) == declined
    assert policy.why_slower("add", (x, x)) is None


def test_there_are_enough_overloads_and_the_policy_names_only_real_ones():
    assert len(overloads()) >= 250
    assert {x.operator for x in takeable().values()} >= policy.BY_DEFAULT | policy.SMALL.keys()


def test_disable_restores_the_dispatch_tables(device):
    def tables():
        return {name: torch._C._dispatch_dump_table(name) for name in takeable()}

    x, before = torch.ones(3, device=device), tables()
    with warnings.catch_warnings(action="error"):
        report = tilewright.torch.enable(device=device, force=True)
    assert sum(table != before[name] for name, table in tables().items()) >= 250
    assert (x + x).tolist() == [2, 2, 2]
    tilewright.torch.disable()
    tilewright.torch.disable()
    assert tables() == before
    x + x
    assert report.served[ADD] == 1


def test_use_nests_and_ends_with_an_error(device):
    x = torch.ones(3, device=device)
    outer = tilewright.torch.enable(include="add", device=device)
    with pytest.raises(ZeroDivisionError), tilewright.torch.use(include="mul", device=device) as inner:
        x * x + x
        raise ZeroDivisionError
    x * x + x
    assert (outer.served, inner.served) == ({ADD: 1}, {"aten::mul.Tensor": 1})


def test_blocks_may_end_in_any_order():
    x, blocks = torch.ones(3), [tilewright.torch.use(include="add", device="cpu") for _ in range(2)]
    reports = [block.__enter__() for block in blocks]
    for block in blocks:
        x + x
        block.__exit__(None, None, None)
    x + x
    assert [report.served for report in reports] == [{}, {ADD: 2}]


def test_switching_while_other_threads_compute():
    run_python(
        """
import concurrent.futures, time, torch, tilewright.torch

def work():
    x = torch.ones(3000)
    while not done:
        assert (x + 1)[0] == 2

done = False
with concurrent.futures.ThreadPoolExecutor() as pool:
    workers = [pool.submit(work) for _ in range(4)]
    for _ in range(60):
        with tilewright.torch.use(include="add", device="cpu"):
            time.sleep(0.01)
    done = True
for worker in workers:
    worker.result()
""",
        MALLOC_PERTURB_="165",
    )


@pytest.mark.parametrize(
    ("lists", "served"),
    [
        ({"include": ["add"]}, ["add.Tensor", "add.out", "add_.Tensor"]),
        ({"include": ["aten::add.Tensor", "trunc.default"]}, ["add.Tensor", "trunc"]),
        ({"include": [str(torch.ops.aten.trunc.default)]}, ["trunc"]),
        ({"include": ["add_"]}, ["add_.Tensor"]),
        ({"include": ["add"], "exclude": ["add.out"]}, ["add.Tensor", "add_.Tensor"]),
        ({"exclude": ["add"]}, ["mul.Tensor"]),
        ({"exclude": ["add", "mul"], "force": True}, ["trunc", "trunc_"]),
        ({"include": []}, []),
    ],
)
def test_the_lists(lists, served, device):
    x = torch.ones(3, device=device)
    with tilewright.torch.use(device=device, **lists) as report:
        torch.add(x + x, x.trunc() * x, out=x).add_(x).trunc_()
    assert sorted(report.served) == [f"aten::{name}" for name in served]
    assert x.tolist() == [6, 6, 6]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"include": ["gleu"]}, ValueError, "include names 'gleu', .* did you mean .*'gelu'"),
        ({"include": ["linear"]}, ValueError, "did you mean 'addmm' or 'mm'"),
        ({"exclude": ["aten::add.Tenser"]}, ValueError, "exclude names 'aten::add.Tenser'"),
        ({"include": [torch.add]}, TypeError, "include holds .* it must hold names"),
        ({"exclude": 3}, TypeError, "exclude is 3"),
        ({"device": "cuda:1"}, ValueError, "device is 'cuda:1'"),
        ({"force": "yes"}, TypeError, "force is 'yes'"),
    ],
)
def test_bad_settings_leave_the_takeover_as_it_was(keywords, error, message):
    x, report = torch.ones(3), tilewright.torch.enable(device="cpu")
    with pytest.raises(error, match=message) as caught:
        tilewright.torch.enable(**{"device": "cpu", **keywords})
    x + x
    assert isinstance(caught.value, tw.Error)
    assert report.served == {ADD: 1}


def test_without_a_gpu_the_error_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(tw.SetupError, match="device='cpu'"):
        tilewright.torch.enable()


def test_a_missing_compiler_is_found_at_once(monkeypatch):
    x, report = torch.ones(3), tilewright.torch.enable(device="cpu")
    with monkeypatch.context() as patch, pytest.raises(tw.SetupError, match="absent-compiler"):
        patch.setenv("CXX", "absent-compiler")
        tilewright.torch.enable(device="cpu")
    x + x
    assert report.served == {ADD: 1}


def test_missing_nvrtc_is_found_at_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(nvrtc, "_wheel", lambda: None)
    for name in ("version", "_bindings"):
        monkeypatch.setattr(nvrtc, name, getattr(nvrtc, name).__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(tw.SetupError, match="cannot load NVRTC"):
        tilewright.torch.enable()


def test_a_report_keeps_a_bounded_number_of_reasons(monkeypatch):
    monkeypatch.setattr(routes, "_quoted", set())
    x = torch.ones(3)
    with tilewright.torch.use(include="sum", device="cpu") as report:
        for axis in range(1, 400):
            with pytest.raises(IndexError):
                x.sum(axis)
    (reasons,) = report.declined.values()
    assert (len(reasons), sum(reasons.values())) == (257, 399)


def test_the_report(device):
    x, empty, waves = (torch.ones(n, dtype=dtype, device=device) for n, dtype in ((3, None), (0, None), (3, complex)))
    with tilewright.torch.use(include=["add", "mul"], device=device) as report:
        x + x, x + 1, x * x, empty + 1, waves + 1, waves + waves
    assert isinstance(report, tilewright.torch.Report)
    reasons = {"a tensor is empty": 1, "torch.complex128 is not supported": 2}
    assert (report.served, report.declined) == ({ADD: 2, "aten::mul.Tensor": 1}, {ADD: reasons})
    assert str(report).splitlines() == [
        "Operator          Served  Declined  Reason",
        "aten::add.Tensor       2         2  torch.complex128 is not supported",
        "                                 1  a tensor is empty",
        "aten::mul.Tensor       1         0",
        "Total                  3         3",
    ]


def test_the_log_names_each_call(device, caplog):
    x, empty = torch.ones(2, 3, device=device), torch.ones(0, device=device)
    with caplog.at_level(logging.DEBUG, "tilewright.torch"), tilewright.torch.use(exclude="copy_", device=device):
        torch.add(x.T, 1, alpha=2), empty * 1.25
    assert caplog.messages == [
        "aten::add.Tensor(float32[3, 2] strides (1, 3), 1, alpha=2): served",
        "aten::mul.Tensor(float32[0], 1.25): declined (a tensor is empty)",
    ]


def test_what_would_be_slower_is_served_only_by_force(device):
    x = torch.ones(8, 8, device=device)
    for force in (False, True, False):
        with tilewright.torch.use(include=["mm", "cat"], device=device, force=force) as report:
            assert torch.cat([x @ x, x]).sum() == 9 * 64
        assert (len(report.served), len(report.declined)) == ((2, 0) if force else (0, 2))
    assert all("faster" in reason for reasons in report.declined.values() for reason in reasons)


def test_a_change_of_options_reaches_a_takeover_in_force(device):
    x = torch.ones(3, device=device)
    with tilewright.torch.use(include="add", device=device) as report:
        x + x
        with options(use_tvm_ffi=False):
            x + x
        with tw.simulate():
            x + x
    assert (report.served, report.declined) == ({ADD: 2}, {ADD: {"options.use_tvm_ffi is off": 1}})


def test_the_private_allocator_gives_ordinary_tensors(device):
    x = allocator(torch.empty(0, device=device).device)((2, 3), (1, 2), torch.bfloat16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.bfloat16, device)
    assert x.resize_(100).untyped_storage().nbytes() == 200


def test_the_private_wrapped_number_promotes_as_a_number():
    with torch.inference_mode():
        number = wrapped_number(1234.5)
    assert (number.item(), number.dtype) == (1234.5, torch.float64)
    assert (torch.ones((), dtype=torch.float16) + number).dtype is torch.float16


def test_a_first_call_imports_no_compiler_of_pytorchs(device):
    run_python(f"""
import sys, torch, tilewright.torch
with tilewright.torch.use(device={device!r}, force=True) as report:
    x = torch.ones(8, 8, device={device!r})
    torch.cat([x @ x + 1.5, x.T]).to(torch.complex64) * 2
assert report.served and report.declined
assert not {{"torch._dynamo", "sympy"}} & sys.modules.keys()
""")
