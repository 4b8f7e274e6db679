"""The weight as the matrix that a matmul reads, and the kernel that copies it into that form where it has another."""

import math

from tilewright import lang
from tilewright.arrays.view import View, contiguous_strides
from tilewright.catalog import Launch
from tilewright.catalog.arguments.axes import merge_axes
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.lang.parameters import VECTOR_BYTES, Fixed
from tilewright.runtime.kernel import kernel

PACK_THREADS = 256


def as_rows(weight: View, channels_inner: bool, aligned: bool) -> View | None:
    """Returns a weight of (filters, *taps, channels) as (filters, K), if its strides allow.

    If it is to be `aligned`, its rows must be contiguous and start on 16 bytes.
    """
    axes = _axes_of_k(weight, channels_inner)
    shape = tuple(weight.shape[axis] for axis in axes)
    row = weight.restrided(shape, tuple(weight.strides[axis] for axis in axes))
    (row,) = merge_axes([row], row.restrided(shape, contiguous_strides(shape)))
    filters, k = weight.shape[0], math.prod(shape)
    pitch = weight.strides[0] if filters > 1 else k
    misaligned = row.strides[0] != 1 or pitch < 0 or (weight.address | pitch * weight.dtype.itemsize) % VECTOR_BYTES
    if (k and len(row.shape) > 1) or (aligned and misaligned):
        return None
    return weight.restrided((filters, k), (pitch, row.strides[0]))


def packed(weight: View, channels_inner: bool, workspace: View) -> View:
    """Returns the place in the workspace for a dense copy of the weight, with the same axes."""
    order = [0, *_axes_of_k(weight, channels_inner)]
    stored = contiguous_strides([weight.shape[axis] for axis in order])
    copy = workspace.restrided(weight.shape, tuple(stored[order.index(axis)] for axis in range(len(order))))
    copy.dtype = weight.dtype
    return copy


def pack(weight: View, copy: View, pdl: bool) -> Launch:
    """Returns the launch of `pack_filters`."""
    while len(weight.shape) < 5:
        weight, copy = weight.with_axis(1), copy.with_axis(1)
    threads = weight.shape[0] * weight.shape[-1]
    return Launch(Fixed(pdl, pdl), weight, copy, grid=ceil_div(threads, PACK_THREADS))


@kernel
def pack_filters(pdl: lang.Constant[bool], weight: lang.Tensor, copy: lang.Tensor) -> None:
    """A thread copies all the taps of one channel of one filter, so a warp's reads and writes both stay close."""
    filter_, channel = divide(lang.global_index(), weight.shape[4])
    pdl_sync(pdl)
    if filter_ < weight.shape[0]:
        for depth in lang.loop(weight.shape[1], unroll=1):
            for row in lang.loop(weight.shape[2], unroll=1):
                for column in lang.loop(weight.shape[3], unroll=1):
                    copy[filter_, depth, row, column, channel] = weight[filter_, depth, row, column, channel]


def _axes_of_k(weight: View, channels_inner: bool) -> list[int]:
    *taps, channels = range(1, len(weight.shape))
    return [*taps, channels] if channels_inner else [channels, *taps]
