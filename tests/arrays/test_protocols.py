"""Arrays of unknown libraries, which offer only DLPack or the CUDA array interface."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilewright as tw

from support.products import K, Kind, M, N, assert_equal, assert_untouched, assert_wrote, each_kernel, product, refused

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Unversioned(Exported):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class WithByteOffset(Exported):
    """Moves 48 bytes of the address into `byte_offset`, and leaves the strides out."""

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__(stream=stream)
        words = (ctypes.c_uint64 * 6).from_address(capsule_pointer(capsule, b"dltensor"))
        words[0], words[4], words[5] = words[0] - 48, 0, words[5] + 48
        return capsule


@each_kernel
@pytest.mark.parametrize("wrap", [Exported, Unversioned, WithByteOffset])
def test_dlpack(kind, wrap):
    for _ in range(2):
        a, b, out = kind.integers(M, K), kind.integers(K, N), wrap(kind.out(M, N))
        assert tw.matmul(wrap(a), wrap(b), out=out) is out
        assert_wrote(out.array, product(a, b))


def test_byte_offset_and_a_numpy_result():
    numbers = WithByteOffset(np.arange(32, dtype=np.float32)[12:16])
    result = tw.matmul(numbers, Exported(np.ones(4, np.float32)))
    assert type(result) is np.ndarray
    assert result == 54


def test_a_known_library_beside_them_gets_the_result(device):
    a, b = Kind(device).integers(M, K), Kind(device).integers(K, N)
    for first, second in [(Exported(a), b), (a, Exported(b))] * 2:
        result = tw.matmul(first, second)
        assert (type(result), result.device) == (torch.Tensor, a.device)
        assert_equal(result, product(a, b))


def test_the_export_is_released():
    a = np.ones((8, 8), np.float32)
    alive = weakref.ref(a)
    assert (tw.matmul(Exported(a), Unversioned(a)) == 8).all()
    del a
    assert alive() is None


def test_a_read_only_or_copied_export_is_refused_as_out():
    class Copying(Exported):
        def __dlpack__(self, **keywords):
            return self.array.__dlpack__(**keywords, copy=True)

    a, frozen = np.ones((8, 8), np.float32), np.zeros((8, 8), np.float32)
    frozen.flags.writeable = False
    assert (tw.matmul(a, a, out=Exported(frozen.copy())).array == 8).all()
    for out in (Exported(frozen), Copying(frozen.copy())):
        with refused(ValueError, "^out is read-only"):
            tw.matmul(a, a, out=out)
        assert not out.array.any()


@pytest.mark.parametrize(
    ("b", "builtin", "words"),
    [
        (Exported(torch.ones(8, 8, requires_grad=True)), ValueError, "^b cannot be shared through DLPack"),
        (Exported(np.ones((8, 8), np.complex64)), TypeError, "^b has an unsupported dtype"),
        (SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0)), ValueError, "^b is on DLPack device"),
        (SimpleNamespace(__dlpack__=None), TypeError, "^b .*no __dlpack_device__"),
        (SimpleNamespace(__dlpack__=lambda: 3, __dlpack_device__=lambda: (1, 0)), TypeError, "^b.*must give a capsule"),
        (np.ones((8, 8)).__dlpack__(), TypeError, "^b is of type PyCapsule"),
    ],
    ids=["gradient", "complex", "ROCm", "no device", "no capsule", "bare capsule"],
)
def test_bad_exports(b, builtin, words):
    out = Kind("cpu").out(8, 8)
    with refused(builtin, words):
        tw.matmul(torch.ones(8, 8), b, out=out)
    assert_untouched(out)


def interface_of(tensor, **changes):
    return SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__ | {"version": 3} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_the_cuda_array_interface(dtype, layout):
    kind = Kind("cuda", dtype)
    for _ in range(2):
        a, b, out = kind.integers(M, K), kind.integers(K, N, layout=layout), kind.out(M, N, layout=layout)
        tw.matmul(interface_of(a), interface_of(b), out=interface_of(out))
        assert_wrote(out, product(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_the_producers_stream_is_waited_for(protocol):
    kind, side = Kind("cuda"), torch.cuda.Stream()
    a, b, out = kind.ones(M, K), kind.ones(K, N), kind.out(M, N)
    torch.cuda.synchronize()
    wrap = Exported if protocol == "dlpack" else lambda x: interface_of(x, stream=side.cuda_stream)
    with torch.cuda.stream(side):
        for value in (2, 3, 4):
            torch.cuda._sleep(100_000_000)
            a.fill_(value)
            tw.matmul(wrap(a), wrap(b), out=wrap(out))
            assert_wrote(out, torch.full((M, N), value * K))


@pytest.mark.gpu
def test_bad_cuda_array_interfaces():
    a, out, host = Kind("cuda").ones(8, 8), Kind("cuda").out(8, 8), np.ones((8, 8), np.float32)
    with refused(ValueError, "pass out="):
        tw.matmul(interface_of(a), interface_of(a))
    with refused(ValueError, "^out is read-only"):
        tw.matmul(a, a, out=interface_of(out, data=(out.data_ptr(), True)))
    with refused(TypeError, "^b has a mask"):
        tw.matmul(a, interface_of(a, mask=interface_of(a)), out=out)
    with refused(ValueError, "^b has a CUDA array interface, but .*not in device"):
        tw.matmul(a, interface_of(a, data=(host.ctypes.data, False)), out=out)
    assert_untouched(out)
