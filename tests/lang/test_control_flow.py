"""Each case runs in plain Python and in a kernel, on the same inputs."""

import contextlib
import types

import numpy as np
import pytest
import torch

from tilewright import lang
from tilewright.lang.trace import current

from support.kernels import Cases, launch, mapped

cases = Cases()


@cases.add
def if_elif_else(a, b):
    if a > b:
        x = 1
    elif a == b:
        x = a * 2
    elif a < -3:
        x = b
        if b % 2:
            x = -x
    else:
        x = 7
    return x


@cases.add
def early_returns(a, b):
    if a < 0:
        return -1
    for i in range(3):
        if b == i:
            return 10 + i
    for i in range(a):
        if i * b > 9:
            return i
    return a + b


@cases.add
def every_arm_returns(a, b):
    while True:
        if a > b:
            return a
        else:
            return b + 100


@cases.add
def greatest_common_divisor(a, b):
    while b:
        a, b = b, a % b
    return a


@cases.add
def endless_loop_with_break(a, b):
    steps = 0
    while True:
        steps += 1
        if a + steps * 3 > b:
            break
    return steps


@cases.add
def while_that_starts_as_a_constant(a, b):
    i = total = 0
    while i < 10:
        total += i
        i += 2 if a > i else 3
        if i == b:
            continue
        total *= 2
    return total


@cases.add
def ranges(a, b):
    total = 0
    for i in range(a, b):
        total = total * 2 + i
    for i in range(a, b, -2):
        total += i * i
    if b != 0:
        for i in range(-a, a, b):
            total -= i
    return total


@cases.add
def index_outlives_its_loop(a, b):
    i = -50
    for i in range(a):
        if i == b:
            break
    return i


@cases.add
def index_and_bound_are_reassigned(a, b):
    total = 0
    for i in range(a):
        i += b
        a -= 1
        total += i
    return total + a


@cases.add
def break_and_continue(a, b):
    total = 0
    for i in range(a):
        for j in range(5):
            if j == b:
                continue
            if j > i:
                break
            total += j
        if total > 20:
            break
        if i % 2:
            continue
        total += 1
    return total


@cases.add
def plain_jumps_after_run_time_ones(a, b):
    total = 0
    for i in range(6):
        if i == a:
            break
        if i == 1:
            continue
        if i == b:
            continue
        if i == 4:
            break
        total += 1 << i
    return total


@cases.add
def loop_else(a, b):
    total = 0
    for _ in range(a):
        total += b
    else:
        total += 100
    while b > 0:
        b -= 3
    else:
        total += b
    for i in range(3):
        if i == 1:
            break
    else:
        total = 0
    return total


@cases.add
def boolean_operators_give_an_operand(a, b):
    return (a and b) + 10 * (a or b) + 100 * (not a) + 1000 * ((a > 2 and b) or 5)


@cases.add
def short_circuits_skip_effects(a, b):
    calls = lang.Variable(0) if isinstance(a, lang.Value) else types.SimpleNamespace(value=0)

    def counted(x):
        calls.value += 1
        return x

    hit = 50 if counted(a > 0) and (counted(b > 0) or not counted(a > 4)) else 0
    within = counted(-3) < counted(a) <= counted(b) != counted(4)
    return calls.value + hit + 100 * within


@cases.add
def membership(a, b):
    return (
        (a in (1, 2, b))
        + 2 * (b not in {0, -3})
        + 4 * (a in range(2, 7, 2))
        + 8 * (a in [b][1:])
        + 16 * (a is not None)
    )


@cases.add
def conditional_expressions(a, b):
    x, y = (a, 1) if a > b else (2, b) if b > 3 else (0, 0)
    return 10 * x + y + sum([i if a > i else -b for i in range(3)])


@cases.add
def walrus(a, b):
    if (difference := a - b) > 0:
        difference *= 2
    while (b := b - 2) > 0:
        difference += b
    return difference + b


@cases.add
def builtins(a, b):
    quotient, rest = divmod(a, 3)
    return min(a, b, 3) + 10 * max([a, b]) + 100 * abs(b) + quotient * rest + max(1, -2, key=abs)


@cases.add
def a_copy_keeps_its_value(a, b):
    before = a
    pair = (a, b)
    for _ in range(b):
        previous = a
        a += 1
        before += a - previous - 1
    if b > 2:
        a *= 3
    return 100 * before + 10 * pair[0] + a


@cases.add
def types_widen_in_a_loop(a, b):
    total, seen, big, later = 0, False, 0, 0
    for i in range(a):
        later = total
        total += i * 0.5
        seen += b > i
        big = 2**40
    return total + seen + big // 2**38 + later


@cases.add
def python_floats_keep_their_precision(a, b):
    x = 0.1 if b > 0 else 0.7
    y = 0.3
    for _ in range(a):
        x, y = x * 3, y / 7
    return x / y


@cases.add
def temporaries_may_change_type(a, b):
    t, total = (a, b, "three"), 0
    for i in range(a):
        t = [i, b]
        total += t[0] * t[1]
    return total


@cases.add
def returns_from_a_loop_that_is_traced_twice(a, b):
    total = 0
    for i in range(a):
        if i == b:
            return total
        total += 0.5
    return -1.0


@cases.add
def plain_python_runs_while_tracing(a, b):
    table = {name: len(name) for name in ("x", "yy")}
    try:
        table["zzz"] += 1
    except KeyError:
        table["zzz"] = 3
    with contextlib.nullcontext(2) as scale:
        if a > b:
            a *= scale
    match table["yy"]:
        case 2 if scale:
            b += 1
    return sum(a * x + b for x in table.values())


@cases.add
def recursion_to_a_constant_depth(a, b, depth=3):
    if depth == 0 or a > b:
        return depth
    return 2 * recursion_to_a_constant_depth(a + 2, b, depth - 1) + 1


@pytest.mark.parametrize("case", cases)
def test_agrees_with_python(case, device):
    cases.check(case, device)


def test_a_kernel_returns_early(device):
    def clear_until(x, limit):
        row = lang.thread_index()
        if row == 1:
            return
        for column in range(x.shape[1]):
            if row + column >= limit:
                return
            x[row, column] = 0

    x = torch.ones(3, 4, dtype=torch.int32, device=device)
    launch(clear_until, x, 3, block=3)
    assert x.tolist() == [[0, 0, 0, 1], [1, 1, 1, 1], [0, 1, 1, 1]]


def test_python_numbers_take_the_type_that_a_loop_gives_them(device):
    def sums(n, half, double):
        count, narrow, wide, lanes = 0, 0.0, 0.1, 0.0
        for i in range(n):
            for _ in range(i):
                count += i * 2**32
            narrow += half
            wide += double
            lanes += lang.line([half, 1])
        return count, narrow, wide, lanes[1]

    results = mapped(sums, device, np.array([3]), np.array([1025], np.float16), np.array([2.0**-40]))
    assert [x.dtype for x in results] == [np.int64, np.float32, np.float64, np.float32]
    assert [x[0] for x in results] == [5 * 2**32, 3075, 0.1 + 2.0**-40 + 2.0**-40 + 2.0**-40, 3]


def test_tracing_a_loop_again_allocates_shared_memory_once(device):
    def twice(out, n):
        total = 0
        for i in range(n):
            scratch = lang.shared(lang.int64, 100)
            scratch[i] = i
            total += scratch[i]
        out[0], out[1] = total, current().shared_bytes

    out = torch.zeros(2, dtype=torch.int64, device=device)
    launch(twice, out, 5)
    assert out.tolist() == [10, 800]
