"""Whatever the takeover would serve, PyTorch takes too, and gives the same dtype and strides."""

import random
import warnings

import pytest
import torch

from tilewright.torch.takeover.entries import Decline, Form
from tilewright.torch.takeover.routes import UNREADABLE, Route

from support.opinfo import FORMS, forms_on, operator_of
from support.opinfo_random import DTYPES, random_arguments, random_tensor


def job_of(overload, args, kwargs, outputs=()):
    if overload.form is Form.IN_PLACE and overload.entry.repeats_self:
        outputs = args[:1]
    try:
        settings, values = overload.entry.read(*args, **kwargs)
        return Route(overload, settings, len(values), force=True)._job((*values, *outputs))
    except (Decline, *UNREADABLE):
        return None


def shown(x):
    if isinstance(x, list | tuple):
        return [shown(item) for item in x]
    return (tuple(x.shape), x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x


def run_in_pytorch(overload, args, kwargs):
    try:
        with warnings.catch_warnings(action="error"):
            returned = operator_of(overload.name)(*args, **kwargs)
    except Exception as error:
        pytest.fail(f"{overload.name}{shown(args)} {shown([*kwargs.items()])} is served, but: {error}", pytrace=False)
    return returned if isinstance(returned, tuple) else (returned,)


@pytest.mark.parametrize("trials", [150, pytest.param(1500, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", FORMS)
def test_random_arguments(name, trials, device):
    chance, accepted = random.Random(name), 0
    first, *others = forms_on(device, name)
    while trials > 0 or (not accepted and trials > -5000):
        trials -= 1
        args, kwargs = random_arguments(chance, first.schema, device)
        if (job := job_of(first, args, kwargs)) is None:
            continue
        for overload in (first, *others):
            if overload.form is Form.IN_PLACE and 0 in args[0].stride():
                continue  # overlap is found with the plan
            if overload.form is Form.OUT and None in job.results:
                continue
            outputs = [
                random_tensor(chance, x.shape, chance.choice([x.dtype, chance.choice(DTYPES)]), device).contiguous()
                for x in job.results[: len(overload.outputs)]
            ]
            if job_of(overload, args, kwargs, outputs) is not None:
                results = run_in_pytorch(overload, args, kwargs | dict(zip(overload.outputs, outputs, strict=True)))
                accepted += 1
                if overload.form is Form.FUNCTIONAL:
                    assert [x and tuple(x) for x in job.results] == shown(results), (shown(args), kwargs)
    assert accepted
