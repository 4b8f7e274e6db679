import json
import re
from pathlib import Path

import pytest

from tilewright import tma
from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.view import HOST, View, contiguous_strides
from tilewright.tma import rules

ROOT = Path(__file__).parents[2]


def array(shape, strides=None, dtype="float32", offset=0):
    return View(4096 + offset, tuple(shape), tuple(strides or contiguous_strides(shape)), as_dtype(dtype), HOST)


def broken_rule(make, *arguments, **options):
    try:
        make(*arguments, **options)
    except tma.TensorMapError as error:
        return error.rule
    return None


def test_the_rules_agree_with_every_recorded_verdict_of_the_driver():
    verdicts = [json.loads(line) for line in (ROOT / "tests/data/tensor_map_verdicts.jsonl").read_text().splitlines()]
    wrong = []
    for case in verdicts:
        x = array(case["shape"], case["strides"], case["dtype"], case["offset_bytes"])
        options = {"element_strides": case["element_strides"], "swizzle": case["swizzle"].replace("NONE", "none")}
        options["oob_fill"] = "nan" if case["nan_fill"] else "zero"
        if case["kind"] == "tiled":
            rule = broken_rule(tma.tensor_map, x, case["box_dim"], **options)
        else:
            window = [case[key] for key in ("lower_corner", "upper_corner", "channels_per_pixel", "pixels_per_column")]
            rule = broken_rule(tma.im2col_map, x, *window, **options)
        if (rule is None) != case["accepted"]:
            wrong.append((rule, case))
    assert (len(verdicts), wrong) == (1494, [])


MATRIX, CUBE, IMAGE = array((64, 64)), array((8, 8, 8)), array((2, 6, 6, 32))
tiled, im2col, wide = tma.tensor_map, tma.im2col_map, tma.im2col_wide_map

# The rule, a map that breaks it, and words of the message that give the value and the mend.
REFUSALS = [
    ("rank", lambda: tiled(array(()), ()), "rank 0.*add axes"),
    ("rank", lambda: tiled(array((4,) * 6), (4,) * 6), "rank 6.*merge axes"),
    ("rank", lambda: tiled(MATRIX, (8, 8), interleave="16B"), "interleaved map needs rank 3 to 5"),
    ("rank", lambda: im2col(MATRIX, (), (), 4, 4), "im2col map needs rank 3 to 5"),
    ("lengths", lambda: tiled(MATRIX, (8,)), r"box_dim is \(8,\).*2 in all"),
    ("lengths", lambda: tiled(MATRIX, (8, 8), element_strides=(1,)), "element_strides.*one value per axis"),
    ("lengths", lambda: tiled(MATRIX, (8, 8), element_strides=()), "element_strides is empty"),
    ("lengths", lambda: im2col(IMAGE, (0, 0), (0,), 4, 4), "upper_corner.*per spatial axis"),
    ("data-type-width", lambda: tiled(MATRIX, (8, 8), data_type="float64"), "64 bits.*has 32; view"),
    ("size", lambda: tiled(array((0, 4)), (1, 4)), "axis 0 has size 0.*skip"),
    ("size", lambda: tiled(array((2**32 + 1,)), (4,)), "4294967297.*split"),
    ("innermost-stride", lambda: tiled(array((8, 8), (16, 2)), (8, 8)), "stride 2.*contiguous copy"),
    ("innermost-stride", lambda: tiled(array((8, 8), (16, 0)), (8, 8)), "stride 0"),
    ("address-alignment", lambda: tiled(array((8,), offset=4), (4,)), "4 bytes past a multiple of 16; map"),
    (
        "address-alignment",
        lambda: tiled(array((8, 8, 8), offset=16), (8, 8, 8), interleave="32B", swizzle="32B"),
        "multiple of 32",
    ),
    ("stride-range", lambda: tiled(array((8, 8), (-8, 1)), (8, 8)), "-32 bytes.*copy"),
    ("stride-range", lambda: tiled(array((8, 8), (2**38, 1)), (8, 8)), "1099511627776 bytes"),
    ("stride-alignment", lambda: tiled(array((8, 43)), (8, 8)), "172 bytes.*pad it to 44 elements"),
    ("stride-alignment", lambda: tiled(array((8, 8, 4)), (8, 8, 4), interleave="32B", swizzle="32B"), "to 8 elements"),
    ("box-size", lambda: tiled(MATRIX, (257, 8)), r"box_dim\[0\] is 257; make it from 1 to 256"),
    ("box-size", lambda: im2col(IMAGE, (0, 0), (0, 0), 4, 0), "pixels_per_column is 0; make it from 1 to 1024"),
    ("element-stride", lambda: tiled(MATRIX, (8, 8), element_strides=(9, 1)), "is 9; make it from 1 to 8"),
    ("innermost-element-stride", lambda: tiled(MATRIX, (8, 8), element_strides=(1, 2)), "is 2.*make it 1"),
    ("row-alignment", lambda: tiled(MATRIX, (8, 6)), "24 bytes.*a multiple of 4"),
    ("row-alignment", lambda: im2col(IMAGE, (0, 0), (0, 0), 3, 4), "channels_per_pixel is 3"),
    ("wide-swizzle", lambda: wide(IMAGE, 0, 0, 4, 4, swizzle="none"), "'none'.*use '64B' or '128B'"),
    ("interleave-swizzle", lambda: tiled(CUBE, (8, 8, 8), interleave="32B"), "'none'.*use swizzle '32B'"),
    ("swizzle-span", lambda: tiled(MATRIX, (8, 64), swizzle="128B"), "256 bytes.*at most 32"),
    ("swizzle-span", lambda: wide(IMAGE, 0, 0, 64, 4), "swizzle's 128"),
    ("box-bytes", lambda: tiled(MATRIX, (256, 256)), "262144 bytes.*smaller"),
    ("corner-range", lambda: im2col(IMAGE, (0, -129), (0, 0), 4, 4), "-129.*from -128 to 127"),
    ("corner-range", lambda: wide(IMAGE, 0, 32768, 4, 4), "32768.*from -32768 to 32767"),
    ("corner-area", lambda: im2col(IMAGE, (0, 3), (0, -3), 4, 4), "3 and -3.*axis 2.*at least 1"),
    ("corner-area", lambda: wide(array((2, 9, 6, 32)), 3, -3, 4, 4), "axis 2"),
    ("nan-fill", lambda: tiled(array((16,), dtype="float8_e5m2"), (16,), oob_fill="nan"), "uint8.*use 'zero'"),
]


@pytest.mark.parametrize(("rule", "make", "words"), REFUSALS, ids=[rule for rule, _, _ in REFUSALS])
def test_a_refusal_names_the_rule_the_value_and_the_mend(rule, make, words):
    with pytest.raises(tma.TensorMapError, match=f"rule '{rule}': .*{words}") as caught:
        make()
    assert caught.value.rule == rule


def test_every_rule_is_tested_and_in_the_manual():
    names = set(re.findall(r'refusal\(\s*"([a-z-]+)"', Path(rules.__file__).read_text()))
    names.remove("interleave-reach")  # Only a launch checks this one.
    assert {rule for rule, _, _ in REFUSALS} == names
    assert names <= set(re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/tensor-maps.md").read_text(), re.MULTILINE))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiled(array((1, 5)), (1, 4)),
        lambda: tiled(array((1, 8), (-3, 1)), (1, 4)),
        lambda: tiled(array((8, 1), (4, 77)), (8, 4)),
        lambda: tiled(array((8, 8), (0, 1)), (8, 8)),
        lambda: tiled(array((2**32,)), (4,)),
        lambda: tiled(MATRIX, (227, 256)),
        lambda: tiled(CUBE, (8, 8, 64), interleave="16B", swizzle="32B", element_strides=(1, 1, 2)),
        lambda: im2col(IMAGE, (0, 3), (0, -2), 4, 1),
        lambda: wide(IMAGE, -32768, 32767, 16, 1024, swizzle="64B"),
    ],
)
def test_legal_edges_are_accepted(make):
    assert broken_rule(make) is None
