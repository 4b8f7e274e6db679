"""Exact convolutions, and the arrays for them."""

import random
from typing import Any, NamedTuple

import torch

import tilewright as tw

from support.matmuls import assert_wrote, exact


def last(make, *shape, **keywords):
    """An array from `Kind.integers` or `Kind.out`, with its second axis innermost."""
    return make(shape[0], *shape[2:], shape[1], **keywords).movedim(-1, 1)


def convolved(x, weight, bias=None, **moves):
    """In float64, on the host."""
    function = getattr(torch.nn.functional, f"conv{weight.dim() - 2}d")
    return function(exact(x), exact(weight), None if bias is None else exact(bias), **moves)


class Case(NamedTuple):
    """The shapes of the input and the weight, and the stride, padding, dilation and groups."""

    x: tuple[int, ...]
    weight: tuple[int, ...]
    moves: dict[str, Any]

    def check(self, kind, kernel=None, channels_last=(True, True, True), out_dtype=None):
        """`channels_last` is of the input, the weight and the output. There is a bias."""
        makers = [(lambda make, *x, **y: make(*x, **y), last)[flag] for flag in channels_last]
        x, weight = makers[0](kind.integers, *self.x), makers[1](kind.integers, *self.weight)
        bias = kind.integers(self.weight[0])
        expected = convolved(x, weight, bias, **self.moves)
        out = makers[2](kind.out, *expected.shape, dtype=out_dtype)
        assert tw.conv(x, weight, bias, out=out, kernel=kernel, **self.moves) is out
        assert_wrote(out, expected)


def random_cases(seed, count, axes, channels, filters, groups=(1,), sliding=False):
    """`channels` and `filters` are the choices for a group. With `sliding` the last axis has three adjacent taps."""
    chance = random.Random(seed)
    for _ in range(count):
        taps, stride, dilation, padding = (
            [chance.choice(choices) for _ in range(axes)]
            for choices in ((1, 2, 3, 4), (1, 1, 2, 3), (1, 1, 2), range(4))
        )
        if sliding:
            taps[-1], stride[-1], dilation[-1] = 3, 1, 1
        spans = [(size - 1) * step + 1 for size, step in zip(taps, dilation, strict=True)]
        room = (40, 9, 3)[axes - 1]
        sizes = [max(span - 2 * pad, 1) + chance.randrange(room) for span, pad in zip(spans, padding, strict=True)]
        if chance.random() < 0.2:
            stride, padding = 1, "same"
        parts, depth, width = chance.choice(groups), chance.choice(channels), chance.choice(filters)
        moves = {"stride": stride, "padding": padding, "dilation": dilation, "groups": parts}
        yield Case((chance.randint(1, 3), depth * parts, *sizes), (width * parts, depth, *taps), moves)


def stand_in(*shape, dtype="bfloat16"):
    """A channels-last one."""
    return last(lambda *sizes: torch.empty(sizes, dtype=getattr(torch, dtype), device="meta"), *shape)


def layer(channels, size, images=256, dtype="bfloat16", out_dtype=None, **keywords):
    """The arguments of a 3 x 3 convolution that keeps its input's shape, on stand-ins."""
    x, weight = stand_in(images, channels, size, size, dtype=dtype), stand_in(channels, channels, 3, 3, dtype=dtype)
    out = stand_in(*x.shape, dtype=out_dtype or dtype)
    return tw.ConvArguments(x, weight, out, padding=1, **keywords)
