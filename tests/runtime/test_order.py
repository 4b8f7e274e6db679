"""A launch is ordered with the caller's own work: in its context, on its stream, and after the kernel before it."""

import contextlib

import pytest
import torch

import tilewright as tw
from tilewright import driver, lang

from support.matmuls import run_python

LONG = 100_000_000  # cycles


@contextlib.contextmanager
def green_context():
    context = torch.cuda.green_contexts.GreenContext.create(16, 0)
    context.set_context()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        context.pop_context()


@pytest.mark.hopper
@pytest.mark.parametrize("native", [True, False])
def test_work_joins_the_default_stream_of_a_green_context(native, monkeypatch):
    monkeypatch.setattr(tw.options, "use_tvm_ffi", native)
    x, y = torch.zeros(2, 2048, 2048, dtype=torch.bfloat16, device="cuda")
    with green_context():
        current = int(driver.api.call("cuCtxGetCurrent"))
        for value in (1, 2, 3):
            torch.cuda._sleep(LONG)
            x.fill_(value)
            assert (tw.copy_(y, x) == value).all()
            assert (tw.matmul(x, y.T, out_dtype="float32") == 2048 * value**2).all()
            assert (tw.softmax(x.view(32, -1)) == 2**-17).all()
        assert int(driver.api.call("cuCtxGetCurrent")) == current != driver.Device(0).context


@pytest.mark.gpu
def test_work_joins_a_context_that_the_program_made():
    script = """
        import torch, tilewright as tw
        from cuda.bindings import driver
        x, y = torch.zeros(2, 1024, device="cuda")
        tw.copy_(y, x)
        torch.cuda.synchronize()
        _, context = driver.cuCtxCreate(*[None] * (tw.driver.api.bindings_major() > 12), 0, 0)
        for value in (1, 2):
            torch.cuda._sleep(100_000_000)
            print(tw.copy_(y, x.fill_(value))[0].item(), int(driver.cuCtxGetCurrent()[1]) == int(context))
    """
    assert run_python(script).splitlines() == ["1.0 True", "2.0 True"]


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["jax.numpy", "cupy"])
def test_per_thread_default_streams(library):
    pytest.importorskip(library)
    script = f"""
        import {library} as library, tilewright as tw
        for value in (1, 2, 3):
            a = library.full((8192, 8192), value, "float32")
            print(tw.matmul(a, a)[-1, -1].item() / value**2)
    """
    switches = {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1", "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    assert run_python(script, **switches).split() == ["8192.0"] * 3


@tw.kernel
def read_before_waiting(x: lang.Tensor, seen: lang.Tensor) -> None:
    value = x[x.shape[0] - 1, x.shape[1] - 1]
    lang.wait_for_previous_kernel()
    seen[0] = value


BETWEEN = {
    "fill": lambda z: tw.fill_(z, 1.0),
    "transposed copy": lambda z: tw.copy_(torch.empty_like(z), z.T),
    "softmax": tw.softmax,
    "quantize": lambda z: tw.quantize(z, tw.QuantFormat("int8", block=(1, 64))),
    "matmul": lambda z: tw.matmul(z, z),
}


@pytest.mark.hopper
@pytest.mark.parametrize("between", BETWEEN)
def test_a_dependent_launch_overlaps_only_the_kernel_before_it(between):
    """The matmul has one tile and a long K, so it leaves room for the later kernels to start beside it."""
    a, x = (torch.ones(64, k, dtype=torch.bfloat16, device="cuda") for k in (1 << 18, 64))
    other, seen = torch.ones(64, 64, device="cuda"), torch.zeros(1, dtype=torch.bfloat16, device="cuda")
    arguments = tw.GemmArguments(a, a.T, x)
    slow = next(k for k in tw.find_kernels(arguments) if not k.workspace_bytes(arguments))
    for _ in range(4):
        x.zero_()
        torch.cuda._sleep(LONG)
        slow.run(arguments)
        BETWEEN[between](other)
        read_before_waiting.launch(x, seen, grid=1, block=1)
        assert seen.item() == 1 << 18
