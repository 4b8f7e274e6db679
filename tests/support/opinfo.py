"""PyTorch's OpInfo samples, as calls of the ATen overloads that the takeover claims."""

import contextlib
import functools
import warnings
from typing import Any, NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.torch.takeover.entries import Form
from tilewright.torch.takeover.families import overloads
from tilewright.torch.takeover.switch import can_take

from support.opinfo_samples import OPINFO_NAMES, OWN_SAMPLES

FORMS = {}  # the overloads by their entry's name
for _overload in overloads().values():
    FORMS.setdefault(_overload.entry.name, []).append(_overload)


def forms_on(device, name):
    """An entry's overloads, the functional one first. The test is skipped if PyTorch has none for the device."""
    forms = sorted((x for x in FORMS[name] if can_take(x, device.upper())), key=lambda x: x.form.value)
    return forms or pytest.skip(f"PyTorch has no {name} on {device}")


class Sample(NamedTuple):
    """The arguments of an entry's first overload."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change):
        return Sample(*tree_map_only(torch.Tensor, change, tuple(self)))

    def shown(self):
        return tuple(self.mapped(lambda x: f"{x.dtype}{list(x.shape)} by {x.stride()}"))


def operator_of(name):
    """The callable for "add.Tensor" or "aten::neg"."""
    operator, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, operator), overload or "default")


class _Recorder(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self.wanted, self.samples = {operator_of(x.name) for x in FORMS[name] if x.form is not Form.OUT}, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in self.wanted and all(x.layout is torch.strided for x in tensors_in((args, kwargs))):
            self.samples.append(Sample(args, kwargs or {}).mapped(lambda x: copy_of(x.detach())))
        return function(*args, **(kwargs or {}))


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def copy_of(x):
    """A copy with the same strides, whatever they are."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def opinfos_for(name):
    """The OpInfos whose forward or backward reaches an entry."""
    operator = name.partition(".")[0]
    stem = operator.partition("_backward")[0]
    names = OPINFO_NAMES.get(operator) or OPINFO_NAMES.get(stem) or (stem, f"nn.functional.{stem}")
    return [info for info in database() if info.name in names]


def samples_of(name, device, dtype):
    """What reaches an entry when PyTorch runs its own samples forward and backward, and then any of ours."""
    recorder, is_backward = _Recorder(name), "backward" in name
    torch.manual_seed(0)
    for info in opinfos_for(name):
        if dtype not in (info.supported_backward_dtypes if is_backward else info.supported_dtypes)(device):
            continue
        for sample in info.sample_inputs(device, dtype, requires_grad=is_backward):
            with recorder, warnings.catch_warnings(action="ignore"):
                results = [x for x in tensors_in(info(sample.input, *sample.args, **sample.kwargs)) if x.requires_grad]
                if results:
                    torch.autograd.backward(results, [torch.randn_like(x) for x in results])
    make = functools.partial(torch.testing.make_tensor, device=device, dtype=dtype)
    for args, kwargs in OWN_SAMPLES.get(name, lambda make: ())(make):
        with recorder, contextlib.suppress(RuntimeError):  # PyTorch lacks some dtypes
            operator_of(name)(*args, **kwargs)
    return recorder.samples


def strided(x):
    """The same values with the axes in the opposite order in memory, and gaps between them."""
    if not x.dim():
        return x
    wide = x.new_zeros((*reversed(x.shape), 2))[..., 1].permute(*reversed(range(x.dim())))
    return wide.copy_(x)


def outcome_of(overload, sample, like):
    """Calls an overload on a copy of the sample. Gives the results, or the type of the error and its message.

    `like` has a tensor to copy for each output.
    """
    args, kwargs = sample.mapped(copy_of)
    given = {name: copy_of(x) for name, x in zip(overload.outputs, like, strict=False)}
    return functools.partial(_outcome, overload, args, kwargs, given)


def _outcome(overload, args, kwargs, given):
    try:
        returned = operator_of(overload.name)(*args, **kwargs, **given)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    results = returned if isinstance(returned, tuple) else (returned,)
    if written := args[:1] if overload.form is Form.IN_PLACE else given.values():
        assert all(x is y for x, y in zip(results, written, strict=True))
    return results
