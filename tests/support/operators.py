"""Every array function, with inputs for it and what it must give. Tests that hold for all of them run over this table.

An entry's call and its reference take the same names. The reference gets float64 tensors for floats and for
`Quantized`, and int64 ones for integers.
"""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import tilewright as tw

from support.grouped import by_groups
from support.matmuls import generator
from support.quantizing import storage
from support.rows import rotated
from support.scaled import COARSE, FINE, INT8_ROWS, ROWS

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
NUMBERS = (*FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
ANY = (*NUMBERS, torch.bool)
FACTORS = (*FLOATS, torch.int8)

INT4 = tw.QuantFormat("int4", (1, 32), zero_points=True)
EPS = 0.125


class Data:
    """Makes an entry's inputs on the host: `m` rows of `k`, and for a matmul `n` columns, under the axes of `batch`.

    They are small integers under scales that are powers of two, so sums of their products are exact. With a `seed`,
    `choice` picks at random, and otherwise the first.
    """

    def __init__(self, m, n, k, dtype, batch=(), seed=None):
        self.m, self.n, self.k, self.dtype, self.batch = m, n, k, dtype, batch
        self._generator, self._chance = generator(seed or 0), None if seed is None else random.Random(seed)

    def choice(self, *options):
        return options[0] if self._chance is None else self._chance.choice(options)

    def indices(self, limit, *shape):
        return torch.randint(max(limit, 1), shape, generator=self._generator)

    def array(self, *shape, dtype=None):
        dtype = dtype or self.dtype
        return (self.indices(7, *shape) - 3 if dtype.is_signed else self.indices(4, *shape)).to(dtype)

    def rows(self):
        return self.array(*self.batch, self.m, self.k)

    def quantized(self, fmt, *shape):
        blocks, stored = fmt.scales_shape(shape), fmt.values_shape(shape)
        values = self.indices(256, *stored).byte() if fmt.dtype == "int4" else self.array(*stored, dtype=storage(fmt))
        zeros = self.indices(16, *blocks).byte() if fmt.zero_points else None
        scales = 2.0 ** (self.indices(3, *blocks) - 1)
        return tw.Quantized(values, scales, fmt, zero_points=zeros, dtype=self.dtype, shape=shape)


class Operator(NamedTuple):
    """`inputs(data)` gives arrays and settings by name, and `call` takes them and `out`.

    `results(dtype)` has a dtype or a `QuantFormat` for each result. One that is `exact` equals the reference, rounded
    once. One that is `typical` stands for its kernel family where a test compiles too much to take every entry.
    """

    function: Callable[..., Any]
    inputs: Callable[[Data], dict[str, Any]]
    reference: Callable[..., Any]
    call: Callable[..., Any] | None = None  # by default the function itself
    results: Callable[[torch.dtype], tuple[Any, ...]] = lambda dtype: (dtype,)
    dtypes: tuple[torch.dtype, ...] = FLOATS
    exact: bool = True
    allocates: bool = True
    traces: bool = True  # under torch.compile, with no graph break
    differentiable: bool = False
    constants: tuple[str, ...] = ()  # These floats have no gradient.
    typical: bool = False

    def quantizing(self, fmt, **changes):
        """The same with `quantize=`."""
        return self._replace(
            call=lambda **named: (self.call or self.function)(**named, quantize=fmt),
            results=lambda dtype: (fmt, *self.results(dtype)[1:]),
            **{"dtypes": FLOATS, "differentiable": False, "typical": False} | changes,
        )


def _matmul(function, inputs, reference, **more):
    more = {"dtypes": FACTORS, "results": lambda dtype: (dtype if dtype.is_floating_point else torch.int32,)} | more
    return Operator(function, inputs, reference, **more)


def _linear(d, x, weight):
    return {"x": x, "weight": weight, "bias": d.array(d.n)}


def _affine(x, weight, bias):
    return x @ weight.mT + bias


def _grouped(d, x, make):
    groups = d.choice(3, 1, 7)
    ends = d.indices(d.m + 1, groups).sort().values.to(d.choice(torch.int32, torch.int64))
    ends[-1] = d.choice(max(d.m - 1, int(ends[-1])), d.m)
    return {"x": x, "w": make(groups, d.n, d.k).mT, "ends": ends, "bias": d.array(groups, d.n)}


def _convolution(d):
    axes, groups = d.choice(2, 1, 3), d.choice(1, 1, 2)
    taps, sizes = (d.choice(2, 1, 3), 3, 1)[:axes], (d.choice(3, 5, 6), 5, 2)[:axes]
    return {
        "x": d.array(-(-d.m // 16), *sizes, d.k * groups).movedim(-1, 1),
        "weight": d.array(d.n * groups, *taps, d.k).movedim(-1, 1),
        "bias": d.array(d.n * groups),
        "stride": d.choice(1, 2),
        "padding": 1,
        "dilation": d.choice(1, 2),
        "groups": groups,
    }


def _convolved(x, weight, bias, stride, padding, dilation, groups):
    """PyTorch's own refuses some empty arrays."""
    axes, (filters, channels) = weight.ndim - 2, weight.shape[:2]
    x = F.pad(x, (padding,) * 2 * axes)
    for axis, taps in enumerate(weight.shape[2:], 2):
        x = x.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    patches = x.flatten(-axes).unflatten(1, (groups, channels))
    sums = torch.einsum("ngc...t,gfct->n...gf", patches, weight.flatten(2).unflatten(0, (groups, filters // groups)))
    return (sums.flatten(-2).contiguous() + bias).movedim(-1, 1)


def _attention(d):
    """There are `m` queries and `k` keys. Under this scale each weight is a power of two, which any dtype holds."""
    batch, heads = math.prod(d.batch), min(d.n, 2)
    q, k, v = (d.array(batch, *x, 8) for x in ((heads, d.m), (1, d.k), (1, d.k)))
    return {"q": q, "k": k, "v": v, "scale": math.log(2)}


def _along(d):
    return {"x": d.rows(), "axis": d.choice(-1, 0, -2)}


def _reduction(function, reference, axes=(-1, 0, -2, (0, -1), None), **more):
    def inputs(d):
        return {"x": d.rows(), "axis": d.choice(*axes), "keepdims": d.choice(False, True)}

    more = {"dtypes": ANY, "differentiable": True} | more
    return Operator(function, inputs, lambda x, axis, keepdims: reference(x, dim=axis, keepdim=keepdims), **more)


def _position(function, reference):
    wide = {"results": lambda _: (torch.int64,), "differentiable": False}
    return _reduction(function, reference, (-1, 0, -2, None), **wide)


def _ranked(d):
    named = _along(d)
    size = named["x"].shape[named["axis"]]
    return named | {"k": min(d.choice(3, 1, size), size)}


def _largest(x, axis, k):
    return tuple(y.narrow(axis, 0, k) for y in x.sort(dim=axis, descending=True, stable=True))


def _draws(d):
    """The uniform numbers lie far from any sum of a few equal probabilities."""
    uniform = (2 * d.indices(4, *d.batch, d.m) + 1).to(d.dtype) / 8 + 2.0**-7
    return {"logits": d.rows(), "uniform": uniform, "top_k": d.choice(3, 1, 1000)}


def _drawn(logits, uniform, top_k):
    kept = logits >= logits.topk(min(top_k, logits.shape[-1])).values[..., -1:]
    p = logits.masked_fill(~kept, -math.inf).softmax(-1)
    reached = (p > 0) & (p.cumsum(-1) - p <= uniform.nan_to_num(0).clamp(min=0)[..., None])
    drawn = (reached * torch.arange(logits.shape[-1], device=logits.device)).amax(-1)
    return torch.where(logits.amax(-1).isfinite(), drawn, logits.argmax(-1))


def _smooth(function, inputs, reference, **more):
    return Operator(function, inputs, reference, exact=False, differentiable=True, **more)


def _normed(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _classes(d, reductions):
    target = d.indices(d.k, *d.batch, d.m).masked_fill(d.indices(8, *d.batch, d.m) == 0, -100)
    return {
        "logits": d.rows(),
        "target": target.to(d.choice(torch.int64, torch.int32)),
        "axis": -1,
        "reduction": d.choice(*reductions),
        "label_smoothing": d.choice(0.0, 0.25),
    }


def _loss(logits, target, axis, **settings):
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **settings)
    return losses.view(target.shape) if losses.ndim else losses


def _rotation(d):
    """There are `m` tokens, and heads of `k` elements, of which some may stay as they are."""
    batch, pairs, rows = math.prod(d.batch), d.k // d.choice(5, 2), d.m + 3
    positions = d.indices(rows, *d.choice((batch,), ()), d.m).to(d.choice(torch.int64, torch.int32))
    return {
        "x": d.array(batch, d.m, min(d.n, 3), d.k).transpose(1, 2),
        "cos": d.array(rows, pairs),
        "sin": d.array(rows, pairs),
        "positions": d.choice(positions, None),
        "interleaved": d.choice(False, True),
    }


def _write(function, inputs, reference, call, **more):
    return Operator(function, inputs, reference, call, dtypes=ANY, allocates=False, traces=False, **more)


def _filled(d, value):
    return {"shape": (*d.batch, d.m, d.k), "value": value}


def _full(shape, value):
    return torch.full(shape, float(value), dtype=torch.float64)


def _skip(acc, scale, skip):
    return tw.math.relu(acc * scale) + skip


_multiply_add = tw.elementwise(lambda x, y, z: (x * y + z, tw.math.maximum(x, z)))

OPERATORS = {
    "matmul": _matmul(
        tw.matmul,
        lambda d: {"a": d.rows(), "b": d.array(*d.choice((), d.batch), d.k, d.n)},
        lambda a, b: a @ b,
        differentiable=True,
    ),
    "matmul_epilogue": _matmul(
        tw.matmul,
        lambda d: {"a": d.rows(), "b": d.array(d.k, d.n), "scale": d.array(d.m, 1), "skip": d.array(d.m, d.n)},
        lambda a, b, scale, skip: (a @ b * scale).relu() + skip,
        call=lambda a, b, scale, skip, out: tw.matmul(a, b, epilogue=_skip, epilogue_args=(scale, skip), out=out),
        traces=False,
        typical=True,
    ),
    "matmul_fp8": Operator(
        tw.matmul,
        lambda d: {"a": d.quantized(ROWS, *d.batch, d.m, d.k), "b": d.quantized(ROWS, d.n, d.k).mT},
        lambda a, b: a @ b,
    ),
    "linear": _matmul(tw.linear, lambda d: _linear(d, d.rows(), d.array(d.n, d.k)), _affine, differentiable=True),
    "linear_swiglu": _smooth(
        tw.linear,
        lambda d: {"x": d.rows(), "weight": d.array(2 * d.n, d.k), "activation": "swiglu"},
        lambda x, weight, activation: F.silu(x @ weight[: len(weight) // 2].T) * (x @ weight[len(weight) // 2 :].T),
    ),
    "linear_fp8": Operator(
        tw.linear,
        lambda d: _linear(d, d.quantized(FINE, *d.batch, d.m, d.k), d.quantized(COARSE, d.n, d.k)),
        _affine,
    ),
    "linear_int4": Operator(
        tw.linear, lambda d: _linear(d, d.rows(), d.quantized(INT4, d.n, d.k)), _affine, typical=True
    ),
    "grouped_matmul": _matmul(
        tw.grouped_matmul,
        lambda d: _grouped(d, d.array(d.m, d.k), d.array),
        by_groups,
        differentiable=True,
        typical=True,
    ),
    "grouped_matmul_fp8": Operator(
        tw.grouped_matmul,
        lambda d: _grouped(d, d.quantized(FINE, d.m, d.k), lambda *shape: d.quantized(COARSE, *shape)),
        by_groups,
    ),
    "conv": _matmul(tw.conv, _convolution, _convolved, typical=True),
    "attention": _smooth(tw.attention, _attention, lambda q, k, v, scale: (q @ k.mT * scale).softmax(-1) @ v),
    "quantize": Operator(
        tw.quantize,
        lambda d: {"x": d.rows(), "fmt": FINE},
        lambda x, fmt: x,
        results=lambda _: (FINE,),
        typical=True,
    ),
    "quantize_tiles": Operator(
        tw.quantize, lambda d: {"x": d.rows(), "fmt": COARSE}, lambda x, fmt: x, results=lambda _: (COARSE,)
    ),
    "quantize_int4": Operator(
        tw.quantize, lambda d: {"x": d.rows(), "fmt": INT4}, lambda x, fmt: x, results=lambda _: (INT4,)
    ),
    "dequantize": Operator(
        tw.Quantized.dequantize,
        lambda d: {"q": d.quantized(d.choice(INT4, COARSE, INT8_ROWS, INT4.mT), *d.batch, d.m, d.k)},
        lambda q: q,
        call=lambda q, out: q.dequantize(out=out),
    ),
    "elementwise": Operator(
        tw.elementwise,
        lambda d: {"x": d.rows(), "y": d.array(d.k), "z": d.array(d.m, d.choice(d.k, 1))},
        lambda x, y, z: (x * y + z, torch.maximum(x, z)),
        call=lambda x, y, z, out: _multiply_add(x, y, z, out=out),
        results=lambda dtype: (dtype, dtype),
        dtypes=NUMBERS,
        traces=False,
        typical=True,
    ),
    "zero_": _write(tw.zero_, lambda d: _filled(d, 0), _full, lambda shape, value, out: tw.zero_(out)),
    "fill_": _write(tw.fill_, lambda d: _filled(d, 3), _full, lambda shape, value, out: tw.fill_(out, value)),
    "copy_": _write(
        tw.copy_,
        lambda d: {"src": d.array(*d.batch, d.m, d.k, dtype=d.choice(d.dtype, torch.uint8, torch.bool))},
        lambda src: src,
        lambda src, out: tw.copy_(out, src),
    ),
    "sum": _reduction(
        tw.sum, torch.sum, results=lambda dtype: (dtype if dtype.is_floating_point else torch.int64,), typical=True
    ),
    "mean": _reduction(tw.mean, torch.mean, dtypes=FLOATS, exact=False),
    "var": _smooth(
        tw.var,
        lambda d: _along(d) | {"correction": d.choice(0, 1)},
        lambda x, axis, correction: x.var(axis, correction=correction),
    ),
    "amax": _reduction(tw.amax, lambda x, dim, keepdim: x.amax(() if dim is None else dim, keepdim)),
    "amin": _reduction(tw.amin, lambda x, dim, keepdim: x.amin(() if dim is None else dim, keepdim)),
    "argmax": _position(tw.argmax, torch.argmax),
    "argmin": _position(tw.argmin, torch.argmin),
    "topk": Operator(
        tw.topk, _ranked, _largest, results=lambda dtype: (dtype, torch.int64), dtypes=ANY, differentiable=True
    ),
    "sample": Operator(tw.sample, _draws, _drawn, results=lambda _: (torch.int64,)),
    "softmax": _smooth(tw.softmax, _along, lambda x, axis: x.softmax(axis)),
    "log_softmax": _smooth(tw.log_softmax, _along, lambda x, axis: x.log_softmax(axis)),
    "rms_norm": _smooth(tw.rms_norm, lambda d: {"x": d.rows(), "weight": d.array(d.k), "eps": EPS}, _normed),
    "add_rms_norm": _smooth(
        tw.add_rms_norm,
        lambda d: {"x": d.rows(), "residual": d.rows(), "weight": d.array(d.k), "eps": EPS},
        lambda x, residual, weight, eps: (_normed(x + residual, weight, eps), x + residual),
        results=lambda dtype: (dtype, dtype),
        typical=True,
    ),
    "layer_norm": _smooth(
        tw.layer_norm,
        lambda d: {"x": d.rows(), "weight": d.array(d.k), "bias": d.array(d.k), "eps": EPS},
        lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    ),
    "rope": Operator(tw.rope, _rotation, rotated, differentiable=True, constants=("cos", "sin")),
    "cross_entropy": _smooth(tw.cross_entropy, lambda d: _classes(d, ("mean", "sum")), _loss),
    "cross_entropy_each": _smooth(tw.cross_entropy, lambda d: _classes(d, ("none",)), _loss),
}
OPERATORS |= {
    f"{name}_quantizing": OPERATORS[name].quantizing(fmt)
    for name, fmt in [
        *[("linear", FINE), ("grouped_matmul", FINE), ("conv", INT8_ROWS)],
        *[("rms_norm", FINE), ("add_rms_norm", INT4), ("layer_norm", INT8_ROWS)],
    ]
}
