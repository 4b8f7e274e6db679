"""`mm` and `bmm`, with or without a term to add."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import tilewright.kernels.gemm  # noqa: F401  (registers the kernels)
from tilewright.arrays.frameworks.pytorch_private import bf16_reduction, fp16_reduction, fp32_precision
from tilewright.base.options import options
from tilewright.catalog.arguments.axes import broadcast_shapes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.epilogue import Fusion, fusion_of
from tilewright.lang.keys import key_of
from tilewright.ops.matmul.rules import matmul_shape
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover.entries import Entry, Job, Read, require, row_major
from tilewright.torch.takeover.promotion import class_of, require_fit

# PyTorch's setting for the matmuls of each dtype. Every call reads it, since a program may change it at any time.
_SETTINGS: dict[Any, Callable[[], Any]] = {
    torch.float32: functools.partial(fp32_precision, "cuda", "matmul"),
    torch.bfloat16: bf16_reduction,
    torch.float16: fp16_reduction,
}
_setting_reader = _SETTINGS.get


def matmul(name: str, rank: int) -> Entry:
    """The entry for `a @ b`, where both have `rank` axes."""

    def read(a: Any, b: Any) -> Read:
        return _setting_reader(a.dtype, bool)(), (a, b)

    def prepare(precision: Any, a: Any, b: Any) -> Job:
        return Job([row_major(_shape(rank, precision, a, b), a.dtype)], functools.partial(plan_matmul, fused(False)))

    return Entry(name, read, prepare)


def matmul_and_term(name: str, rank: int) -> Entry:
    """The entry for `beta * term + alpha * (a @ b)`."""

    def read(term: Any, a: Any, b: Any, **scales: Any) -> Read:
        precision = _setting_reader(a.dtype, bool)()
        if not scales:
            return (precision, None), (a, b, term)
        alpha, beta = scales.get("alpha", 1), scales.get("beta", 1)
        return (precision, (alpha == 0, beta == 0, class_of(alpha), class_of(beta))), (a, b, term, alpha, beta)

    def prepare(settings: tuple[Any, Any], a: Any, b: Any, term: Any, *scales: float) -> Job:
        shape = _shape(rank, settings[0], a, b)
        require(term.dtype is a.dtype, "the tensors differ in dtype")
        require(broadcast_shapes(shape, tuple(term.shape)) == shape, "the shapes do not broadcast")
        for scale in scales:
            require_fit(scale, a.dtype)
        require(not scales or scales[0] != 0, "alpha is zero")
        fusion = fused(False, _scaled_sum if scales[1] != 0 else _scaled) if scales else fused(True)
        return Job([row_major(shape, a.dtype)], functools.partial(plan_matmul, fusion), (2,))

    return Entry(name, read, prepare, repeats_self=True)


def _shape(rank: int, precision: Any, a: Any, b: Any) -> tuple[int, ...]:
    require(a.dtype is b.dtype, "the tensors differ in dtype")
    require(a.is_floating_point(), f"{a.dtype} is not supported")
    fits = a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits, "the shapes do not match")
    if a.dtype is torch.float32 and a.is_cuda:
        require((precision == "tf32") == options.allow_tf32, "options.allow_tf32 differs from PyTorch's setting")
    if a.itemsize == 2:
        # The program wants a row's bits not to depend on M, so one library must compute them for every M.
        _, allows_split_k = precision
        require(allows_split_k, "PyTorch's settings forbid split-K")
    return matmul_shape(a.shape, b.shape)


def _scaled(total: Any, term: Any, alpha: Any, beta: Any) -> Any:
    """With a beta of 0, even a NaN in the term is ignored."""
    return total * alpha


def _scaled_sum(total: Any, term: Any, alpha: Any, beta: Any) -> Any:
    return total * alpha + term * beta


@functools.cache
def fused(has_bias: bool, epilogue: Any = None) -> Fusion:
    """What follows a matmul: a bias, or an epilogue of a term and two scales, or nothing."""
    return fusion_of(has_bias, None, epilogue, epilogue and key_of(epilogue, "epilogue"), 3 if epilogue else 0)


def plan_matmul(fusion: Fusion, call: Call, *items: Any) -> Plan:
    """The call's values are in the order of `tw.linear`'s, which tuning counts on."""
    return plan_of(GemmArguments.from_call(call, fusion, len(items) - 1, None), call)
