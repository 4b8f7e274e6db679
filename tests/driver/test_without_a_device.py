import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from tilewright import driver
from tilewright.base.errors import ArgumentError, ArgumentTypeError, Error, SetupError
from tilewright.driver import api, nvrtc
from tilewright.driver.errors import raise_for
from tilewright.driver.stream import handle_of


def test_a_missing_driver_counts_no_devices_and_says_what_to_install(monkeypatch):
    monkeypatch.setattr(api, "_LIBRARY", "libtilewright-absent.so.1")
    for name in ("library", "_bindings", "cuda", "device_count"):
        monkeypatch.setattr(api, name, getattr(api, name).__wrapped__)
    assert api.device_count() == 0
    for use in (driver.version, driver.Device.current, driver.Stream, lambda: driver.Buffer(8)):
        with pytest.raises(SetupError, match="install NVIDIA's driver"):
            use()


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        (1, driver.DriverError, "cuThing failed with CUDA_ERROR_INVALID_VALUE"),
        (2, driver.OutOfMemoryError, "CUDA_ERROR_OUT_OF_MEMORY"),
        (700, driver.KernelFaultError, "CUDA_ERROR_ILLEGAL_ADDRESS.*a kernel faulted"),
        (12345, driver.DriverError, "CUDA error 12345"),
    ],
)
def test_result_codes_become_typed_errors(code, kind, words):
    raise_for(0, "cuThing")
    with pytest.raises(kind, match=words) as caught:
        raise_for(code, "cuThing")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code) == (kind, code)
    assert isinstance(copy, Error)
    assert isinstance(copy, RuntimeError)


@pytest.mark.parametrize(
    "stream",
    [
        77,
        np.uint64(77),
        SimpleNamespace(__cuda_stream__=lambda: (0, 77)),
        SimpleNamespace(__cuda_stream__=(0, 77)),
        SimpleNamespace(cuda_stream=77),
        SimpleNamespace(ptr=77),
    ],
)
def test_every_kind_of_stream_gives_its_handle(stream):
    assert handle_of(stream) == 77


@pytest.mark.parametrize(
    "stream",
    [
        "default",
        None,
        True,
        1.0,
        np.zeros(3, int),
        SimpleNamespace(__cuda_stream__=(1, 77)),
        SimpleNamespace(__cuda_stream__=lambda: 77),
        type("Event", (), {"ptr": 77, "__module__": "cupy.cuda.stream"})(),
    ],
)
def test_what_is_not_a_stream_is_refused(stream):
    with pytest.raises(ArgumentTypeError, match="stream"):
        handle_of(stream)


def test_bad_arguments_are_refused_before_the_driver_is_needed():
    cubin = nvrtc.compile_source('extern "C" __global__ void f() {}', "f.cu", ["-arch=sm_90a"]).cubin
    for use, words in [
        (lambda: handle_of(-1), "handle is -1"),
        (lambda: driver.Device(-1), "ordinal is -1"),
        (lambda: driver.Device("cuda:0"), "must be an integer"),
        (lambda: driver.Stream("cuda:0"), "device is 'cuda:0'"),
        (lambda: driver.Buffer(-1), "nbytes is -1"),
        (lambda: driver.Buffer(8, kind="shared"), "kind is 'shared'"),
        (lambda: driver.Module(b""), "image is empty"),
        (lambda: driver.Module(7), "image is a int"),
        (lambda: driver.Module("__global__ void f() {}"), "use Module.from_source"),
        (lambda: driver.Module(cubin[:-1]), "cut short"),
        (lambda: driver.Module(cubin[:10]), "cut short"),
        (lambda: driver.Module(cubin, "cuda:0"), "device is 'cuda:0'"),
    ]:
        with pytest.raises((ArgumentError, ArgumentTypeError), match=words):
            use()
