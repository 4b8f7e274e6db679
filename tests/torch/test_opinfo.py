"""Every overload that the takeover claims, on PyTorch's own samples."""

import itertools
import math
import random

import pytest
import torch

import tilewright.torch
from tilewright.torch.takeover.entries import Form

from support.opinfo import FORMS, database, forms_on, opinfos_for, outcome_of, samples_of, strided, tensors_in
from support.opinfo_samples import NO_GAPS

# Why a sample that PyTorch takes may be declined.
EXCUSES = (
    "a tensor is empty",
    "is not supported",
    "the tensors differ in dtype",
    "the tensors are on different devices",
    "the copy is to another device",
    "a number is of another kind",
    "a number is beyond the range",
    "the arguments are not valid together",
    "integers are computed in the default dtype",
    "the output has another",
    "the output overlaps itself",
    "alpha is zero",
    "no axis is",
    "no degree of freedom",
    "the norm is not the Euclidean one",
)
PARTS = 16
TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2.4e-2}
# PyTorch multiplies by a float32 sixth, and a row with no variance magnifies its roundings.
ROUGHER = dict.fromkeys(("hardsigmoid", "hardsigmoid_backward", "hardswish"), 1e-7)
ROUGHER |= {"native_layer_norm_backward": 2e-4, "_fused_rms_norm_backward": 2e-4}


@pytest.fixture(autouse=True)
def true_float32():
    """cuDNN rounds to TF32 unless it is told not to, and the takeover then leaves float32 to it."""
    before = torch._C._get_cudnn_allow_tf32()
    torch._C._set_cudnn_allow_tf32(False)
    yield
    torch._C._set_cudnn_allow_tf32(before)


def main_dtype(name):
    return torch.int32 if name.startswith("bitwise") else torch.float32


def is_pointwise(name):
    return FORMS[name][0].entry.prepare.__module__.endswith("pointwise")


def assert_same(name, ours, theirs, context, strides_too):
    if isinstance(theirs, str) or isinstance(ours, str):
        assert ours == theirs, context
        return
    for x, y in zip(ours, theirs, strict=True):
        if x is None or y is None:
            assert x is y, context
            continue
        rtol = max(TOLERANCES[y.dtype], ROUGHER.get(name, 0)) if y.is_floating_point() else 0
        atol = rtol * max(1, y.double().abs().nan_to_num(0, 0).median().item() if y.numel() else 0)
        torch.testing.assert_close(x, y, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{text}\n{context}")
        assert x.stride() == y.stride() or not strides_too, context


def run_all_forms(name, sample, layout, device):
    """Compares each form with PyTorch, and gives the names of those that were served."""
    layout = as_it_is if name in NO_GAPS else layout
    if "norm_backward" in name:  # PyTorch takes the statistics for contiguous
        sample, served = sample._replace(args=(*map(layout, sample.args[:2]), *sample.args[2:])), set()
    else:
        sample, served = sample.mapped(layout), set()
    first = outcome_of(forms_on(device, name)[0], sample, ())()
    has_outputs = not isinstance(first, str) and all(x is not None for x in first)
    dense = [torch.ones_like(x, memory_format=torch.contiguous_format) for x in first] if has_outputs else ()
    for overload in forms_on(device, name):
        if overload.outputs and not has_outputs:
            continue
        # Some of PyTorch's kernels take any output for a contiguous one.
        theirs, call = outcome_of(overload, sample, dense)(), outcome_of(overload, sample, map(layout, dense))
        with tilewright.torch.use(include=[overload.name], device=device, force=True) as report:
            ours = call()
        if overload.outputs and overload.name not in report.served:
            theirs = outcome_of(overload, sample, map(layout, dense))()
        assert_same(name, ours, theirs, f"{overload.name}{sample.shown()}", overload.form is Form.FUNCTIONAL)
        if overload.name in report.served:
            served.add(overload.name)
        elif not isinstance(theirs, str):
            for reason in report.declined[overload.name]:
                assert any(excuse in reason for excuse in EXCUSES), f"{overload.name}{sample.shown()}: {reason}"
    return served


def as_it_is(x):
    return x


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.exhaustive_on_host) if i % 2 else x for i, x in enumerate(FORMS)]
)
def test_a_seeded_sample_is_served_in_every_form(name, device):
    chance, waiting = random.Random(name), {overload.name for overload in forms_on(device, name)}
    samples, layout = samples_of(name, device, main_dtype(name)), chance.choice([as_it_is, strided])
    chance.shuffle(samples)
    samples.sort(key=lambda x: isinstance(x.args[0], torch.Tensor) and x.args[0].numel() < 2)
    for sample in samples:
        if not (waiting := waiting - run_all_forms(name, sample, layout, device)):
            return
    pytest.fail(f"no sample of {len(samples)} is served by {waiting}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [as_it_is, strided])
@pytest.mark.parametrize("name", FORMS)
def test_all_samples(name, layout, device):
    claimed, samples = forms_on(device, name), samples_of(name, device, main_dtype(name))
    served = set().union(*(run_all_forms(name, sample, layout, device) for sample in samples))
    assert served == {overload.name for overload in claimed}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMS)
def test_other_dtypes(name, device):
    forms_on(device, name)
    chance, served = random.Random(name), set()
    for dtype, count in {"bfloat16": 6, "float16": 2, "float64": 2, "int64": 2, "uint8": 2, "bool": 2}.items():
        samples = samples_of(name, device, getattr(torch, dtype))
        for sample in chance.sample(samples, min(count, len(samples))):
            served |= run_all_forms(name, sample, chance.choice([as_it_is, as_it_is, strided]), device)
    assert served


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [x for x in FORMS if is_pointwise(x) and main_dtype(x).is_floating_point])
def test_special_values(name, dtype, device):
    """Backwards are spared NaN and infinity, and GELU infinity: there PyTorch's own kernels disagree."""
    extremes = [] if "backward" in name else [-math.inf, math.nan] + [math.inf] * (name != "gelu")
    points = torch.tensor([-30, -3, -1, -0.5, -0.0, 0, 1e-3, 0.5, 1, 2, 3, 30, *extremes], dtype=dtype, device=device)
    for sample in samples_of(name, device, dtype):
        tensors = [x for x in sample.args if isinstance(x, torch.Tensor)]
        grids = iter(torch.meshgrid([points] * len(tensors), indexing="ij"))
        special = sample.mapped(lambda x, grids=grids: next(grids).to(x.dtype).flatten() if x.dim() else x)
        if any(x.dim() for x in tensors) and run_all_forms(name, special, as_it_is, device):
            return
    assert dtype is torch.bfloat16 and name in ("div.Tensor_mode", "floor_divide")


def refusal_of(info, sample):
    try:
        info(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return type(error), str(error).splitlines()[:1]


def test_what_pytorch_refuses_is_still_refused(device):
    infos = {id(info): info for name in FORMS for info in opinfos_for(name) if info.error_inputs_func}
    samples = [(info, x.sample_input) for info in infos.values() for x in info.error_inputs(device)]
    expected = [refusal_of(*pair) for pair in samples]
    assert sum(map(bool, expected)) > 50
    with tilewright.torch.use(device=device, force=True):
        assert [refusal_of(*pair) for pair in samples] == expected


def layouts_of(info, sample):
    torch.manual_seed(0)
    try:
        results = tensors_in(info(sample.input, *sample.args, **sample.kwargs))
    except Exception as error:
        return type(error), str(error).splitlines()[:1]
    return [(x.dtype, x.shape, x.layout is torch.strided and x.stride()) for x in results]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_operators_that_only_call_ours_still_work(part, device):
    """Every operator of PyTorch's, since many reach a copy or a sum from inside their kernels."""
    infos = [x for x in database()[part::PARTS] if torch.float32 in x.supported_dtypes(device)]
    samples = [(x, y) for x in infos for y in itertools.islice(x.sample_inputs(device, torch.float32), 0, 12, 4)]
    expected = [layouts_of(*pair) for pair in samples]
    with tilewright.torch.use(device=device, force=True) as report:
        differing = {pair[0].name for pair, x in zip(samples, expected, strict=True) if layouts_of(*pair) != x}
    assert report.served and not differing
