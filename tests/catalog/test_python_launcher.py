"""The plain Python launcher gives what the native one does."""

import numpy
import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.runtime import native

from support.catalog import first_named
from support.matmuls import Kind, each_kernel, options, refused, run_python


@tw.kernel
def reverse(x: lang.Tensor, out: lang.Tensor, step: int):
    stage, i = lang.shared(x.dtype, (32,)), lang.thread_index()
    stage[i] = x[i]
    lang.sync_block()
    out[i * step] = stage[31 - i]


def reversed_copy(x, step=1):
    reverse.launch(x, out := torch.zeros_like(x), step, grid=1, block=32)
    return out


@each_kernel
def test_the_same_bits(kind, monkeypatch):
    x, w, bias = kind.normal(264, 136, seed=1), kind.normal(264, 136, seed=2), kind.normal(264, seed=3)
    pair = tw.elementwise(lambda a, b, scale: (a * scale + b, a > b))

    def results():
        return [
            tw.linear(x, w, bias, activation="gelu"),
            tw.matmul(x[:0], w.T),
            *pair(x, w, 0.3),
            tw.copy_(kind.out(136, 264), x.T),
            tw.fill_(kind.out(5, 7, layout="stepped"), 1.5)._base,
            reversed_copy(bias[:32]),
        ]

    expected = results()
    monkeypatch.setattr(native, "make_table", lambda: pytest.fail("the native launcher was used"))
    with options(use_tvm_ffi=False):
        assert all(torch.equal(*pair) for pair in zip(results(), expected, strict=True))


@pytest.mark.hopper
def test_a_kernel_with_clusters_and_tensor_maps():
    a, b = (Kind("cuda", torch.bfloat16).integers(512, 512) for _ in range(2))
    with options(use_tvm_ffi=False):
        assert torch.equal(tw.matmul(a, b, kernel=first_named("cluster2")), (a.float() @ b.float()).to(a))


def test_the_simulator_still_reports():
    with options(use_tvm_ffi=False), tw.simulate():
        assert reversed_copy(torch.arange(32.0)).tolist() == list(range(31, -1, -1))
        with pytest.raises(tw.SimulationError, match=r"out\[i \* step\]"):
            reversed_copy(torch.arange(32.0), step=4096)


def test_a_write_is_made_known_and_a_read_only_array_refused():
    x, frozen = torch.ones(4), numpy.ones(4)
    frozen.flags.writeable = False
    with options(use_tvm_ffi=False):
        assert tw.zero_(x)._version == 1
        with refused(ValueError, "read-only"):
            tw.zero_(frozen)


def test_tvm_ffi_is_not_imported():
    script = """
        import sys, numpy, tilewright as tw
        print(tw.fill_(numpy.zeros(2), 3.0).tolist(), "tvm_ffi" in sys.modules)
    """
    assert run_python(script, TILEWRIGHT_USE_TVM_FFI=0) == "[3.0, 3.0] False"
