"""What needs two GPUs, or a view of the driver's side of a call. `test_fake_driver.py` runs this file."""

import ctypes
import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tilewright import driver, tma
from tilewright.arrays.dtypes import float16
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.arrays.view import Device, View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import api, pointers
from tilewright.tma.encode import encode
from tilewright.tma.spec import MapSpec

FAKE = ctypes.CDLL("libcuda.so.1")
LIVE = ctypes.c_int.in_dll(FAKE, "live")
LAUNCH = (ctypes.c_uint64 * 11).in_dll(FAKE, "last_launch")
ARGUMENTS = (ctypes.c_char * 144).in_dll(FAKE, "last_arguments")
PTX = ".version 8.0"
NO_MAP = bytes(128)


@pytest.fixture(autouse=True)
def no_context():
    api.call("cuCtxSetCurrent", 0)


def kernel_on(ordinal):
    return driver.Module(PTX, ordinal).function("kernel")


def array_on(ordinal, shape=(8, 64), kind="device"):
    memory = driver.Buffer(int(np.prod(shape)) * 2, ordinal, kind=kind)
    interface = {"version": 3, "data": (memory.address, False), "shape": shape, "typestr": "<f2"}
    return SimpleNamespace(__cuda_array_interface__=interface, memory=memory)


def decoded(data):
    values = struct.unpack_from("<5Q5I11h13B", data)
    spans = {"strides": (1, 5), "sizes": (5, 10), "box": (10, 15), "lower": (15, 18), "upper": (18, 21)}
    spans |= {"steps": (21, 26), "choices": (26, 33)}
    return SimpleNamespace(address=values[0], context=values[33], **{k: values[a:b] for k, (a, b) in spans.items()})


def test_devices():
    device = driver.Device(1)
    assert device is driver.Device(np.int64(1))
    assert (driver.device_count(), driver.version()) == (2, (13, 0))
    assert (device.name, device.compute_capability, device.multiprocessors) == ("Fake 1", (9, 0), 132)
    assert (device.shared_memory_per_block, device.l2_bytes, device.attribute("warp_size")) == (232448, 50 << 20, 32)
    assert (device.total_memory, device.free_memory) == (80 << 30, 70 << 30)
    memory = driver.Buffer(64, 1)
    assert driver.Device.of_address(memory.address + 8) is device
    assert driver.Device.current().ordinal == 0
    api.call("cuCtxSetCurrent", device.context)
    assert driver.Device.current() is device
    with pytest.raises(ArgumentError, match="no cuda:2"):
        driver.Device(2)
    with pytest.raises(ArgumentError, match="no device attribute 'color'"):
        device.attribute("color")
    with pytest.raises(ArgumentError, match="not in device, pinned or managed memory"):
        driver.Device.of_address(np.zeros(4).ctypes.data)


@pytest.mark.parametrize("previous", [0, 1, 2])
def test_work_runs_in_its_own_context_and_restores_the_previous(previous):
    def work():
        api.call("cuCtxSetCurrent", previous)
        stream, x = driver.Stream(1), array_on(1)
        kernel_on(1).launch(x, 1, 1.0, tma.tensor_map(x, (8, 64)), grid=1, block=1, stream=stream)
        stream.synchronize()
        stream.device.synchronize()
        with pytest.raises(driver.OutOfMemoryError, match="cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"):
            driver.Buffer(1 << 50, 1)
        return int(api.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == previous
    assert decoded(ARGUMENTS.raw[16:]).context == driver.Device(1).context


def test_a_launch_passes_its_shape_and_arguments():
    kernel, stream, memory = kernel_on(0), driver.Stream(0), driver.Buffer(64, 0)
    sizes = {"grid": (4, 6), "block": (32, 2, 3), "cluster": (2, 3), "shared_bytes": 100_000}
    kernel.launch(memory, -7, 1.5, bytes(range(128)), stream=stream, **sizes)
    assert list(LAUNCH) == [4, 6, 1, 32, 2, 3, 100_000, stream.handle, 2, 3, 1]
    assert ARGUMENTS.raw == struct.pack("<Qif", memory.address, -7, 1.5) + bytes(range(128))
    assert kernel.max_dynamic_shared_bytes == 100_000

    kernel.launch(None, np.uint32(9), ctypes.c_float(2), NO_MAP, grid=1, block=1, shared_bytes=16)
    assert list(LAUNCH) == [1, 1, 1, 1, 1, 1, 16, 1, 0, 0, 0]
    assert ARGUMENTS.raw[:16] == struct.pack("<Qif", 0, 9, 2)
    assert kernel.max_dynamic_shared_bytes == 100_000

    assert kernel.max_active_clusters(384, 2, 200_000) == 66
    assert list(LAUNCH) == [2, 1, 1, 384, 1, 1, 200_000, 0, 2, 1, 1]
    assert kernel.max_active_blocks((64, 2)) == 16


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((0, 1, 1.0), {}, "takes 4 arguments, but was given 3"),
        ((0, 2**32, 1.0, NO_MAP), {}, "argument 1 of kernel is 4294967296, which does not fit"),
        ((0, 1, 1e300, NO_MAP), {}, "too large for float32"),
        ((0, 1, np.float64(1), NO_MAP), {}, "takes 8 bytes, but the parameter has 4"),
        ((0, 1, 1.0, 0), {}, "argument 3 of kernel is an int"),
        (("x", 1, 1.0, NO_MAP), {}, "argument 0 of kernel is a str"),
        ((np.zeros(4), 1, 1.0, NO_MAP), {}, "ordinary host memory"),
        (None, {"grid": 0}, "grid.x is 0"),
        (None, {"grid": (1, 65536)}, "grid.y is 65536"),
        (None, {"block": (1, 1, 1, 1)}, "one to three sizes"),
        (None, {"block": 1024}, "allows at most 512"),
        (None, {"grid": 3, "cluster": 2}, "not a whole number of clusters"),
        (None, {"grid": 16, "cluster": 16}, "non_portable_cluster_allowed"),
        (None, {"shared_bytes": 232448}, "on top of 1024 static"),
        (None, {"shared_bytes": -1}, "shared_bytes is -1"),
    ],
)
def test_a_bad_launch_is_refused(arguments, keywords, words):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=words):
        kernel_on(0).launch(*(arguments or (0, 1, 1.0, NO_MAP)), **{"grid": 1, "block": 1, **keywords})


def test_another_device_or_context_is_refused():
    kernel, far = kernel_on(0), array_on(1)
    with pytest.raises(ArgumentError, match="argument 0 of kernel is on cuda:1, but the kernel is on cuda:0"):
        kernel.launch(far, 1, 1.0, NO_MAP, grid=1, block=1)
    with pytest.raises(ArgumentError, match="array behind argument 3 of kernel is on cuda:1"):
        kernel.launch(0, 1, 1.0, tma.tensor_map(far, (8, 64)), grid=1, block=1)
    with pytest.raises(ArgumentError, match="stream is on cuda:1"):
        kernel.launch(0, 1, 1.0, NO_MAP, grid=1, block=1, stream=driver.Stream(1))

    api.call("cuCtxSetCurrent", 3)  # a second context of device 0
    foreign = tma.tensor_map(View(int(api.call("cuMemAlloc", 128)), (64,), (1,), float16, Device("cuda", 0)), (64,))
    assert (foreign.device, foreign.context) == (driver.Device(0), 3)
    kernel.launch(0, 1, 1.0, foreign, grid=1, block=1)
    api.call("cuCtxSetCurrent", 1)
    with pytest.raises(ArgumentError, match="belongs to context 0x3"):
        kernel.launch(0, 1, 1.0, foreign, grid=1, block=1)


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_pinned_and_managed_memory_suit_any_device(kind):
    memory = driver.Buffer(1024, 1, kind=kind)
    assert pointers.locate(memory.address).kind == kind
    for x in (np.asarray(memory).view(np.float16).reshape(8, 64), array_on(1, kind=kind)):
        kernel_on(0).launch(x, 1, 1.0, tma.tensor_map(x, (8, 64)), grid=1, block=1)
        assert decoded(ARGUMENTS.raw[16:]).context == driver.Device(0).context
        descriptor = tma.tensor_map(array_on(0), (8, 64))
        descriptor.replace_address(x)
        assert decoded(bytes(descriptor)).address == struct.unpack_from("<Q", ARGUMENTS.raw)[0]


def test_replace_address_refuses_another_device():
    descriptor = tma.tensor_map(array_on(0), (8, 64))
    before = bytes(descriptor)
    for x, place in ((array_on(1), "cuda:1"), (np.zeros((8, 64), np.float16), "cpu")):
        with pytest.raises(ArgumentError, match=f"x is on {place}, but the map is on cuda:0"):
            descriptor.replace_address(x)
    assert bytes(descriptor) == before


def test_maps_reach_the_driver_innermost_first():
    x = array_on(0, (2, 5, 7, 32))
    choices = {"swizzle": "64B", "l2_promotion": "256B", "oob_fill": "nan", "element_strides": (1, 2, 3, 1)}
    tiled = decoded(bytes(tma.tensor_map(x, (1, 4, 6, 16), **choices)))
    assert (tiled.address, tiled.sizes, tiled.strides) == (x.memory.address, (32, 7, 5, 2, 0), (64, 448, 2240, 0))
    assert (tiled.box, tiled.steps, tiled.choices) == ((16, 6, 4, 1, 0), (1, 3, 2, 1, 0), (6, 4, 0, 2, 3, 1, 0))

    im2col = decoded(bytes(tma.im2col_map(x, (-1, -2), (0, 1), 32, 128, interleave="16B", data_type="bfloat16")))
    assert (im2col.lower, im2col.upper, im2col.box[:2]) == ((-2, -1, 0), (1, 0, 0), (32, 128))
    assert im2col.choices == (9, 4, 1, 0, 0, 0, 0)

    with pytest.raises(tma.TensorMapError, match=r"needs compute capability 10\.0, but Fake 0 has 9\.0"):
        tma.im2col_wide_map(x, -3, 2, 32, mode="W128")
    host = tma.im2col_wide_map(np.zeros((2, 5, 7, 32), np.float16), -3, 2, 32, mode="W128")
    wide = decoded(encode(host.spec, host.view))
    assert (wide.lower[0], wide.upper[0], wide.box[:2], wide.choices) == (-3, 2, (32, 128), (6, 4, 0, 3, 0, 0, 1))


def test_encode_clears_only_the_meaningless_strides_that_the_driver_would_refuse():
    spec = MapSpec(float16, 5, (1, 1, 1, 1, 8))
    view = View(4096, (1, 1, 1, 3, 5), (-8, 5, 24, 0, 1), float16, Device("cuda", 0))
    assert decoded(encode(spec, view)).strides == (0, 48, 0, 0)
    with pytest.raises(driver.DriverError, match="cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID_VALUE"):
        encode(spec, View(4098, view.shape, view.strides, float16, view.device))


def test_attribute_setters():
    kernel = kernel_on(1)
    assert (kernel.shared_carveout, kernel.required_cluster, kernel.cluster_scheduling_policy) == (-1, None, "default")
    settings = {"shared_carveout": 0, "required_cluster": (2, 1, 1), "non_portable_cluster_allowed": True}
    for name, value in {**settings, "cluster_scheduling_policy": "spread", "max_dynamic_shared_bytes": 64}.items():
        setattr(kernel, name, value)
        assert getattr(kernel, name) == value
        with pytest.raises(ArgumentError, match=name):
            setattr(kernel, name, -2)
    with pytest.raises(ArgumentError, match=r"requires \(2, 1, 1\)"):
        kernel.launch(0, 1, 1.0, NO_MAP, grid=4, block=1, cluster=4)


def test_module_errors():
    with pytest.raises(driver.DriverError, match=r"CUDA_ERROR_INVALID_PTX \(the driver's words\); line 1: not PTX"):
        driver.Module("rubbish", 0)
    with driver.Module(PTX, 0) as module:
        kernel = module.function("kernel")
        with pytest.raises(ArgumentError, match=r"no kernel 'absent'; it has \['kernel'\]"):
            module.function("absent")
    with pytest.raises(ArgumentError, match="module of kernel has been closed"):
        kernel.launch(0, 1, 1.0, NO_MAP, grid=1, block=1)


def test_streams_events_and_buffers_work_and_are_given_back():
    gc.collect()
    before = LIVE.value
    near, far = driver.Stream(0), driver.Stream(1)
    near.wait(far)
    waiter, event = (ctypes.c_uint64 * 2).in_dll(FAKE, "last_wait")
    assert (waiter, event & 255) == (near.handle, driver.Device(1).context)
    start, end = near.record(timing=True), near.record(timing=True)
    assert end.seconds_since(start) == 0.25
    with pytest.raises(ArgumentError, match="timing=True"):
        end.seconds_since(near.record())
    for busy in (1, 0):
        ctypes.c_int.in_dll(FAKE, "busy").value = busy
        assert near.done == end.done == (not busy)
    driver.Stream.from_handle(near.handle, 0).close()

    a, b = driver.Buffer(8, 0), driver.Buffer(12, 1)
    a.write(np.arange(4, dtype=np.uint8).reshape(2, 2).repeat(2, 0))
    a.write(b"\x09")
    b.fill(7)
    b.copy_from(a)
    assert list(b.read()) == [9, 1, 0, 1, 2, 3, 2, 3, 7, 7, 7, 7]
    with pytest.raises(ArgumentError, match="source has 12 bytes, but the buffer holds 8"):
        a.copy_from(b)
    assert LIVE.value == before + 6
    del near, far, start, end, a, b
    gc.collect()
    assert LIVE.value == before


def test_a_graph_keeps_its_arguments_and_allows_loading():
    graph, replays = driver.Graph(0), ctypes.c_int.in_dll(FAKE, "replays")
    with pytest.raises(ArgumentError, match="empty"):
        graph.launch()
    with pytest.raises(KeyError), graph.capture():
        raise KeyError
    with graph.capture() as stream:
        x, other = array_on(0), driver.Buffer(8, 0)
        descriptor, memory = tma.tensor_map(x, (8, 64)), weakref.ref(x.memory)
        kernel_on(0).launch(other, 1, 1.0, descriptor, grid=1, block=1, stream=stream)
    descriptor.replace_address(array_on(0))
    del x
    gc.collect()
    graph.launch()
    assert replays.value == 1
    assert memory() is not None
    other.close()
    with pytest.raises(ArgumentError, match="uses a Buffer that has been closed"):
        graph.launch()
    graph.close()
    assert memory() is None


def described(x, **changes):
    return SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | changes, memory=x.memory)


@pytest.mark.parametrize("producer", [None, 0, 1, 2, "ours", "another"])
@pytest.mark.parametrize("consumer", [0, 2, "ours"])
def test_the_interfaces_stream_is_waited_for_unless_it_is_ours(producer, consumer):
    streams = {"ours": driver.Stream(1), "another": driver.Stream(1)}
    producer, consumer = (streams[x].handle if x in streams else x for x in (producer, consumer))
    waited = (ctypes.c_uint64 * 2).in_dll(FAKE, "last_wait")
    waited[:] = 99, 0
    FOREIGN.view(described(array_on(1), stream=producer), "x", consumer)
    is_ordered = producer in (None, consumer) or (producer, consumer) == (1, 0)
    assert (waited[0], waited[1] & 255) == ((99, 0) if is_ordered else (consumer or 1, driver.Device(1).context))


def test_the_interfaces_layouts():
    def read(**changes):
        view = FOREIGN.view(described(x, **changes), "x", 0)
        return view.address, view.shape, view.strides, view.dtype.name, view.device.ordinal, view.readonly

    x = array_on(1)
    start = x.memory.address
    assert read() == read(strides=None, mask=None, version=0) == (start, (8, 64), (64, 1), "float16", 1, False)
    assert read(data=(start + 896, True), strides=(-128, 2)) == (start + 896, (8, 64), (-64, 1), "float16", 1, True)
    assert read(shape=[np.int64(4), 3], strides=[0, np.int32(8)], typestr="<i4")[1:4] == ((4, 3), (0, 2), "int32")
    assert read(shape=(), strides=(), typestr="|b1")[1:4] == ((), (), "bool")
    for pointer in (0, None, 12345):
        assert read(shape=(0, 4), data=(pointer, False), version=1)[:2] == (0, (0, 4))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"typestr": ">f2"}, "dtype of x is >f2"),
        ({"typestr": "<V2"}, "dtype of x is .V2"),
        ({"typestr": "half a float"}, "x has a CUDA array interface that cannot be read"),
        ({"data": 4096}, "cannot be read"),
        ({"stream": "default"}, "cannot be read"),
        ({"version": 4}, "x has version 4"),
        ({"strides": (2,)}, r"shape \(8, 64\) and strides \(2,\)"),
        ({"strides": (129, 2)}, "a stride of 129 bytes"),
        ({"shape": (-1, 64)}, r"shape \(-1, 64\)"),
        ({"mask": object()}, "x has a mask"),
        ({"data": (4096, False)}, "x has a CUDA array interface, but its address 0x1000 is not in device"),
    ],
)
def test_a_bad_interface_is_refused(changes, words):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=words):
        FOREIGN.view(described(array_on(0), **changes), "x", 0)


def test_an_empty_buffer_exports_a_null_pointer():
    empty = driver.Buffer(0, 0, kind="pinned")
    assert (empty.__cuda_array_interface__["data"], np.asarray(empty).shape) == ((0, False), (0,))
