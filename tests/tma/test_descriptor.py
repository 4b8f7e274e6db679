import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest

from tilewright import tma
from tilewright.arrays.dtypes import bfloat16
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.tma.spec import MapSpec

Options = tma.TensorMapDescriptorOptions


def zeros(shape, dtype=np.float32, offset=0):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    storage = np.zeros(nbytes + 128, np.uint8)
    start = -storage.ctypes.data % 64 + offset
    return storage[start : start + nbytes].view(dtype).reshape(shape)


def test_a_descriptor_shows_what_it_is():
    descriptor = tma.tensor_map(zeros((100, 64)), (8, 32), element_strides=(3, 1), swizzle="128B")
    assert (descriptor.shape, descriptor.box_dim, descriptor.transfer_bytes) == ((100, 64), (8, 32), 3 * 32 * 4)
    assert (descriptor.device, descriptor.context) == (None, None)
    assert repr(descriptor) == (
        "<TensorMapDescriptor tiled, float32[100, 64] on cpu, box_dim=(8, 32), swizzle='128B', "
        "element_strides=(3, 1), 384 bytes a copy>"
    )


def test_im2col_descriptors():
    x = zeros((2, 9, 9, 32), np.float16)
    narrow = tma.im2col_map(x, (-1, -1), (-1, 0), 32, 64, element_strides=(1, 2, 2, 1))
    assert (narrow.box_dim, narrow.transfer_bytes, narrow.spec.swizzle) == ((64, 32), 4096, "none")
    assert "upper_corner=(-1, 0)" in repr(narrow)
    for options in ({}, {"options": {}}, {"options": Options(oob_fill="nan")}):
        wide = tma.im2col_wide_map(x, -1, 0, 32, 16, **options)
        assert (wide.spec.swizzle, wide.spec.mode, wide.transfer_bytes) == ("128B", "W", 1024)
    assert tma.im2col_wide_map(x, -1, 0, 32, 5000, mode=tma.TensorMapIm2ColWideMode.W128).box_dim == (128, 32)


def test_only_the_functions_make_one():
    with pytest.raises(ArgumentTypeError, match="made by tensor_map"):
        tma.TensorMapDescriptor()
    with pytest.raises(ArgumentTypeError, match="cannot be pickled"):
        pickle.dumps(tma.tensor_map(zeros(8), (4,)))


def test_every_form_of_options_gives_the_same_map():
    x = zeros((8, 64))
    strings = {"swizzle": "64B", "l2_promotion": "128B", "oob_fill": "nan", "data_type": "tfloat32"}
    members = {
        "swizzle": tma.TensorMapSwizzle.SWIZZLE_64B,
        "l2_promotion": tma.TensorMapL2Promotion.L2_128B,
        "oob_fill": tma.TensorMapOOBFill.NAN_REQUEST_ZERO_FMA,
        "data_type": tma.TensorMapDataType.TFLOAT32,
    }
    descriptors = [
        tma.tensor_map(x, np.array([8, 16]), element_strides=np.ones(2, np.int8), **members),
        tma.tensor_map(x, (8, 16), **strings),
        tma.tensor_map(x, options={"box_dim": [8, np.int64(16)], **members}),
        tma.tensor_map(x, options=Options((8, 16), **strings)),
    ]
    (spec,) = {descriptor.spec for descriptor in descriptors}
    assert repr([getattr(spec, name) for name in strings]) == repr(list(strings.values()))
    assert repr(spec.box_dim) == "(8, 16)"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "needs box_dim"),
        ({"options": {"swizzle": "32B"}}, "needs box_dim"),
        ({"box_dim": (4,), "options": {}}, "together with box_dim"),
        ({"swizzle": "32B", "options": Options((4,))}, "together with swizzle"),
        ({"options": {"box": (4,)}}, "no tensor map option 'box'"),
        ({"options": (4,)}, "options is a tuple"),
        ({"box_dim": 4}, "box_dim is 4; it must be a sequence"),
        ({"box_dim": {16, 8}}, "it must be a sequence"),
        ({"box_dim": (4.0,)}, "sequence of integers"),
        ({"box_dim": (4,), "swizzle": "128b"}, "'none', '32B', '64B', '128B'"),
        ({"box_dim": (4,), "swizzle": 3}, "must be a TensorMapSwizzle"),
        ({"box_dim": (4,), "oob_fill": ["nan"]}, "oob_fill is"),
        ({"box_dim": (4,), "data_type": "complex64"}, "data_type is 'complex64'"),
    ],
)
def test_bad_options_are_refused_even_after_a_good_call(keywords, words):
    x = zeros(8)
    tma.tensor_map(x, (4,))
    with pytest.raises((ArgumentError, ArgumentTypeError), match=words):
        tma.tensor_map(x, **keywords)


def test_bad_im2col_arguments_are_refused():
    x = zeros((2, 8, 8))
    for make, words in [
        (lambda: tma.im2col_map(x, (0,), (0,), 4, 4, options={}, swizzle="32B"), "together with swizzle"),
        (lambda: tma.im2col_map(x, (0,), (0,), 4, 4, options=Options((4, 4))), "takes no box_dim"),
        (lambda: tma.im2col_map(x, (0,), (0,), 4, 4, mode="W"), "no tensor map option 'mode'"),
        (lambda: tma.im2col_map(x, (0,), (0,), 4.0, 4), "channels_per_pixel is 4.0"),
        (lambda: tma.im2col_map([1.0], (0,), (0,), 4, 4), "x is a list"),
        (lambda: tma.im2col_wide_map(x, (0,), 0, 4, 4), "lower_corner"),
        (lambda: tma.im2col_wide_map(x, 0, 0, 4), "pixels_per_column is None"),
        (lambda: tma.im2col_wide_map(x, 0, 0, 4, 4, mode="H"), "mode is 'H'"),
    ]:
        with pytest.raises((ArgumentError, ArgumentTypeError), match=words):
            make()


def test_data_types_are_inferred_or_overridden():
    moved_as = {np.int8: "uint8", np.int16: "uint16", np.bool_: "uint8", ml_dtypes.float8_e4m3fn: "uint8"}
    moved_as |= {ml_dtypes.bfloat16: "bfloat16", np.int32: "int32", np.int64: "int64", np.float64: "float64"}
    for dtype, name in moved_as.items():
        assert tma.tensor_map(zeros(16, dtype), (16,)).spec.data_type == name
    assert tma.tensor_map(zeros(16), (16,), data_type=np.dtype("int32")).spec.data_type == "int32"

    accepted = []
    for data_type in tma.TensorMapDataType:
        for dtype in (np.uint8, np.uint16, np.uint32, np.uint64):
            try:
                accepted.append(tma.tensor_map(zeros(16, dtype), (16,), data_type=data_type).transfer_bytes // 16)
            except tma.TensorMapError:
                continue
    assert accepted == [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4]  # the widths in cuda.h


def test_a_layout_seen_before_is_still_checked():
    tma.tensor_map(zeros((8, 8)), (8, 8))
    for x in (zeros((8, 8), offset=4), zeros((8, 9))[:, :8], zeros((8, 8)).T, zeros((8, 8), np.uint8)):
        with pytest.raises(tma.TensorMapError):
            tma.tensor_map(x, (8, 8))


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.zeros(16, 64, dtype=torch.bfloat16)
    descriptor = tma.tensor_map(x[8:], torch.Size((8, 64)), data_type=torch.float16)
    assert (descriptor.view.address, descriptor.spec.data_type) == (x.data_ptr() + 1024, "float16")


def test_a_descriptor_keeps_its_array_and_nothing_else_does():
    gc.disable()
    try:
        first, second = zeros((8, 8)), zeros((8, 8))
        alive = [weakref.ref(first), weakref.ref(second)]
        descriptor = tma.tensor_map(first, (8, 8))
        del first
        assert alive[0]() is not None
        descriptor.replace_address(second)
        assert descriptor.view.address == second.ctypes.data
        del second
        assert [reference() is not None for reference in alive] == [False, True]
        del descriptor
        assert alive[1]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (zeros((4, 8)), r"shape \(4, 8\)"),
        (zeros((8, 16))[:, :8], r"strides \(16, 1\)"),
        (zeros((8, 8), np.int32), "x is int32"),
        (zeros((8, 8), offset=8), "address-alignment"),
        (4096, "x is a int"),
    ],
)
def test_a_failed_replace_address_changes_nothing(other, words):
    x = zeros((8, 8))
    descriptor = tma.tensor_map(x, (8, 8))
    with pytest.raises((ArgumentError, ArgumentTypeError), match=words):
        descriptor.replace_address(other)
    assert descriptor.array is descriptor.view.owner is x


def test_replace_address_ignores_the_stride_of_a_size_1_axis():
    descriptor, other = tma.tensor_map(zeros((1, 5)), (1, 4)), zeros((1, 11))[:, :5]
    descriptor.replace_address(other)
    assert descriptor.view.address == other.ctypes.data


def test_a_spec_is_a_value():
    spec = MapSpec(bfloat16, 2, (128, 64), swizzle="128B", l2_promotion="256B")
    made = tma.tensor_map(zeros((8, 8), ml_dtypes.bfloat16), (128, 64), swizzle="128B", l2_promotion="256B").spec
    assert {spec, made, pickle.loads(pickle.dumps(spec))} == {spec}
    assert spec != MapSpec(bfloat16, 2, (128, 64), swizzle="128B")
    assert spec.transfer_bytes == 16384
