"""The fused steps of Adam and AdamW. Their arguments are lists of tensors, which no route can take."""

import contextvars
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.frameworks.pytorch import FRAMEWORK
from tilewright.base.bounded import BoundedDict
from tilewright.base.options import options
from tilewright.kernels.adam import THREADS, AdamConfig, Beta, adam, write_words
from tilewright.kernels.common import ceil_div, supports_pdl
from tilewright.ops.head.steps import NoSettings, Step
from tilewright.runtime.compiled import target_of
from tilewright.torch.takeover import policy
from tilewright.torch.takeover.entries import Decline, Entry, Form, Overload, require, schema_of
from tilewright.torch.takeover.report import Tally
from tilewright.torch.takeover.routes import declining
from tilewright.torch.takeover.rules import OURS, geometry_of, preserved
from tilewright.torch.takeover.warm import HandBack, Kernel, unseen_by_dynamo

Tensors = Sequence[torch.Tensor]

_WORDS = 240  # One launch writes this many words of the table. Twice as many would fit, and compile slowly.
_DTYPE = operator.attrgetter("dtype")


class _WriteWords(Step):
    def leading_slot(self, settings: NoSettings) -> int:
        return _WORDS  # Only the output is an array.


_WRITE_WORDS = _WriteWords(write_words, [f"word {i}" for i in range(_WORDS)], lambda views: 1)


@functools.cache
def overloads() -> dict[str, Overload]:
    """Returns the overloads by their full names. They have no route, so their entries' functions are never called."""
    entries = [Entry(name + ending, tuple, tuple) for name in policy.OPTIMIZERS for ending in ("", ".tensor_lr")]  # type: ignore[arg-type]
    found = [Overload(f"aten::{x.name}", Form.IN_PLACE, (), schema_of(x.name), x) for x in entries]
    return {x.name: x for x in found if x.schema is not None}


def kernel_for(overload: Overload, force: bool, tally: Tally, hand_back: HandBack) -> Kernel:
    """Returns the function to register."""
    decay = "decoupled" if overload.operator == policy.ADAMW else "l2"
    failures: dict[object, str] = {}  # A kernel that has failed is not tried again until it may be compiled.
    groups: BoundedDict[object, _Group] = BoundedDict(256)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            with private.without_torch_function():
                require(args[0], "the lists are empty")
                reason = None if force else policy.why_adam_is_slower(args[0])
                if (reason := reason or failures.get(options.on_compile)) is None:
                    contextvars.Context().run(_step, groups, decay, *args, **kwargs)  # This leaves out `simulate`.
                    tally.served += 1
                    return None
        except Decline as decline:
            reason = str(decline)
        except torch.OutOfMemoryError:
            reason = "there is not enough free memory"
        except Exception as error:  # The update is the last launch, so PyTorch can still run the call.
            reason = failures[options.on_compile] = str(declining(error))
        return hand_back(reason, args, kwargs)

    return unseen_by_dynamo(kernel)


def _step(
    groups: BoundedDict[object, "_Group"],
    decay: str,
    *lists: Tensors,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    """Takes ATen's arguments, and updates the tensors or declines."""
    arrays, steps, first = lists[: 4 + amsgrad], lists[-1], lists[0][0]
    require(amsgrad or not lists[4], "largest moments are given without amsgrad")
    require(0 <= beta1 < 1 and 0 <= beta2 < 1, "a beta is not from 0 to 1")
    require(all(len(x) == len(steps) for x in arrays), "the lists have different lengths")
    tensors, key = list(itertools.chain(steps, *arrays)), (first.data_ptr(), len(steps), amsgrad)
    if (group := groups.get(key)) is None or not group.has_layouts(*tensors):
        _require_alike(arrays, steps)
        group = groups[key] = _Group(tensors, arrays[0])
    if isinstance(lr, torch.Tensor) and lr.is_cpu and lr.dim() == 0:
        lr = float(lr)
    scalars = [_scalar(x, first) if isinstance(x, torch.Tensor) else x for x in (grad_scale, found_inf, lr)]
    config = group.config._replace(decay=decay if weight_decay else None, amsgrad=amsgrad, maximize=maximize)
    betas = [x for beta in (beta1, beta2) for x in Beta(beta, 1 - beta, math.log(beta) if beta else -math.inf)]
    adam.launch(config, group.table(tensors), *scalars, weight_decay, eps, *betas, grid=group.blocks, block=THREADS)


class _Group:
    """What follows from the layouts of a call's tensors, which are the step counts and then the other lists.

    It holds none of them. Their addresses mostly repeat too, so it keeps its last table.
    """

    def __init__(self, tensors: Tensors, parameters: Tensors) -> None:
        self.has_layouts = private.layout_guard(*tensors)
        self._device = FRAMEWORK.device(parameters[0], "a parameter")
        self.config = AdamConfig(OURS[parameters[0].dtype], None, False, False, supports_pdl(target_of(self._device)))
        self._sizes, tile = list(map(torch.Tensor.numel, parameters)), self.config.tile
        *self._first_blocks, self.blocks = itertools.accumulate([ceil_div(x, tile) for x in self._sizes], initial=0)
        self._last: tuple[Any, ...] = None, None, None

    def table(self, tensors: Tensors) -> torch.Tensor:
        """Returns the kernel's table. A CUDA graph writes one of its own."""
        addresses, count, is_cuda = list(map(torch.Tensor.data_ptr, tensors)), len(self._sizes), tensors[0].is_cuda
        stream = FRAMEWORK.stream(self._device) if is_cuda else 0
        is_capturing = is_cuda and torch.cuda.is_current_stream_capturing()
        if (last := self._last)[:2] == (addresses, stream) and not is_capturing:
            return last[2]
        used = list(itertools.compress(addresses, itertools.cycle(self._sizes)))
        require(all(used) and len(set(used)) == len(used), "a tensor comes twice, or has no memory")
        require(
            not math.gcd(*addresses[count:]) % self.config.dtype.itemsize, "a tensor is not aligned to its elements"
        )
        table = _on_device(self._first_blocks + self._sizes + addresses, tensors[0]).view(-1, count)
        if not is_capturing:
            self._last = addresses, stream, table
        return table


def _require_alike(arrays: Sequence[Tensors], steps: Tensors) -> None:
    """Each test is a `map` of one of PyTorch's own functions, since there may be thousands of tensors."""
    everything, dtype = list(itertools.chain(*arrays)), arrays[0][0].dtype
    require(dtype in OURS and dtype.is_floating_point, f"{dtype} is not supported")
    require(set(map(_DTYPE, everything)) == {dtype}, "the tensors have different dtypes")
    require(len(set(map(torch.Tensor.get_device, (*everything, *steps)))) == 1, "the tensors are on different devices")
    are_counts = set(map(_DTYPE, steps)) == {torch.float32} and set(map(torch.Tensor.numel, steps)) == {1}
    require(are_counts, "a step count is not one float32")
    sizes = list(map(torch.Tensor.numel, everything))
    require(sizes == sizes[: len(steps)] * len(arrays), "a parameter and its state have different sizes")
    if not all(map(torch.Tensor.is_contiguous, everything)):
        for group in zip(*arrays, strict=True):
            if not all(map(torch.Tensor.is_contiguous, group)):
                (shape, strides), *others = set(map(geometry_of, group))
                is_dense = not others and preserved(shape, strides) == strides
                require(is_dense, "a parameter and its state are not dense in the same order")


def _scalar(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    is_right = x.dtype is torch.float32 and x.numel() == 1 and x.device == like.device
    require(is_right, "lr, grad_scale or found_inf is not one float32 on the parameters' device")
    return x.detach().view(())


def _on_device(words: list[int], like: torch.Tensor) -> torch.Tensor:
    """Returns the words as an int64 vector, written by launches in the current stream."""
    padded = (*words, *[0] * (-len(words) % _WORDS))
    vector = like.new_empty((len(padded),), dtype=torch.int64)
    for start in range(0, len(padded), _WORDS):
        _WRITE_WORDS.evaluate(padded[start : start + _WORDS], vector[start : start + _WORDS], NoSettings())
    return vector[: len(words)]
