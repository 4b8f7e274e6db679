"""The derivatives of users' functions, through `tw.elementwise`, beside PyTorch's autograd in float64."""

import inspect
import itertools
import random
import runpy
import types

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import lang

from support.gradients import assert_as_accurate_as_pytorch, assert_same, leaves, outcome

# These are PyTorch's forms of `tw.math`.
TORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in tw.math.__all__ if hasattr(torch, name)},
    fma=lambda a, b, c: a * b + c,
    gelu=F.gelu,
    gelu_tanh=lambda x: F.gelu(x, approximate="tanh"),
    silu=F.silu,
)
SMOOTH = [name for name in tw.math.__all__ if not name.startswith("is") and name not in ("where", "clamp")]


def arity(name):
    return len(inspect.signature(getattr(tw.math, name)).parameters)


def grid(device, values, count):
    """Every combination of `values`, as `count` leaves."""
    columns = zip(*itertools.product(values, repeat=count), strict=True)
    return [torch.tensor(x, dtype=torch.float64, device=device, requires_grad=True) for x in columns]


def assert_alike(function, inputs, **tolerances):
    """`function` takes a namespace of mathematical functions, and then the inputs."""
    ours = tw.elementwise(lambda *x: function(tw.math, *x))
    assert_same(outcome(ours, *inputs), outcome(lambda *x: function(TORCH, *x), *inputs), **tolerances)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_function_of_tw_math(device, count):
    """Each function has inputs of its own, so no error can hide behind another."""
    names = [name for name in SMOOTH if arity(name) == count]
    for start in range(0, len(names), 16 // count):
        part = tuple(names[start : start + 16 // count])
        inputs = [x for _ in part for x in grid(device, (0.125, 0.3, 0.85), count)]

        def each(m, *x, part=part):
            results = [getattr(m, name)(*x[i * count : (i + 1) * count]) for i, name in enumerate(part)]
            return tuple(results) if len(results) > 1 else results[0]

        assert_alike(each, inputs)


KINKS = {
    "relu and abs": lambda m, a, b: (m.relu(a), abs(b)),
    "maximum and minimum": lambda m, a, b: (m.maximum(a, b), m.minimum(a, b)),
    "Python's operators": lambda m, a, b: (a % (b + 4), -a / (b + 4), a**3 - b**0),
    "powers": lambda m, a, b: abs(a) ** (b + 2),
    "a power of zero": lambda m, a, b: (a + 1) ** (b + 1) + 2**b,
    "signs": lambda m, a, b: m.copysign(a, b),
    "a root of ReLU": lambda m, a, b: m.sqrt(m.relu(a)) * b,
    "rounding": lambda m, a, b: (m.floor(a) * b, a.to(torch.int32) * b),
}


@pytest.mark.parametrize("name", KINKS)
def test_kinks_follow_pytorch(device, name):
    assert_alike(KINKS[name], grid(device, (-1.0, 0.0, 1.0, 1.5), 2))


def test_a_clamp_passes_the_gradient_at_its_bounds(device):
    x, low, high = (torch.tensor(x, device=device, requires_grad=True) for x in ([-2.0, -1, 0, 1, 2], -1.0, 1.0))
    tw.elementwise(tw.math.clamp)(x, low, high).sum().backward()
    assert (x.grad.tolist(), low.grad.item(), high.grad.item()) == ([0, 1, 1, 1, 0], 1, 1)


def guarded_by_if(x):
    if x > 0:
        return tw.math.sqrt(x)
    return 2 * x


@pytest.mark.parametrize("function", [guarded_by_if, lambda x: tw.math.where(x > 0, tw.math.sqrt(x), 2 * x)])
def test_the_branch_not_taken_leaks_no_nan(device, function):
    x = torch.tensor([-4.0, 0, 4], device=device, requires_grad=True)
    tw.elementwise(function)(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 0.25]


def test_inputs_that_broadcast_and_those_with_no_gradient(device):
    def function(m, number, x, row, column, scalar, unused, count):
        return m.tanh(x * row + column) * scalar * count + number, x + row

    inputs = [*leaves(device, (3, 4, 5), (5,), (3, 1, 1), (), (4, 5)), torch.arange(5, device=device)]
    ours = outcome(lambda *x: tw.elementwise(lambda *x: function(tw.math, *x))(0.5, *x), *inputs)
    assert_same(ours, outcome(lambda *x: tuple(y + 0 * x[4] for y in function(TORCH, 0.5, *x)), *inputs))


def test_results_that_are_unused_or_are_no_floats(device):
    (x,) = leaves(device, (7,))
    is_positive, _, square = tw.elementwise(lambda x: (x > 0, tw.math.log(x - 100), x * x))(x)
    assert not is_positive.requires_grad
    assert torch.equal(torch.autograd.grad(square.sum(), x)[0], 2 * x)


def test_a_gradient_lies_in_memory_as_its_input_does(device):
    x = leaves(device, (2, 3, 4, 5))[0].detach().permute(0, 3, 1, 2).requires_grad_()
    assert outcome(tw.elementwise(tw.math.sin), x)[1].stride() == x.stride()


def test_only_what_the_derivative_reads_is_kept(device):
    x, y, z = leaves(device, (8,), (8,), (8,))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        result = tw.elementwise(lambda x, y, z: 3 * x + y * y - z)(x, y, z)
    assert [x.data_ptr() for x in kept] == [y.data_ptr()]
    assert_same(torch.autograd.grad(result.sum(), (x, y, z)), [3 + 0 * x, 2 * y, -1 + 0 * z])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_narrow_gradients_are_as_accurate_as_pytorchs(device, dtype):
    def function(m, x, y, scale):
        return m.gelu(x) * m.sigmoid(y) * scale + m.tanh(x) / (1 + y * y)

    inputs = leaves(device, (64, 96), (64, 96), (96,), dtype=dtype)
    ours = tw.elementwise(lambda *x: function(tw.math, *x))
    assert_as_accurate_as_pytorch(ours, lambda *x: function(TORCH, *x), inputs)


def by_bits(x):
    bits = x.bitcast("int32") & 0x7FFFFFFF
    return bits.bitcast("float32")


def by_registers(x):
    array = lang.registers("float32", 2)
    array[0] = x
    return array[0]


def by_ptx(x):
    return lang.ptx("mov.f32 %0, %1;", x, returns="float32", host=lambda x: x)


@pytest.mark.parametrize(("function", "line"), [(by_bits, "bits = x"), (by_registers, "array.0. = x"), (by_ptx, "ptx")])
def test_what_has_no_derivative_is_refused_at_the_users_line(device, function, line):
    (x,) = leaves(device, (4,), dtype=torch.float32)
    with pytest.raises(RuntimeError, match=rf"test_derivatives.py:\d+: .* has no derivative.*\n.*{line}") as caught:
        tw.elementwise(function)(x)
    assert isinstance(caught.value, tw.Error)


def test_what_no_gradient_passes_through_needs_no_derivative(device):
    x, y = leaves(device, (6,), (6,), dtype=torch.float32)
    function = tw.elementwise(lambda x, y: tw.math.where(x.bitcast("int32") < 0, 0, x) * by_bits(y))
    assert_same(outcome(function, x, y.detach()), outcome(lambda x, y: x.relu() * y.abs(), x, y.detach()))


def test_the_backward_pass_uses_the_values_that_the_forward_pass_captured(device):
    (x,) = leaves(device, (3,))
    results = []
    for scale in (2.0, 3.0):
        results.append(tw.elementwise(lambda x: x * scale)(x))  # noqa: B023
    assert [torch.autograd.grad(y.sum(), x)[0].tolist() for y in results] == [[2] * 3, [3] * 3]


def test_hidden_state_that_changes_between_the_passes_is_refused(device):
    (x,) = leaves(device, (3,))
    optimizer = torch.optim.SGD([x], lr=0.5)

    def rate(optimizer):
        return optimizer.param_groups[0]["lr"]

    function = tw.elementwise(lambda x: x * rate(optimizer))
    assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [0.5] * 3
    result = function(x)
    optimizer.param_groups[0]["lr"] = 0.25
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        result.sum().backward()
    assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [0.25] * 3


class Writer:
    """Writes programs whose values stay moderate and whose loops end. No test comes near a tie."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *forms, depth=2):
        first, *rest = self.random.choice(forms).split("$")
        holes = {"n": self.number, "t": self.test}
        return first + "".join(holes[part[0]](depth) + part[1:] for part in rest)

    def number(self, depth):
        if depth == 0 or self.random.random() < 0.2:
            return self.random.choice(["a", "b", "c", "d", f"(c + {self.random.uniform(-2, 2):.3f})"])
        forms = "($n + $n)", "($n - $n)", "($n * $n)", "($n / (1.5 + m.cos($n)))", "(-$n) ** 2", "m.tanh($n)"
        forms += "m.gelu($n)", "m.silu($n)", "m.relu($n - 0.1)", "m.maximum($n, $n + 0.3)", "m.log1p(abs($n + 0.2))"
        choices = "($n if $t else $n)", "m.where($t, $n, $n)", "max($n, $n + 0.1)", "m.clamp($n, -0.7, 0.9)"
        return self.pick(*forms, *choices, depth=depth - 1)

    def test(self, depth):
        return self.pick(f"($n < $n + {self.random.uniform(-1, 1):.4f})", depth=min(depth, 1))

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 2)) for line in self.statement(depth, in_loop)]
        if self.random.random() < 0.3:
            lines.append(self.pick("return $n, $n", *["break", "continue"] * in_loop))
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        kind = self.random.choice(["assign", *["if", "if", "for"] * (depth > 0)])
        if kind == "assign":
            return [self.pick("a = m.sin($n)", "b = m.atan($n)", "d = m.erf($n)", "a, b, d = b, d, a")]
        if kind == "for":
            return [self.pick("for _ in range(2):", "for _ in range(n):"), *self.block(depth - 1, True)]
        heads = ["if $t:", *self.random.choice([(), ("else:",), ("elif $t and $t:", "else:")])]
        return [line for head in heads for line in (self.pick(head), *self.block(depth - 1, in_loop))]

    def function(self):
        body = [line for _ in range(3) for line in self.statement(2, False)]
        lines = ["d = a * b", *body, self.pick("return $n + a, $n * b + d")]
        return "def program(m, a, b, c, n):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(6, 200))])
def test_random_programs(device, seed, tmp_path):
    """PyTorch runs the program on one element at a time, so its branches are Python's."""
    (path := tmp_path / "program.py").write_text(Writer(seed).function())
    program = runpy.run_path(str(path))["program"]

    def one_at_a_time(*arrays):
        results = [
            program(TORCH, *x) for x in zip(*(x.flatten() for x in torch.broadcast_tensors(*arrays)), strict=True)
        ]
        return tuple(torch.stack(x).view(4, 6) + 0 * sum(arrays) for x in zip(*results, strict=True))

    inputs = [*leaves("cpu", (4, 6), (6,), (4, 1)), torch.arange(24, dtype=torch.int32).view(4, 6) % 4]
    moved = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
    ours = outcome(lambda *x: tuple(y.cpu() for y in tw.elementwise(lambda *x: program(tw.math, *x))(*x)), *moved)
    assert_same([x.cpu() for x in ours], outcome(one_at_a_time, *inputs))
