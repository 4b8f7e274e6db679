"""A change to Python state under run-time control flow is refused."""

import argparse
import collections
import dataclasses
import itertools
import types
from typing import ClassVar

import numpy as np
import pytest

from support.kernels import Refusals, assert_refused

refused = Refusals()
COUNT = 0


class Base:
    log: ClassVar = collections.deque()

    def __init__(self):
        self.total = 0


class Counter(Base):
    def bump(self):
        self.total += 1

    @staticmethod
    def bump_global():
        global COUNT
        COUNT += 1


@dataclasses.dataclass(slots=True)
class Slotted:
    total: float = 0.0


def make_counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


@refused("`counter.total` is changed under this run-time `if`")
def attribute_in_a_branch(a, b):
    counter = Counter()
    if a > b:  # refused
        counter.bump()


@refused("`items[1]` is changed under this run-time loop")
def list_item_in_a_loop(a, b):
    items = [0, 0]
    for i in range(a):  # refused
        items[1] += i


@refused("`alias[1]` is changed")
def list_grown_through_an_alias(a, b):
    alias = items = [0]
    if a:  # refused
        items += [1]
    return alias


@refused("`counter.total` is changed under this run-time `break`")
def change_after_a_break(a, b):
    counter = Counter()
    for i in range(3):  # refused
        if a == i:
            break
        counter.bump()


@refused("`counter.total` is changed under this run-time `continue`")
def change_after_a_continue(a, b):
    counter = Counter()
    for i in range(3):  # refused
        if a == i:
            continue
        counter.bump()


@refused("`box[0].total` is changed under this run-time `return`")
def change_after_a_return(a, b):
    def helper(box):  # refused
        counter, box = box[0], None
        if a:
            return
        counter.bump()

    helper([Counter()])


@refused("`total` is changed under this run-time `return`")
def outer_name_changed_by_an_inner_function_after_a_return(a, b):
    total = 0

    def helper():  # refused
        if a:
            return

        def inner():
            nonlocal total
            total = 1

        inner()

    helper()


@refused("`total` is changed under this run-time `if`")
def nonlocal_changed_by_a_call(a, b):
    total = 0

    def bump():
        nonlocal total
        total += 1

    if a:  # refused
        bump()


@refused("`count` is changed")
def another_variable_of_the_same_name(a, b):
    count, bump = 0, make_counter()
    if a:  # refused
        count += 1
        bump()


@refused("`counter.total` is changed under this run-time condition")
def change_behind_and(a, b):
    counter = Counter()
    return a > 0 and counter.bump() is None  # refused


@refused("`items[0]` is changed")
def change_in_the_test_of_a_while(a, b):
    items = [1, 2]
    while a > items.pop():  # refused
        a -= 1


@pytest.mark.parametrize(("function", "message"), refused)
def test_is_refused(function, message):
    assert_refused(function, message)


def with_attribute():
    def function():
        pass

    function.calls = 0
    return function


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (dict, lambda x: x.update(key=1)),
        (lambda: {"key": 1}, lambda x: x.clear()),
        (set, lambda x: x.add(1)),
        (lambda: ([0],), lambda x: x[0].pop()),
        (lambda: {Counter()}, lambda x: next(iter(x)).bump()),
        (lambda: bytearray(1), lambda x: x.append(1)),
        (lambda: np.zeros(2), lambda x: x.fill(1)),
        (Slotted, lambda x: setattr(x, "total", -0.0)),
        (Counter, lambda x: x.log.append(1)),
        (Counter, lambda x: x.bump_global()),
        (lambda: Counter().bump, lambda x: x()),
        (lambda: [].append, lambda x: x(1)),
        (types.SimpleNamespace, lambda x: setattr(x, "total", 1)),
        (argparse.Namespace, lambda x: setattr(x, "total", 1)),
        (collections.UserDict, lambda x: x.update(key=1)),
        (lambda: types.ModuleType("settings"), lambda x: setattr(x, "total", 1)),
        (with_attribute, lambda x: setattr(x, "calls", 1)),
        (lambda: iter([1, 2]), next),
        (lambda: (i for i in range(2)), next),
        (lambda: zip([1, 2], [3, 4], strict=True), next),
        (itertools.count, next),
        (lambda: itertools.cycle([1, 2]), next),
    ],
)
def test_any_reachable_state_is_guarded(make, change):
    def changes(a, b):
        state = make()
        for _ in range(a):  # refused
            change(state)

    assert_refused(changes, "is changed under this run-time loop")
