"""The measured calls that take a function, as a user writes them. Reach them through `user.py`."""

from typing import Any

import tilewright as tw


def with_gelu(x: Any, w: Any, bias: Any) -> Any:
    return tw.matmul(x, w.T, epilogue=lambda acc, bias: tw.math.gelu(acc + bias), epilogue_args=(bias,))


def with_gelu_tanh(x: Any, w: Any, bias: Any) -> Any:
    return tw.matmul(x, w.T, epilogue=lambda acc, bias: tw.math.gelu_tanh(acc + bias), epilogue_args=(bias,))


def adder() -> Any:
    return tw.elementwise(lambda x, y: x + y)


def gelu_operator() -> Any:
    return tw.elementwise(lambda x: tw.math.gelu(x))


def mlp(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, hidden: Any = None, out: Any = None) -> Any:
    h = tw.linear(x, w1, b1, epilogue=lambda acc: tw.math.gelu_tanh(acc), out=hidden)
    return tw.linear(h, w2, b2, epilogue=lambda acc, skip: acc + skip, epilogue_args=(x,), out=out)
