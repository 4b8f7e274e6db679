"""What importing costs, and what a machine that lacks something is told."""

import gc
import importlib
import shutil
import struct
import sys
import weakref

import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays.dtypes import float32
from tilewright.arrays.view import HOST, View
from tilewright.driver import nvrtc
from tilewright.runtime import native
from tilewright.runtime.call import pack
from tilewright.targets.cuda import cuda_target
from tilewright.targets.target import Source

from support.matmuls import GUARD, refused, run_python, unseen_identity


def test_importing_loads_no_array_library_and_starts_nothing(tmp_path):
    script = """
        import os, sys, tilewright
        print([name for name in ("torch", "jax", "cupy", "cuda.bindings.driver") if name in sys.modules])
        print(len(os.listdir("/proc/self/task")), "libcuda.so" in open("/proc/self/maps").read())
    """
    assert run_python(script, TILEWRIGHT_CACHE_DIR=tmp_path / "cache").splitlines() == ["[]", "1 False"]
    assert not (tmp_path / "cache").exists()


def test_a_numpy_call_imports_no_pytorch_and_pytorch_works_afterwards(device):
    script = """
        import sys, numpy, tilewright as tw
        a = numpy.ones((8, 8), "f")
        print(tw.matmul(a, a)[0, 0], "torch" in sys.modules, "libcuda.so" in open("/proc/self/maps").read())

        import contextlib, torch
        on_gpu = sys.argv[1] == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            a = torch.ones(8, 8, dtype=torch.bfloat16, device=sys.argv[1])
            for value in (1, 2, 3):
                if on_gpu:
                    torch.cuda._sleep(100_000_000)
                print(tw.matmul(a.fill_(value), a)[0, 0].item())
    """
    assert run_python(script, device).splitlines() == ["8.0 False False", "8.0", "32.0", "72.0"]


def test_tvm_ffi_knows_pytorch_although_we_were_called_first():
    script = """
        import os, sys, numpy, tilewright as tw
        before = dict(os.environ), list(sys.meta_path)
        x = numpy.zeros(4, "f")
        print([tw.fill_(x, value)[0].item() for value in (1.5, 2.5, 3, True)], "tvm_ffi" in sys.modules)
        print(before == (dict(os.environ), sys.meta_path))

        import ml_dtypes, torch, tvm_ffi
        print(tvm_ffi.convert(torch.float16), tvm_ffi.convert(numpy.dtype(ml_dtypes.bfloat16)))
        print(tw.fill_(torch.zeros(4), 4.5)[0].item(), tw.fill_(x, 5.5)[0])
    """
    assert run_python(script).splitlines() == ["[1.5, 2.5, 3.0, 1.0] False", "True", "float16 bfloat16", "4.5 5.5"]


def test_a_table_behind_the_c_abi_keeps_its_outcomes_as_long_as_it_lives(monkeypatch):
    monkeypatch.setattr(native, "_would_import_pytorch", lambda: True)
    (run, add), array = native.make_table(), pack(View(1 << 44, (3, 8), (8, 1), float32, HOST))
    outcome = weakref.ref(stored := type("Outcome", (), {})())
    assert struct.unpack("9q", run(None, array, 2))[-5:] == (2, 3, 8, 8, 1)  # a miss gives the rank, shape and strides
    assert add(b"", stored, None, array, 2) is stored
    del stored
    assert run(None, array, -7) is outcome() is not None
    assert [type(run(None, array, x)) for x in (2.0, True, None, "unreadable")] == [bytes, bytes, bytes, type(None)]
    with pytest.raises(TypeError, match="cannot read one of the values"):
        add(b"", None, None, "unreadable")
    del run, add
    gc.collect()
    assert outcome() is None


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_or_broken_compiler(monkeypatch, compiler):
    a, out, epilogue = np.ones((8, 8), np.float32), np.full((8, 8), GUARD, np.float32), unseen_identity()
    with monkeypatch.context() as patch, refused(RuntimeError, f"'{compiler}'.*install g\\+\\+"):
        patch.setenv("CXX", compiler)
        tw.matmul(a, a, out=out, epilogue=epilogue)
    assert (out == GUARD).all()
    assert (tw.matmul(a, a, out=out, epilogue=epilogue) == 8).all()


def test_no_shell_sees_the_compilers_name(monkeypatch, tmp_path):
    a, compiler = np.ones((8, 8), np.float32), tmp_path / "my $(touch seen); c++"
    compiler.symlink_to(next(filter(None, map(shutil.which, ("c++", "g++", "clang++")))))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", str(compiler))
    assert (tw.matmul(a, a, epilogue=unseen_identity()) == 8).all()
    assert [path.name for path in tmp_path.iterdir()] == [compiler.name]
    monkeypatch.setenv("CXX", "'c++")
    with refused(RuntimeError, "the CXX variable is .*no command"):
        tw.matmul(a, a, epilogue=unseen_identity())


def test_a_missing_launcher(monkeypatch):
    a = np.ones((8, 8), np.float32)
    importlib.import_module("torch")
    monkeypatch.setattr(native, "module", native.module.__wrapped__)
    monkeypatch.setattr(native, "_LIBRARY", "libabsent.so")
    with refused(RuntimeError, "has not been built; install Tilewright with pip"):
        tw.matmul(a, a, epilogue=unseen_identity())
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    with refused(RuntimeError, "pip install apache-tvm-ffi"):
        tw.matmul(a, a, epilogue=unseen_identity())


def test_missing_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "_bindings", nvrtc._bindings.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with refused(RuntimeError, "cannot load NVRTC.*pip install 'cuda-bindings\\[all\\]'"):
        cuda_target((9, 0)).build(Source('extern "C" __global__ void f() {}', "f", False))


def test_a_missing_driver():
    """The array only claims to be on a GPU. Its memory is never read."""
    script = """
        import types, tilewright as tw
        tw.driver.api._LIBRARY = "libabsent.so"
        interface = {"version": 3, "data": (4096, False), "shape": (8, 8), "typestr": "<f4"}
        a = types.SimpleNamespace(__cuda_array_interface__=interface)
        try:
            tw.matmul(a, a)
        except tw.Error as error:
            print(error)
    """
    assert "install NVIDIA's driver" in run_python(script)


def test_a_host_call_does_not_ask_pytorch_for_a_gpu():
    """`torch.cuda.is_available()` starts the driver, after which a forked child cannot use it."""
    script = """
        import torch, tilewright as tw
        asked = []
        torch.cuda.is_available = lambda: asked.append(True)
        print(tw.matmul(torch.ones(8, 8), torch.ones(8, 8))[0, 0].item(), asked)
    """
    assert run_python(script) == "8.0 []"
