"""`mm` and `bmm`, with or without a term to add."""

import functools
from typing import Any

import torch

import tilewright.kernels.gemm  # noqa: F401  (registers the kernels)
from tilewright.base.options import options
from tilewright.catalog.arguments.axes import broadcast_shapes
from tilewright.catalog.arguments.fusion import Fusion, fusion_of
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.catalog.selection import plan_of
from tilewright.lang.keys import key_of
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover.entries import Entry, Job, Read, part_of, require, row_major
from tilewright.torch.takeover.promotion import class_of, require_fit

_FLOAT32 = torch.float32
_precision = torch._C._get_fp32_precision_getter


def product(name: str, rank: int) -> Entry:
    """The entry for `a @ b`, where both have `rank` axes."""

    def read(a: Any, b: Any) -> Read:
        return a.dtype is _FLOAT32 and _precision("cuda", "matmul"), (a, b)

    def prepare(precision: Any, a: Any, b: Any) -> Job:
        return Job([row_major(_shape(rank, precision, a, b), a.dtype)], functools.partial(_plan, _fusion(False)))

    return Entry(name, read, prepare)


def product_and_term(name: str, rank: int) -> Entry:
    """The entry for `beta * term + alpha * (a @ b)`."""

    def read(term: Any, a: Any, b: Any, **scales: Any) -> Read:
        precision = a.dtype is _FLOAT32 and _precision("cuda", "matmul")
        if not scales:
            return (precision, None), (term, a, b)
        alpha, beta = scales.get("alpha", 1), scales.get("beta", 1)
        return (precision, (alpha == 0, beta == 0, class_of(alpha), class_of(beta))), (term, a, b, alpha, beta)

    def prepare(settings: tuple[Any, Any], term: Any, a: Any, b: Any, *scales: float) -> Job:
        shape = _shape(rank, settings[0], a, b)
        require(term.dtype is a.dtype, "the tensors differ in dtype")
        require(broadcast_shapes(shape, tuple(term.shape)) == shape, "the shapes do not broadcast")
        for scale in scales:
            require_fit(scale, a.dtype)
        require(not scales or scales[0] != 0, "alpha is zero")
        reads_term = not scales or scales[1] != 0  # if not, even a NaN in it is ignored

        def plan(call: Call, term: Any, a: Any, b: Any, *rest: Any) -> Plan:
            if not scales:
                return _plan(_fusion(True), call, a, b, term, *rest)
            if reads_term:
                return _plan(_fusion(False, _scaled_sum, 3), call, a, b, term, *rest)
            return _plan(_fusion(False, _scaled, 1), call, a, b, rest[0], rest[-1])

        return Job([row_major(shape, a.dtype)], plan, (0,))

    return Entry(name, read, prepare)


def _shape(rank: int, precision: Any, a: Any, b: Any) -> tuple[int, ...]:
    require(a.dtype is b.dtype, "the tensors differ in dtype")
    require(a.is_floating_point(), f"{a.dtype} is not supported")
    fits = a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits, "the shapes do not match")
    if precision and a.is_cuda:
        require((precision == "tf32") == options.allow_tf32, "options.allow_tf32 differs from PyTorch's setting")
    return *a.shape[:-1], b.shape[-1]


def _scaled(total: Any, alpha: Any) -> Any:
    return total * alpha


def _scaled_sum(total: Any, term: Any, alpha: Any, beta: Any) -> Any:
    return total * alpha + term * beta


@functools.cache
def _fusion(has_bias: bool, epilogue: Any = None, count: int = 0) -> Fusion:
    return fusion_of(has_bias, None, epilogue, epilogue and key_of(epilogue, "epilogue"), count)


def _plan(fusion: Fusion, call: Call, *items: Any) -> Plan:
    return plan_of(GemmArguments._planning(part_of(call, *items), fusion, len(items) - 1, None), call)
