"""A saved artifact knows its function by a fingerprint."""

import functools
import sys

import pytest

import tilewright as tw
from tilewright.catalog.fingerprint import fingerprint

from support.matmuls import run_python

PRELUDE = "import dataclasses, enum, fractions, functools, operator, types, numpy, torch, tilewright as tw\n"

# Each defines f, and takes a number.
PROGRAMS = {
    "constant": "f = lambda x: x * {}",
    "global": "c = {}\nf = lambda x: x * c",
    "closure": "f = (lambda c: lambda x: x * c)({})",
    "default": "def f(x, *, c={}): return x * c",
    "helper": "def g(x): return x * {}\nf = lambda x: g(x) + g(x)",
    "partial": "f = functools.partial(max, {})",
    "dictionary": "d = dict(c={})\nf = lambda x: x * d['c']",
    "set": "s = set(['a', 'b', str({})])\nf = lambda x: x * ('2' in s)",
    "numpy": "c = numpy.float32({})\nf = lambda x: x * c",
    "namespace": "n = types.SimpleNamespace(c={})\nf = lambda x: x * n.c",
    "passed on": "n = types.SimpleNamespace(c={})\ng = lambda x, y: x * y.c\nf = lambda x: (n, g)[1](x, n)",
    "class": "class A: c = {}\nclass B(A): pass\nf = lambda x: x * B.c",
    "callable": "class A:\n def __call__(self, x): return x * {}\nf = A()",
    "method": "class A:\n def g(self, x): return x * self.c\na = A(); a.c = {}; f = a.g",
    "cached": "@functools.cache\ndef g(): return {}\nf = lambda x: x * g()",
    "dtype": "d = [0, 0, torch.float16, torch.bfloat16][{}]\nf = lambda x: x.to(d)",
    "library": "g = [0, 0, tw.math.gelu, tw.math.silu][{}]\nf = lambda x: g(x)",
    "getattr": "n = types.SimpleNamespace(c={})\nf = lambda x: x * getattr(n, 'c')",
    "operator": "class A:\n def __getitem__(self, i): return self.c\na = A(); a.c = {}\nf = lambda x: x * a[0]",
    "fraction": "c = fractions.Fraction(1, {})\nf = lambda x: x * c",
    "methodcaller": "f = operator.methodcaller('__mul__', {})",
    "builtin method": "g = dict(c={}).get\nf = lambda x: x * g('c')",
    "recursive": "def f(x, n=2): return f(x, n - 1) * {} if n else x",
}


def of(source):
    exec(PRELUDE + source, scope := {"__name__": "users_program"})
    return fingerprint(scope["f"])


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_it_follows_what_the_function_refers_to(program):
    assert of(program.format(2)) == of(f"\n\n{program.format(2)}") != of(program.format(3))


def test_it_ignores_what_the_function_does_not_read():
    program = "n = types.SimpleNamespace(c=2, step={0})\nc = {0}\nf = lambda x: x * n.c"
    assert of(program.format(2)) == of(program.format(3))


def test_it_is_the_same_in_another_process():
    script = """
        import sys
        from tilewright.catalog.fingerprint import fingerprint
        for source in sys.argv[1:]:
            exec(source, scope := {"__name__": "users_program"})
            print(fingerprint(scope["f"]))
    """
    sources = [program.format(2) for program in PROGRAMS.values()]
    assert run_python(script, *(PRELUDE + x for x in sources)).split() == list(map(of, sources))


def test_a_librarys_function_is_known_by_its_name_however_the_library_wraps_it():
    assert (
        fingerprint(tw.math.gelu)
        == fingerprint(tw.lang.function(tw.math.gelu))
        == fingerprint(tw.math.gelu.__wrapped__)
    )


def test_the_recipe_is_that_of_saved_artifacts():
    values = functools.partial(tw.math.clamp, min=-1, max=[2.5, "a", {"b": None}, tw.lang.float16])
    assert list(map(fingerprint, (None, tw.math.gelu, values))) == [
        "dc937b59892604f5a86ac96936cd7ff0",
        "9f41de09c400934262885d350ecaf6f0",
        "0dae885a19733bea8cc29714188f1235",
    ]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the bytecode is that of Python 3.11")
def test_the_recipe_for_code_is_that_of_saved_artifacts():
    assert (
        of(PROGRAMS["method"].format(2) + "\ng = f; f = lambda x: tw.math.silu(g(x))")
        == "9f5bebd8aebb5f1d7f50cfa333bfb557"
    )


def test_our_public_functions_and_classes_are_known_by_their_public_names():
    """So moving one, or renaming what it is made from, changes no fingerprint."""
    for module in (tw.math, tw.lang):
        for name in set(module.__all__) - {"Constant"}:
            if callable(x := getattr(module, name)) and not isinstance(x, type(tw.lang.float32)):
                assert x.__name__ == name


def test_no_two_functions_of_math_are_alike():
    assert len({fingerprint(getattr(tw.math, name)) for name in tw.math.__all__}) == len(tw.math.__all__)


def test_an_elementwise_function_with_no_name_has_the_fingerprint_that_the_first_release_saved():
    assert fingerprint(tw.elementwise(functools.partial(max, 1))) == "bce75ed27eb3b191fc25f6c2298d0f08"
