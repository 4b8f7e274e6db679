"""Random programs must give in a kernel what they give in Python."""

import random
import runpy

import pytest

from support.kernels import Cases

NAMES = ("a", "b", "c", "pair[0]", "pair[1]")


class Writer:
    """Every value stays small and every loop ends, so Python's integers and int32 agree."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def pick(self, *forms, **holes):
        """One of the forms, with each hole filled afresh by its function."""
        first, *rest = self.random.choice(forms).split("$")
        return first + "".join(holes[part[0]]() + part[1:] for part in rest)

    def number(self, depth=2):
        if depth == 0 or self.random.random() < 0.3:
            return self.random.choice([*NAMES, str(self.random.randint(-4, 6))])
        forms = "($n + $n)", "($n - $n)", "($n * $n % 23)", "($n // 3)", "($n % -4)", "($n // ($n | 1))", "($n >> 1)"
        choices = "($n if $t else $n)", "($n and $n)", "($n or $n)", "min($n, $n)", "abs($n)", "($n ^ $n)"
        return self.pick(*forms, *choices, n=lambda: self.number(depth - 1), t=lambda: self.test(depth - 1))

    def test(self, depth=1):
        forms = ["$n < $n", "$n % 3 == 0", "$n <= $n < $n", "$n", "$n in (1, 2, -3)"]
        forms += ["($t and $t)", "($t or $t)", "(not $t)"] * (depth > 0)
        return self.pick(*forms, n=lambda: self.number(depth), t=lambda: self.test(depth - 1))

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]
        if self.random.random() < 0.35:
            lines.append(self.pick("return $n", *["break", "continue"] * 2 * in_loop, n=self.number))
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        kind = self.random.choice(["assign", "assign", *["if", "if", "for", "while", "call"] * (depth > 0)])
        holes = {"n": self.number, "t": self.test}
        if kind == "assign":
            return [
                self.pick(
                    *("a = $n % 17 - 8", "b = $n % 13", "c = 3", "a, b, c = b, c, a"),
                    *("pair = (pair[1], $n % 11)", "c = (c + $n) % 19"),
                    **holes,
                )
            ]
        if kind == "if":
            heads = ["if $t:", *self.random.choice([(), ("else:",), ("elif $t:",), ("elif $t:", "else:")])]
            return [line for head in heads for line in (self.pick(head, **holes), *self.block(depth - 1, in_loop))]
        self.loops += 1
        name = f"{kind}_{self.loops}"
        if kind == "call":
            body = ["    nonlocal a, b, c, pair", *self.block(depth - 1, False), "    return c"]
            return [f"def {name}():", *body, f"a, b, c, pair = {name}() % 7, b, c, pair"]
        if kind == "for":
            head = self.pick("for c in range(2):", "for _ in range($n % 4):", "for b in range($n % 5, 0, -2):", **holes)
            return [head, *self.block(depth - 1, True)]
        head = self.pick(f"while {name} < 2 and $t:", f"while {name} < $n % 3:", f"while {name} < 2:", **holes)
        return [f"{name} = 0", head, f"    {name} += 1", *self.block(depth - 1, True)]

    def function(self, name):
        body = [line for _ in range(3) for line in self.statement(3, False)]
        lines = ["c, pair = 1, (2, b)", *body, "return a + 31 * b + 997 * c + 7 * pair[0] - pair[1]"]
        return f"def {name}(a, b):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("batch", [0, *(pytest.param(batch, marks=pytest.mark.exhaustive) for batch in range(1, 40))])
def test_programs_agree_with_python(batch, device, tmp_path):
    names = {seed: f"program_{seed}" for seed in range(12 * batch, 12 * batch + 12)}
    path = tmp_path / "programs.py"
    path.write_text("\n".join(Writer(seed).function(name) for seed, name in names.items()))
    scope = runpy.run_path(str(path))
    cases = Cases(scope[name] for name in names.values())
    for program in cases:
        cases.check(program, device)
