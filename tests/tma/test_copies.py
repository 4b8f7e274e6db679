"""A CUDA C++ kernel loads through our descriptors, and shared memory must hold what row-major order promises."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tilewright import driver, tma
from tilewright.arrays.dtypes import float32
from tilewright.arrays.view import Device, View, contiguous_strides
from tilewright.base.errors import ArgumentError
from tilewright.driver import nvrtc

hopper = pytest.mark.hopper

SOURCE = (Path(__file__).parent / "load_tile.cu").read_text()
WORDS, UNTOUCHED = 8192, 0xFFFFFFFF


@functools.cache
def kernel():
    return driver.Module.from_source(SOURCE, 0).function("load_tile")


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def on_gpu(values, shape=None, strides=None, kind="device"):
    memory, shape = driver.Buffer(values.nbytes, 0, kind=kind), shape or values.shape
    memory.write(values)
    return View(memory.address, shape, strides or contiguous_strides(shape), float32, Device("cuda", 0), owner=memory)


def launch(descriptor, start):
    """Shared memory as words, and whether the barrier completed."""
    out, coordinates = driver.Buffer(4 * WORDS + 4, 0), (*reversed(start), 0, 0)[:4]
    im2col = descriptor.spec.kind == "im2col"
    kernel().launch(descriptor, out, len(start), im2col, descriptor.transfer_bytes, *coordinates, grid=1, block=128)
    words = np.frombuffer(out.read(), np.uint32)
    return words[:WORDS], bool(words[WORDS])


def load(descriptor, *start):
    words, completed = launch(descriptor, start)
    assert (completed, 4 * np.count_nonzero(words != UNTOUCHED)) == (True, descriptor.transfer_bytes)
    return words[: descriptor.transfer_bytes // 4].view(np.float32).reshape(descriptor.spec.tile_shape)


def test_the_kernel_compiles():
    assert "4d.shared::cluster.global.im2col" in nvrtc.compile_source(SOURCE, "load_tile.cu", ["-arch=sm_90a"]).ptx


@hopper
def test_a_swizzled_box_over_the_edge():
    x = counting(20, 40)
    tile = load(tma.tensor_map(on_gpu(x), (8, 32), swizzle="128B", l2_promotion="256B"), 15, 16).reshape(8, 8, 4)
    rows, chunks = np.indices((8, 8))
    np.testing.assert_array_equal(tile[rows, chunks ^ rows].reshape(8, 32), np.pad(x, (0, 16))[15:23, 16:48])


@hopper
def test_element_strides_and_nan_fill():
    x = counting(5, 9, 12)
    tile = load(tma.tensor_map(on_gpu(x), (4, 8, 8), element_strides=(2, 3, 1), oob_fill="nan"), 1, 4, 8)
    np.testing.assert_array_equal(tile, np.pad(x, (0, 8), constant_values=np.nan)[1:5:2, 4:12:3, 8:16])


@hopper
def test_zero_strides_and_size_1_axes():
    tile = load(tma.tensor_map(on_gpu(counting(8), (3, 1, 5), (0, 5, 1)), (4, 2, 8)), 0, 0, 0)
    np.testing.assert_array_equal(tile, np.pad(np.tile(counting(5), (3, 1, 1)), ((0, 1), (0, 1), (0, 3))))


@hopper
def test_im2col_corners_are_in_row_major_order():
    x = counting(2, 4, 5, 8)
    tile = load(tma.im2col_map(on_gpu(x), (-1, -2), (-1, 0), 8, 48), 0, -1, -2, 0)
    window = np.pad(x, ((0, 0), (1, 0), (2, 0), (0, 0)))[:, :-1]
    np.testing.assert_array_equal(tile, window.reshape(-1, 8)[:48])


@hopper
def test_replace_address_in_a_thread_with_no_context():
    x = counting(4, 8)
    descriptor = tma.tensor_map(on_gpu(x), (4, 8))
    assert (descriptor.device, descriptor.context) == (driver.Device(0), driver.Device(0).context)
    np.testing.assert_array_equal(load(descriptor, 0, 0), x)
    descriptor.replace_address(on_gpu(-x))
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(load, descriptor, 0, 0).result(), -x)


@hopper
def test_pinned_and_managed_memory_work_and_ordinary_host_memory_is_refused():
    x = counting(4, 8)
    pinned = np.asarray(driver.Buffer(x.nbytes, 0, kind="pinned")).view(np.float32).reshape(x.shape)
    pinned[:] = x
    for array in (pinned, on_gpu(x, kind="managed")):
        np.testing.assert_array_equal(load(tma.tensor_map(array, (4, 8)), 0, 0), x)
    with pytest.raises(ArgumentError, match="argument 0 of load_tile is in ordinary host memory"):
        load(tma.tensor_map(x, (4, 8)), 0, 0)


@hopper
def test_an_interleaved_copy_takes_slices_of_one_group_of_channels():
    x = counting(3, 2, 5, 8, 4)  # images, groups of channels, rows, columns, channels of a group
    slices = on_gpu(x, (3, 2, 5, 8), (320, 160, 32, 1))
    tile = load(tma.tensor_map(slices, (2, 2, 3, 4), interleave="16B"), 1, 1, 2, 3)
    np.testing.assert_array_equal(tile, x[1:3, 1:2, 2:5, 3:7])
    with pytest.raises(tma.TensorMapError, match="a row spans 512 bytes, and rows lie 128 apart"):
        load(tma.tensor_map(on_gpu(x.reshape(3, 2, 5, 32)), (2, 2, 3, 4), interleave="16B"), 0, 0, 0, 0)
