"""Lambdas, methods, closures and structures, in plain Python and in a kernel."""

import dataclasses
import functools
from typing import NamedTuple

import pytest

from tilewright import lang

from support.kernels import Cases

cases = Cases()


@cases.add
def lambdas_on_one_line(a, b):
    return apply(UP, a) + 10 * apply(DOWN, b) + CURRIED(a)(b) + functools.reduce(lambda x, y: x or y, (a, b))


UP, DOWN, CURRIED = lambda x: x if x > 0 else 1, lambda x: x if x < 0 else 2, lambda x: lambda y: x if y else -x


def apply(function, x, *, scale=1):
    return function(x) * scale


@dataclasses.dataclass
class Box:
    value: int


class Limiter:
    def __init__(self, limit):
        self.__limit = limit

    def __call__(self, x):
        __held = x
        if x > self.__limit:
            __held = self.__limit
        return __held

    @staticmethod
    def sign(x):
        return 1 if x > 0 else -1

    @classmethod
    def between(cls, x, y):
        return cls(y)(x) if x else 0

    @property
    @lang.function
    def positive(self):
        return self.__limit if self.__limit > 0 else 0


class Doubler(Limiter):
    def __call__(self, x):
        if x < 0:
            return 0
        return 2 * super().__call__(x)


@cases.add
def methods(a, b):
    bound = functools.partial(apply, Limiter.sign, scale=3)
    return Doubler(b)(a) + 20 * Limiter.between(a, b) + 400 * Limiter(a).positive + bound(b)


@cases.add
def closures_see_the_present_value(a, b):
    def present():
        return x

    x, total = a, 0
    for i in range(b):
        total += present()
        x = x + i
    return total + present()


@cases.add
def nonlocal_names(a, b):
    total = 0

    def add(x):
        nonlocal total
        if x > 0:
            total += x

    def add_unless(x):
        nonlocal total
        if x < -2:
            total = 500
            return
        if x > 4:
            return
        total += 1000

    add(a)
    add_unless(b)
    for i in range(b):
        total *= 2
        add(a - i)
    return total


class Pair(NamedTuple):
    low: int
    high: int


@dataclasses.dataclass(frozen=True)
class State:
    pair: Pair
    label: str = "constant"

    def __post_init__(self):
        object.__setattr__(self, "width", self.pair.high - self.pair.low)

    @functools.cached_property
    def middle(self):
        return self.pair.low + self.pair.high


@cases.add
def structures_are_carried(a, b):
    state, (x, y), total = State(Pair(0, 1)), (1, (b, 2)), 0
    total += state.middle
    for i in range(a):
        total += state.middle + state.width
        if i != b:
            state = State(Pair(state.pair.high, state.middle))
        x, y = y[0], (y[1], x + i)
    return total + state.middle * len(state.label) + x + dataclasses.astuple(Box(y[1]))[0]


@pytest.mark.parametrize("case", cases)
def test_agrees_with_python(case, device):
    cases.check(case, device)
