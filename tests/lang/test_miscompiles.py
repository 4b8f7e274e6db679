"""Python that cannot keep its meaning at run time is refused at the user's line."""

import contextlib
import enum
import gc
import math
import weakref

import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.lang import trace

from support.kernels import Refusals, assert_refused, error_of

refused = Refusals()


class Mode(enum.IntEnum):
    OFF = 0
    ON = 1


@refused("`x` is int32 or unset, depending on the path through the run-time `if`")
def name_set_in_one_branch(a, b):
    if a:
        x = b
    return x  # refused


@refused("`x` is unset or int32")
def name_deleted_in_one_branch(a, b):
    x = b
    if a:
        del x
    return x  # refused


@refused("`x` is set in the run-time loop on line")
def name_set_only_in_a_loop(a, b):
    for i in range(a):
        x = i
    return x  # refused


@refused("`x` is int32 or float32, depending on the pass of the run-time loop")
def integer_becomes_a_float_in_a_loop(a, b):
    x = b
    for _ in range(a):
        x = x / 2  # refused


@refused("`x` is int32 or float32, depending on the pass")
def changed_type_leaves_by_a_break(a, b):
    x = y = b
    for i in range(a):
        if i == 2:
            y = x  # refused
            break
        x = i / 2
    return y


@refused("`x` is int32 or float32, depending on the pass")
def changed_type_leaves_by_a_return(a, b):
    x = b
    for i in range(a):
        if i == 2:
            return x  # refused
        x = i / 2
    return 0


@refused("`x` is float32 or int32, depending on the path")
def float_or_integer_by_branch(a, b):
    x = a
    if b:
        x = a / 2
    return x  # refused


@refused("`items` is a tuple of 0 or a tuple of 1")
def tuple_grows_in_a_loop(a, b):
    items = ()
    for i in range(a):
        items = (*items, i)  # refused


@refused("is a NoneType before it")
def none_before_a_loop(a, b):
    best = None
    for i in range(a):
        best = i if best is None else best  # refused


@refused("`word` is 'yes' or 'no'")
def string_by_branch(a, b):
    word = "no"
    if a:
        word = "yes"
    return len(word)  # refused


@refused("`x` is 300 or uint8")
def literal_too_large_for_the_other_branch(a, b):
    x = b.to(lang.uint8)
    if a:
        x = 300
    return x  # refused


@refused("the result of this function is int32 or None")
def return_on_one_path(a, b):
    def helper():  # refused
        if a:
            return b

    helper()


@refused("`is` cannot compare")
def identity_of_a_merged_constant(a, b):
    mode = Mode.OFF
    if a:
        mode = Mode.ON
    return mode is Mode.ON  # refused


@refused("`match` needs a constant")
def match_on_a_value(a, b):
    match a > b:  # refused
        case True:
            return 1


@refused("Python needs the number")
def refusal_caught_by_the_kernel(a, b):
    try:
        return int(a)  # refused
    except Exception:
        return 0


@refused("`x` is 1 or unset")
def unset_name_caught_by_the_kernel(a, b):
    if a:
        x = 1
    try:
        return x  # refused
    except NameError:
        return 0


@refused("a run-time `return` cannot leave a `try` or `with` block")
def jump_out_of_a_with(a, b):
    with contextlib.nullcontext():
        if a:
            return  # refused


@refused("an exception was raised under run-time control flow and caught outside it")
def exception_leaves_a_branch(a, b):
    if b:  # refused
        with contextlib.suppress(ValueError):
            if a:
                raise ValueError


@refused("ValueError: negative")
def raise_in_a_branch(a, b):
    if a < 0:
        raise ValueError("negative")  # refused


@refused("a loop with a run-time `break` cannot have an `else`")
def else_after_a_break(a, b):
    for i in range(3):  # refused
        if a == i:
            break
    else:
        b += 1


@refused("was computed inside a run-time branch or loop")
def value_leaves_its_branch_in_a_list(a, b):
    if a:
        items = [b + 1]
    else:
        return 0
    return items[0] + 1  # refused


@refused("Python needs the truth")
def property_without_the_decorator(a, b):
    class Signed:
        @property
        def sign(self):
            return 1 if a > 0 else -1  # refused

    return Signed().sign


@pytest.mark.parametrize(("function", "message"), refused)
def test_is_refused(function, message):
    assert_refused(function, message)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: bool(a), "Python needs the truth of <int32"),
        (lambda a, b: any([a, b]), "Python needs the truth"),
        (lambda a, b: sorted([a, b]), "Python needs the truth"),
        (lambda a, b: (a, b) == (b, a), "Python needs the truth"),
        (lambda a, b: [i for i in range(3) if a > i], "Python needs the truth"),
        (lambda a, b: "ab"[a], "Python needs the number"),
        (lambda a, b: math.exp(a), "Python needs the number"),
        (lambda a, b: round(a / b), "Python needs the number"),
        (lambda a, b: {0: 1}.get(a), "unhashable"),
        (lambda a, b: (a > b) is True, "`is` cannot compare"),
        (lambda a, b: [i for i in range(a)], "works only directly in a `for` statement"),  # noqa: C416
        (lambda a, b: 1 if range(a) else 0, "works only directly in a `for` statement"),
        (lambda a, b: 1 if lang.line([a, b]) else 0, "differs by lane"),
        (lambda a, b: a if b else None, "this expression is int32 or None"),
        (lambda a, b: a + 2**31, "the literal 2147483648 does not fit in int32"),
        (lambda a, b: a.to(lang.uint8) + -1, "the literal -1 does not fit in uint8"),
        (lambda a, b: a / b * 1e39, "does not fit in float32"),
        (lambda a, b: lang.loop(0, a, 0), "step must not be zero"),
        (lambda a, b: lang.loop(a, unroll=b), "unroll must be a constant"),
    ],
)
def test_expression_is_refused(function, message):
    assert_refused(function, message)


def test_the_unroll_limit(monkeypatch):
    def long(a, b):
        for _ in range(10**9):
            a += b

    def endless(a, b):
        while True:  # refused
            pass

    monkeypatch.setattr(trace, "MAX_OPERATIONS", 1001)
    assert "unrolls to more than 1,001 operations" in error_of(long)
    assert_refused(endless, "use tw.lang.loop in place of range")


def test_a_value_from_another_kernel_is_refused():
    kept = []

    def keeps(a, b):
        kept.append(a)
        raise ValueError

    error_of(keeps)
    assert_refused(lambda a, b: kept[0] + a, "or in another kernel")


def test_a_kernel_returns_nothing():
    with pytest.raises(tw.CompileError, match=r"test_miscompiles.py:\d+: a kernel returns nothing"):
        tw.kernel(lambda x: x[0]).launch(torch.zeros(1), grid=1, block=1)


def test_the_language_is_refused_outside_a_kernel():
    with pytest.raises(tw.CompileError, match="call it inside a kernel"):
        lang.thread_index()


def test_tracing_control_flow_keeps_no_argument_alive(device):
    @tw.kernel
    def branching(x):
        for i in range(x.shape[0]):
            if i == 2 or x[i] > 5:
                return
            x[i] = 1

    x = torch.zeros(4, device=device)
    reference = weakref.ref(x)
    gc.disable()
    try:
        branching.launch(x, grid=1, block=1)
        assert x.tolist() == [1, 1, 0, 0]
        del x
        assert reference() is None
    finally:
        gc.enable()
