"""The rules and the encoded bytes, beside the real driver and cuda.core. No map here is ever read through."""

import collections
import ctypes
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tilewright import driver, tma
from tilewright.arrays.dtypes import BY_NAME, float32
from tilewright.arrays.view import Device, View
from tilewright.tma import rules
from tilewright.tma.encode import encode
from tilewright.tma.spec import MapSpec

pytestmark = pytest.mark.hopper

GPU = Device("cuda", 0)
VERDICTS = Path(__file__).parents[1] / "data/tensor_map_verdicts.jsonl"


@pytest.fixture(scope="module")
def memory():
    return driver.Buffer(1 << 20, 0)


@pytest.fixture(scope="module")
def core():
    core = pytest.importorskip("cuda.core")
    core.Device(0).set_current()
    return core


def random_map(rng, address, interleave):
    kind, dtype = rng.choice(("tiled", "im2col")), BY_NAME[rng.choice(("uint8", "float16", "float32", "float64"))]
    rank, per_16_bytes = rng.choices((1, 2, 3, 4, 5), (1, 1, 4, 4, 4))[0], 16 // dtype.itemsize
    rank = max(rank, 3) if kind == "im2col" else rank
    shape, strides, pitch = rng.choices((1, 1, 3, 16, 33), k=rank), [1] * rank, 1
    for axis in reversed(range(rank - 1)):
        pitch = -(-pitch * shape[axis + 1] // (2 * per_16_bytes)) * 2 * per_16_bytes
        odd = rng.random() < (0.5 if shape[axis] == 1 else 0.1)
        strides[axis] = rng.choice((0, 1, pitch + 1, pitch + per_16_bytes, -pitch, 2**40)) if odd else pitch
    row = rng.choice((1, 2, 2, 2, 4, 8, 16)) * per_16_bytes - (rng.random() < 0.1)
    box = (*rng.choices((1, 2, 3), k=rank - 1), row) if kind == "tiled" else (rng.choice((1, 32)), row)
    steps = (*rng.choices((1, 2), (4, 1), k=rank - 1), 1 if interleave == "none" else rng.choice((1, 1, 2)))
    corners = {}
    if kind == "im2col":
        corners = {name: tuple(rng.choices((0, -1), (3, 1), k=rank - 2)) for name in ("lower_corner", "upper_corner")}
    swizzle = rng.choice(("none", "32B", "64B", "128B", *(["32B"] * 8 if interleave == "32B" else [])))
    spec = MapSpec(dtype, rank, box, swizzle, kind=kind, element_strides=steps, interleave=interleave, **corners)
    return spec, View(address + rng.choice((0, 0, 0, 32, 32, 16, 8)), tuple(shape), tuple(strides), dtype, GPU)


def verdicts(spec, view):
    """The rule that the map breaks, and whether the driver takes it."""
    rule = None
    try:
        rules.check(spec, view)
    except tma.TensorMapError as error:
        rule = error.rule
    try:
        encode(spec, view)
    except driver.DriverError:
        return rule, False
    return rule, True


@pytest.mark.parametrize("interleave", ["none", "16B", "32B"])
def test_the_rules_agree_with_the_driver_on_interleave_and_odd_strides(memory, interleave):
    rng, outcomes = random.Random(0), collections.defaultdict(list)
    for _ in range(1500):
        spec, view = random_map(rng, memory.address, interleave)
        outcomes[spec.kind, *verdicts(spec, view)].append((spec, view, view.address % 64))
    report, wrong = [], 0
    for (kind, rule, accepted), cases in outcomes.items():
        report.append(f"{kind}: rule {rule}, driver {'accepts' if accepted else 'refuses'}: {len(cases)} maps")
        # cuda.h demands the 32-byte swizzle, so we do too, whether or not the driver checks it.
        if accepted != (rule is None) and rule != "interleave-swizzle":
            wrong += len(cases)
            report.extend(f"    {case}" for case in sorted(cases, key=lambda case: case[0].rank)[:5])
    assert not wrong, "\n".join(report)
    assert min(len(outcomes[kind, None, True]) for kind in ("tiled", "im2col")) > 50


def test_the_limits_are_the_drivers(memory):
    def verdict(shape, strides, box):
        return verdicts(MapSpec(float32, 2, box), View(memory.address, shape, strides, float32, GPU))

    assert [
        verdict((8, 8), (8, 1), (227, 256)),
        verdict((8, 8), (8, 1), (229, 256)),
        verdict((2**32, 8), (8, 1), (8, 8)),
        verdict((2**32 + 1, 8), (8, 1), (8, 8)),
        verdict((2, 8), (2**38 - 4, 1), (8, 8)),
        verdict((2, 8), (2**38, 1), (8, 8)),
    ] == [(None, True), ("box-bytes", False), (None, True), ("size", False), (None, True), ("stride-range", False)]


def test_the_bytes_equal_those_of_cuda_core(core, memory):
    from cuda.core import _tensor_map as peer
    from cuda.core.utils import StridedMemoryView

    rng, compared, refused, different = random.Random(0), collections.Counter(), collections.Counter(), []
    for case in map(json.loads, VERDICTS.read_text().splitlines()):
        if not case["accepted"]:
            continue
        dtype, tiled = np.dtype(case["dtype"]), case["kind"] == "tiled"
        interface = {"version": 3, "typestr": dtype.str, "data": (memory.address + case["offset_bytes"], False)}
        interface |= {"shape": tuple(case["shape"]), "strides": tuple(x * dtype.itemsize for x in case["strides"])}
        x = SimpleNamespace(__cuda_array_interface__=interface)
        ours = {
            "swizzle": tma.TensorMapSwizzle(case["swizzle"].replace("NONE", "none")),
            "l2_promotion": rng.choice(list(tma.TensorMapL2Promotion)),
            "oob_fill": tma.TensorMapOOBFill("nan" if case["nan_fill"] else "zero"),
        }
        if dtype.kind == "f" and rng.random() < 0.5:
            others = {2: ["bfloat16"], 4: ["float32_ftz", "tfloat32", "tfloat32_ftz"], 8: ["float64"]}
            ours["data_type"] = tma.TensorMapDataType(rng.choice(others[dtype.itemsize]))
        if len(case["shape"]) >= 3 and rng.random() < 0.2:
            ours["interleave"] = tma.TensorMapInterleave.INTERLEAVE_16B
        theirs = {name: getattr(peer, type(member).__name__)[member.name] for name, member in ours.items()}
        keys = ("box_dim",) if tiled else ("lower_corner", "upper_corner", "channels_per_pixel", "pixels_per_column")
        box = [tuple(case[key]) if isinstance(case[key], list) else case[key] for key in keys]
        steps = tuple(case["element_strides"])
        view = StridedMemoryView.from_cuda_array_interface(x, stream_ptr=-1)
        make = StridedMemoryView.as_tensor_map if tiled else peer.TensorMapDescriptor._from_im2col
        try:
            reference = make(view, *box, element_strides=steps, **theirs)
        except Exception as error:  # cuda.core refuses some maps that the driver takes
            refused[repr(error)[:100]] += 1
            continue
        data = bytes((tma.tensor_map if tiled else tma.im2col_map)(x, *box, element_strides=steps, **ours))
        # cuda.core has no accessor for the bytes, but holds them inside the object.
        held = ctypes.string_at(id(reference), type(reference).__basicsize__)
        compared[case["kind"]] += 1
        if len(data) != 128 or data not in held:
            different.append(
                f"{case} {ours}\n  ours   {data.hex()}\n  theirs {held[max(held.find(data[:6]), 0) :].hex()}"
            )
    assert not different, f"{len(different)} of {compared} differ:\n" + "\n".join(different[:5])
    assert min(compared["tiled"], compared["im2col"]) > 100, refused


def test_a_wide_map_is_refused_on_hopper(memory):
    with pytest.raises(tma.TensorMapError, match=r"needs compute capability 10\.0.*use im2col_map"):
        tma.im2col_wide_map(View(memory.address, (2, 8, 32), (256, 32, 1), float32, GPU), 0, 0, 32, 8)
