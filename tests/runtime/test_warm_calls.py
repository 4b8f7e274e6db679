"""A remembered plan is used only where it is right, and keeps nothing of the caller's alive."""

import gc
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm
from tilewright.kernels.gemm.configs.dense import BuiltinGemm
from tilewright.runtime.dispatch import Dispatcher

from support.matmuls import (
    K,
    Kind,
    M,
    N,
    assert_equal,
    each_kernel,
    exact,
    options,
    ref_matmul,
    refused,
    unseen_identity,
)


@each_kernel
def test_a_repeated_call_on_other_tensors_is_not_planned_again(kind, monkeypatch):
    def check():
        x, w, bias = kind.integers(M, K), kind.integers(N, K), kind.integers(N)
        for out in (None, kind.out(M, N)):
            result = tw.matmul(x, w.T, epilogue=lambda acc, bias: acc + bias, epilogue_args=(bias,), out=out)
            assert_equal(result, ref_matmul(x, w.T) + exact(bias))

    check()
    monkeypatch.setattr(Dispatcher, "cold", lambda *_: pytest.fail("the call took the cold path"))
    check()


@each_kernel
def test_one_array_twice_and_then_two_arrays(kind):
    a, b, both = kind.integers(K, K), kind.integers(K, K), kind.integers(2 * K, K)
    pairs = [(a, a), (a, b), (b, a), (b, b), (both[:K], both[8 : K + 8]), (both[16 : K + 16], both[:K])]
    for order in (pairs, pairs[::-1]):
        epilogue = unseen_identity()
        for first, second in order * 2:
            assert_equal(tw.matmul(first, second, epilogue=epilogue), ref_matmul(first, second))


@pytest.mark.parametrize("given_first", [False, True])
def test_a_new_result_and_a_given_one_of_its_layout_share_a_plan(device, given_first):
    a, epilogue = Kind(device).integers(16, 16), unseen_identity()
    for given in (given_first, not given_first) * 2:
        out = tw.matmul(a, a, out=torch.empty_like(a) if given else None, epilogue=epilogue)
        assert out._version == given
        assert_equal(out, ref_matmul(a, a))


def test_settings_never_share_a_plan(device):
    a, b = Kind(device).integers(16, 16), Kind(device).integers(16, 16)
    for _ in range(2):
        assert_equal(tw.matmul(a, b), ref_matmul(a, b))
        assert_equal(tw.linear(a, b), ref_matmul(a, b.T))
        assert_equal(tw.matmul(a, b, activation="relu"), ref_matmul(a, b).relu())
        assert tw.matmul(a, b, out_dtype=torch.float64).dtype == torch.float64


def test_dtypes_of_one_width_and_libraries_never_share_a_plan():
    a, b = Kind("cpu").integers(M, K), Kind("cpu").integers(K, N)
    for _ in range(2):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            assert_equal(tw.matmul(a.to(dtype), b.to(dtype)), ref_matmul(a, b))
        assert type(tw.matmul(a.numpy(), b.numpy())) is np.ndarray


@each_kernel
def test_every_number_of_rows_shares_a_few_kernels(kind, tmp_path):
    a, b = kind.integers(600, 64), kind.integers(64, 64)
    expected = ref_matmul(a, b).to(kind.device, kind.dtype)

    def sweep(epilogue):
        for m in range(1, 601):
            assert torch.equal(tw.matmul(a[:m], b, epilogue=epilogue), expected[:m]), m

    with options(cache_dir=tmp_path):
        sweep(unseen_identity())
        assert 1 <= len(list(tmp_path.rglob("*.bin"))) <= 6
        with options(on_compile="error"):
            sweep(unseen_identity())


def test_more_layouts_than_the_table_holds():
    a, b, epilogue = Kind("cpu").integers(70, 16), Kind("cpu").integers(16, 70, layout="pitched"), unseen_identity()
    expected = ref_matmul(a, b).float()
    for m in (*range(1, 70, 2), 1):
        for n in range(1, 71):
            assert torch.equal(tw.matmul(a[:m], b[:, :n], epilogue=epilogue), expected[:m, :n])


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@each_kernel
def test_arrays_are_freed_at_once(kind, no_collector):
    epilogue = unseen_identity()
    for _ in ("cold", "warm"):
        arrays = [kind.ones(M, K), kind.ones(N, K), kind.ones(N), kind.ones(M, N)]
        tw.linear(*arrays[:3], out=arrays[3], epilogue=epilogue)
        arrays.append(tw.linear(*arrays[:3], epilogue=epilogue))
        alive = [weakref.ref(x) for array in arrays for x in (array, array.untyped_storage())]
        del arrays
        assert all(ref() is None for ref in alive)


def test_numpy_arrays_are_freed_at_once(no_collector):
    a = np.ones((8, 8), np.float32)
    alive = [weakref.ref(a), weakref.ref(tw.matmul(a, a, epilogue=unseen_identity()))]
    del a
    assert all(ref() is None for ref in alive)


def test_a_layer_whose_method_is_the_epilogue_is_freed():
    class Layer:
        def __init__(self):
            self.weight, self.scale = torch.ones(8, 16), 2

        def finish(self, acc):
            return acc * self.scale

    layer = Layer()
    assert (tw.linear(torch.ones(8, 16), layer.weight, epilogue=layer.finish) == 32).all()
    alive = weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert alive() is None


def test_a_kernel_that_took_one_column_still_refuses_a_transposed_operand():
    kind = Kind("cpu", torch.float32)
    kernel = tw.find_kernels(tw.GemmArguments(kind.integers(64, 32), kind.integers(32, 64), torch.empty(64, 64)))[0]
    for m in (64, 128):
        a, b = torch.ones(m, 1), torch.ones(1, 64)
        assert (tw.matmul(a, b, kernel=kernel) == 1).all()
    with refused(ValueError, "a has stride 64 on axis 1"):
        tw.matmul(torch.ones(32, 64).T, torch.ones(32, 64), kernel=kernel)


def test_an_output_that_is_contiguous_along_a_batch_axis_after_an_aligned_matmul():
    kind, store = Kind("cpu", torch.float32), gemm.DirectStore(aligned=True)
    loader, tile = gemm.SyncStrided(aligned=False), gemm.RegisterTile((1, 1))
    composition = gemm.Composition((16, 16, 16), loader, loader, gemm.SingleStage(), tile, store=store)

    class Aligned(BuiltinGemm):
        @classmethod
        def generate_kernels(cls, args):
            yield cls(args, composition, "aligned", True)

        def cost(self, args):
            return 0.0

    tw.catalog.register(Aligned)
    try:
        for m in (32, 16):
            a, b = torch.ones(8, m, 16), torch.ones(8, 16, 16)
            assert (tw.matmul(a, b.mT) == 16).all()
        a, vector, out = kind.integers(128, 16).contiguous().view(8, 16, 16), torch.ones(16), torch.zeros(144, 8)
        tw.matmul(a, vector, out=out[:16].T)
    finally:
        tw.catalog.unregister(Aligned)
    assert_equal(out[:16].T, ref_matmul(a, vector))
    assert not out[16:].any()


def test_a_warm_fill_with_a_whole_float_lets_no_fraction_into_integers(device):
    x = torch.zeros(8, dtype=torch.int32, device=device)
    for write in (tw.fill_, tw.copy_) * 2:
        assert write(x, 3.0).tolist() == [3] * 8
        with refused(ValueError, "is 0.5, which does not fit in int32"):
            write(x, 0.5)


def test_one_input_too_many_is_refused_after_a_warm_call(device):
    a = Kind(device).integers(16, 16)
    for _ in range(2):
        assert_equal(tw.matmul(a, a), ref_matmul(a, a))
        with refused(ValueError, "epilogue_args"):
            tw.matmul(a, a, epilogue_args=(a,))
