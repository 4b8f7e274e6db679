"""Each refusal names its cause and writes nothing, whether or not a like call has been made before."""

import functools
import inspect
import math

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw

from support.matmuls import Kind, assert_untouched, assert_wrote, exact, ref_matmul, refused


def add(acc, x):
    return acc + x


# Each case changes some arguments of a good call: a (8, 16), b (16, 8), x (8,) in epilogue_args and out (8, 8).
CASES = {
    "inner sizes": (lambda k: {"b": k.ones(12, 8)}, ValueError, r"a of shape \(8, 16\) by b of shape \(12, 8\)"),
    "batches": (lambda k: {"a": k.ones(2, 8, 16), "b": k.ones(3, 16, 8)}, ValueError, "batch axes do not broadcast"),
    "0-d": (lambda k: {"b": k.ones()}, ValueError, "^b has no axes"),
    "two dtypes": (lambda k: {"b": k.ones(16, 8).half()}, TypeError, "a is float32 and b is float16"),
    "integers": (lambda k: {"a": k.ones(8, 16).int(), "b": k.ones(16, 8).int()}, TypeError, "a and b are int32"),
    "complex": (lambda k: {"a": k.ones(8, 16).cfloat()}, TypeError, "dtype of a is complex64"),
    "list": (lambda k: {"a": [[1.0] * 16] * 8}, TypeError, "^a is of type list"),
    "None": (lambda k: {"b": None}, TypeError, "^b is None"),
    "number": (lambda k: {"a": 2.0}, TypeError, "^a is of type float"),
    "17 axes": (lambda k: {"a": k.ones(*[1] * 15, 8, 16)}, ValueError, "^a has 17 axes"),
    "NumPy": (lambda k: {"b": np.ones((16, 8), np.float32)}, TypeError, "b is from NumPy and a from PyTorch"),
    "out shape": (lambda k: {"out": k.out(8, 4)}, ValueError, r"^out has shape \(8, 4\)"),
    "out rank": (lambda k: {"out": k.out(1, 8, 8)}, ValueError, r"^out has shape \(1, 8, 8\)"),
    "out expanded": (lambda k: {"out": k.out(8).expand(8, 8)}, ValueError, "^out has elements that overlap"),
    "out windows": (lambda k: {"out": k.out(36).unfold(0, 8, 4)}, ValueError, "^out has elements that overlap"),
    "out_dtype": (lambda k: {"out_dtype": torch.float16}, TypeError, "out is float32, and out_dtype is float16"),
    "unknown out_dtype": (lambda k: {"out_dtype": "float33"}, TypeError, "^out_dtype is float33"),
    "unhashable out_dtype": (lambda k: {"out_dtype": []}, TypeError, "^out_dtype is"),
    "activation": (lambda k: {"activation": "swish"}, ValueError, "^activation is 'swish'.*silu"),
    "activation function": (lambda k: {"activation": torch.relu}, ValueError, "pass a function as epilogue="),
    "epilogue": (lambda k: {"epilogue": "relu"}, TypeError, "^epilogue is of type str"),
    "two results": (lambda k: {"epilogue": lambda acc, x: (acc, x)}, ValueError, "returns 2 values, and out has 1"),
    "no epilogue": (lambda k: {"epilogue": None}, ValueError, "^epilogue_args is given without an epilogue"),
    "bare argument": (lambda k: {"epilogue_args": k.ones(8)}, TypeError, "^epilogue_args is .*must be a tuple"),
    "17 arguments": (lambda k: {"epilogue_args": (1,) * 17}, ValueError, "^epilogue_args has 17 items"),
    "argument shape": (lambda k: {"epilogue_args": (k.ones(7),)}, ValueError, r"^epilogue_args\[0\] has shape \(7,\)"),
    "argument rank": (lambda k: {"epilogue_args": (k.ones(2, 8, 8),)}, ValueError, r"^epilogue_args\[0\] has shape"),
    "argument text": (lambda k: {"epilogue_args": ("2",)}, TypeError, r"^epilogue_args\[0\] is of type str"),
    "argument bytes": (lambda k: {"epilogue_args": (bytes(64),)}, TypeError, r"^epilogue_args\[0\] is of type bytes"),
    "argument complex": (lambda k: {"epilogue_args": (2j,)}, TypeError, r"^epilogue_args\[0\] is of type complex"),
    "argument 2**63": (lambda k: {"epilogue_args": (2**63,)}, ValueError, r"^epilogue_args\[0\].*not fit in int64"),
    "argument 2**70": (lambda k: {"epilogue_args": (2**70,)}, ValueError, r"^epilogue_args\[0\].*not fit in int64"),
    "kernel name": (lambda k: {"kernel": "fastest"}, ValueError, "^kernel is 'fastest'.*portable"),
    "kernel type": (lambda k: {"kernel": 3}, TypeError, "^kernel is of type int"),
}


def good_call(kind):
    arrays = {"a": kind.integers(8, 16), "b": kind.integers(16, 8), "out": kind.out(8, 8)}
    return {**arrays, "epilogue": add, "epilogue_args": (kind.integers(8),)}


def check_good_call(kind, **changes):
    call = good_call(kind) | changes
    assert_wrote(tw.matmul(**call), ref_matmul(call["a"], call["b"]) + torch.as_tensor(call["epilogue_args"][0]).cpu())


@pytest.mark.parametrize("case", CASES)
def test_bad_arguments(device, case):
    kind, (changes, builtin, words) = Kind(device), CASES[case]
    for _ in range(2):
        call = good_call(kind) | changes(kind)
        with refused(builtin, words):
            tw.matmul(**call)
        assert_untouched(call["out"])
        check_good_call(kind)
        check_good_call(kind, epilogue_args=(5,))


def test_errors_of_linear_use_its_names(device):
    kind = Kind(device)
    x, weight = kind.ones(8, 16), kind.ones(4, 16)
    with refused(ValueError, r"x of shape \(8, 16\) by weight of shape \(16, 4\)"):
        tw.linear(x, weight.T)
    with refused(ValueError, r"^weight has shape \(1, 4, 16\)"):
        tw.linear(x, weight[None])
    with refused(ValueError, r"^bias has shape \(8,\)"):
        tw.linear(x, weight, kind.ones(8))
    with refused(TypeError, "^x is float8_e5m2.*pass out_dtype"):
        tw.linear(x.to(torch.float8_e5m2), weight.to(torch.float8_e5m2))
    with refused(TypeError, "^out is of type int"):
        tw.linear(x, weight, out=0)


@pytest.mark.gpu
@pytest.mark.parametrize("stray", ["b", "out", "epilogue_args"])
@pytest.mark.parametrize(("home", "away"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_arrays_on_two_devices(stray, home, away):
    for _ in range(2):
        call = good_call(Kind(home)) | {stray: good_call(Kind(away))[stray]}
        with refused(ValueError, rf"^{stray}\S* is on {away}\S* and a on {home}"):
            tw.matmul(**call)
        assert_untouched(call["out"])
        check_good_call(Kind(home))
        check_good_call(Kind(away))


@pytest.mark.parametrize(
    ("name", "overlapping"),
    [
        ("a", lambda rows: rows[:8]),
        ("b", lambda rows: rows[:8]),
        ("a", lambda rows: rows[7:15]),
        ("epilogue_args", lambda rows: (rows[1:9],)),
        ("epilogue_args", lambda rows: (rows[:8].T,)),
        ("epilogue_args", lambda rows: (rows[0],)),
    ],
    ids=["a", "b", "one row of a", "shifted argument", "transposed argument", "broadcast argument"],
)
def test_overlap_is_refused_after_the_same_layouts_ran_apart(device, name, overlapping):
    kind = Kind(device)
    rows, elsewhere = kind.integers(16, 8), kind.integers(16, 8)
    call = {"a": kind.integers(8, 8), "b": kind.integers(8, 8), "epilogue_args": (kind.integers(8, 8),)}
    for _ in range(2):
        before = exact(rows)
        with refused(ValueError, f"^out overlaps {name}"):
            tw.matmul(**call | {name: overlapping(rows)}, epilogue=add, out=rows[:8])
        assert torch.equal(exact(rows), before)
        tw.matmul(**call | {name: overlapping(elsewhere)}, epilogue=add, out=rows[:8])


def test_overlap_is_refused_after_an_interleaved_call_ran(device):
    kind = Kind(device)
    both, b = kind.integers(8, 32), kind.integers(8, 8)
    tw.matmul(both[:, :8], b, out=both[:, 8:16])
    before = exact(both)
    with refused(ValueError, "^out overlaps a"):
        tw.matmul(both[:, :8], b, out=both[:, 4:12])
    assert torch.equal(exact(both), before)


def calls_math(acc):
    doubled = acc * 2
    return math.exp(doubled)  # here


def calls_torch(acc):
    return torch.relu(acc)  # here


def misspells(acc):
    return tw.math.gleu(acc)  # here


def sets_in_one_branch(acc):
    if acc > 0:
        y = acc
    return y  # here


def forgets_to_return(acc):  # here
    acc + 1


def takes_two(acc, bias):  # here
    return acc + bias


def sums_a_row(acc):
    return acc / sum(acc)  # here


def takes_a_rows_maximum(acc):
    return acc - max(acc)  # here


class TakesTwo:
    def __call__(self, acc, bias):  # here
        return acc + bias


@pytest.mark.parametrize(
    ("epilogue", "source", "words"),
    [
        (calls_math, calls_math, "tw.math"),
        (calls_torch, calls_torch, "relu"),
        (misspells, misspells, "gleu"),
        (sets_in_one_branch, sets_in_one_branch, "`y`"),
        (sums_a_row, sums_a_row, "one element"),
        (takes_a_rows_maximum, takes_a_rows_maximum, "one element"),
        (forgets_to_return, forgets_to_return, "must return a number"),
        (takes_two, takes_two, "0 more from epilogue_args.*bias"),
        (functools.partial(takes_two), takes_two, "0 more from epilogue_args.*bias"),
        (TakesTwo(), TakesTwo, "0 more from epilogue_args.*bias"),
    ],
)
def test_a_bad_epilogue_is_shown_at_the_users_line(device, epilogue, source, words):
    lines, first = inspect.getsourcelines(source)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    call = good_call(Kind(device)) | {"epilogue": epilogue, "epilogue_args": ()}
    for _ in range(2):
        with refused(RuntimeError, rf"test_errors\.py:{line}: .*{words}") as caught:
            tw.matmul(**call)
        assert isinstance(caught.value, tw.CompileError)
    assert_untouched(call["out"])


@pytest.mark.parametrize("epilogue", [torch.relu, torch.nn.GELU(), np.tanh, math.exp, tw.math.maximum])
def test_a_librarys_function_that_cannot_be_an_epilogue_is_shown_at_the_call(epilogue):
    with refused(RuntimeError, r"test_errors\.py:\d+: the epilogue .*\n +tw\.matmul\(torch\.ones"):
        tw.matmul(torch.ones(8, 16), torch.ones(16, 8), epilogue=epilogue)


def test_a_captured_numpy_bias_is_sent_to_epilogue_args():
    a, bias = np.ones((8, 8), np.float32), np.ones(8, np.float32)
    with refused(RuntimeError, "got ndarray; pass an array .* in epilogue_args"):
        tw.matmul(a, a, epilogue=lambda acc: acc + bias)


@pytest.mark.parametrize("one", [np.True_, np.array(1.0), ml_dtypes.bfloat16(1)], ids=repr)
def test_a_captured_numpy_scalar_is_a_number(one):
    a = np.ones((8, 8), np.float32)
    assert (tw.matmul(a, a, epilogue=lambda acc: acc + one) == 9).all()


def test_a_captured_tensor_is_refused(device):
    kind = Kind(device)
    bias = kind.ones(8)
    with refused(TypeError, "`bias` is an array.*epilogue_args"):
        tw.matmul(kind.ones(8, 16), kind.ones(16, 8), epilogue=lambda acc: acc + bias)
