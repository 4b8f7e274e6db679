"""Arrays of unknown libraries, which offer only DLPack or the CUDA array interface."""

import ctypes
import importlib.util
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.arrays import dlpack
from tilewright.arrays.dtypes import BY_NAME

from support.matmuls import (
    K,
    Kind,
    M,
    N,
    assert_equal,
    assert_untouched,
    assert_wrote,
    each_kernel,
    ref_matmul,
    refused,
)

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


class Edited(Exported):
    """A versioned export with some fields replaced. It reports `device`, and remembers what it was asked."""

    def __init__(self, array, device=(1, 0), **fields):
        self.array, self.device, self.fields = array, device, fields

    def __dlpack__(self, **keywords):
        self.asked, capsule = keywords, self.array.__dlpack__(max_version=(1, 0))
        managed = dlpack._Versioned.from_address(capsule_pointer(capsule, b"dltensor_versioned"))
        for name, value in ({"device_type": self.device[0]} | self.fields).items():
            setattr(managed if hasattr(managed, name) else managed.tensor, name, value)
        return capsule

    def __dlpack_device__(self):
        return self.device


def test_layouts_and_codes_are_those_of_dlpacks_header():
    include = Path(importlib.util.find_spec("tvm_ffi").origin).with_name("include")
    theirs = {"code": "dtype.code", "bits": "dtype.bits", "lanes": "dtype.lanes", "major": "version.major"}
    theirs |= {"device_type": "device.device_type", "device_id": "device.device_id", "minor": "version.minor"}
    theirs |= {"manager": "manager_ctx", "tensor": "dl_tensor"}
    facts = []
    for ours, struct in ((dlpack._Tensor, "DLTensor"), (dlpack._Versioned, "DLManagedTensorVersioned")):
        for name, _ in ours._fields_:
            field, member = getattr(ours, name), theirs.get(name, name)
            facts += [(f"offsetof({struct}, {member})", field.offset), (f"sizeof({struct}{{}}.{member})", field.size)]
    facts += zip(["kDLCPU", "kDLCUDAHost"], dlpack._HOST_TYPES, strict=True)
    facts += zip(["kDLCUDA", "kDLCUDAManaged"], dlpack._CUDA_TYPES, strict=True)
    facts += [("DLPACK_FLAG_BITMASK_READ_ONLY", dlpack._READ_ONLY), ("DLPACK_FLAG_BITMASK_IS_COPIED", dlpack._COPIED)]
    for name, dtype in BY_NAME.items():
        kind = name if name.startswith("float8") else name.rstrip("0123456789")
        facts.append((f"kDL{kind.capitalize().replace('Uint', 'UInt')}", dtype.dlpack_code))
    source = "#include <dlpack/dlpack.h>\n" + "".join(f"static_assert({a} == {b});\n" for a, b in facts)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", include, "-x", "c++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("device", "stream", "place", "given"),
    [
        ((1, 0), 0, "cpu", None),
        ((3, 0), 0, "cpu", None),
        ((2, 1), 0, "cuda:1", 1),
        ((2, 0), 2, "cuda:0", 2),
        ((13, 0), 4096, "cuda:0", 4096),
    ],
)
def test_the_producer_is_told_our_stream_and_never_zero(device, stream, place, given):
    x = Edited(np.ones(4), device)
    assert (str(dlpack.view_of(x, "x", stream).device), x.asked.get("stream")) == (place, given)


def test_a_later_minor_version_other_flags_and_any_strides_are_read():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for array in (x[::-1, ::-2], np.broadcast_to(x[0], (3, 4)), x[1, 1, ...], x[:0]):
        assert tw.sum(Edited(array, minor=99, flags=4)) == array.sum()
    assert tw.sum(Edited(x[:0], data=0)) == 0


@each_kernel
@pytest.mark.parametrize("wrap", [Exported, Unversioned, WithByteOffset])
def test_dlpack(kind, wrap):
    for _ in range(2):
        a, b, out = kind.integers(M, K), kind.integers(K, N), wrap(kind.out(M, N))
        assert tw.matmul(wrap(a), wrap(b), out=out) is out
        assert_wrote(out.array, ref_matmul(a, b))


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
        assert_equal(result, ref_matmul(a, b))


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
        (Edited(np.ones((8, 8), np.float32), major=2), ValueError, r"^b uses DLPack 2\."),
        (Edited(np.ones((8, 8), np.float32), lanes=4), TypeError, "^b has an unsupported dtype.*4 lanes"),
        (Edited(np.ones((8, 8), np.float32), device_type=2), ValueError, "^b says that it is on cpu, but exports"),
        (Edited(np.ones((8, 8), np.float32), data=0), ValueError, "^b has no memory"),
    ],
    ids=["gradient", "complex", "ROCm", "no device", "no capsule", "bare capsule", "2.0", "lanes", "moved", "null"],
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
        assert_wrote(out, ref_matmul(a, b))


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
def test_the_driver_lends_a_workspace_where_no_library_can():
    kind = Kind("cuda", torch.float16)
    a, b, out = kind.integers(16, 16384), kind.integers(16384, 64), kind.out(16, 64)
    args = tw.GemmArguments(interface_of(a), interface_of(b), interface_of(out))
    split = next(kernel for kernel in tw.find_kernels(args) if kernel.workspace_bytes(args))
    for run in [lambda: split.run(args), lambda: tw.matmul(*map(interface_of, (a, b)), out=interface_of(out))] * 2:
        out.fill_(torch.nan)
        run()
        assert_wrote(out, ref_matmul(a, b))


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
