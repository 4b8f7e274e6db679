"""One call of an entry of `OPERATORS` on guarded arrays, and the check of what it gave."""

import warnings

import pytest
import torch

import tilewright as tw
from tilewright.arrays.quantized import PARTS
from tilewright.runtime import simulation

from support.matmuls import assert_equal, exact
from support.operators import OPERATORS, Data
from support.placement import DENSE, UNREAD, UNWRITTEN, Placed, bits, on_host
from support.quantizing import assert_stands_for, dequantized, largest, spread, storage
from support.rows import assert_close

# Every tile has a tail, rows of int4 start on 16 bytes, and a GPU takes its tensor-core kernels.
SIZES = 72, 80, 160


def operators(where=lambda entry: True, *, cpu="all", simulator=None, gpu="all"):
    """Runs a test with the `name` of each entry that `where` keeps, and with the fixture `everywhere`.

    On each target "all" of them run by default, or the "typical" ones, or none if it is "exhaustive"; that mark takes
    in the rest. None leaves the target out.
    """
    cases = []
    for target, share in {"cpu": cpu, "simulator": simulator, "gpu": gpu}.items():
        for name, entry in OPERATORS.items():
            if share and where(entry):
                quick = share == "all" or (share == "typical" and entry.typical)
                marks = [pytest.mark.gpu] * (target == "gpu") + [pytest.mark.exhaustive] * (not quick)
                cases.append(pytest.param(target, name, marks=marks, id=f"{target}-{name}"))
    return pytest.mark.parametrize(("everywhere", "name"), cases, indirect=["everywhere"])


def parts(name, value):
    """The arrays in an argument, by name."""
    if isinstance(value, tw.Quantized):
        return {f"{name}.{part}": x for part in PARTS if (x := getattr(value, part)) is not None}
    return {name: value} if isinstance(value, torch.Tensor) else {}


def flat(result):
    """The arrays in what a call returns."""
    results = result if isinstance(result, tuple) else (result,)
    arrays = [[getattr(x, part) for part in PARTS] if isinstance(x, tw.Quantized) else [x] for x in results]
    return [x for some in arrays for x in some if x is not None]


def _assembled(name, like, arrays):
    """`like` with its arrays taken from a mapping."""
    if not isinstance(like, tw.Quantized):
        return arrays.get(name, like)
    values, scales, zeros = (arrays.get(f"{name}.{part}") for part in PARTS)
    return tw.Quantized(values, scales, like.format, zero_points=zeros, dtype=like.dtype, shape=like.shape)


def _widened(x):
    if isinstance(x, tw.Quantized):
        return dequantized(x)
    return x if not isinstance(x, torch.Tensor) else exact(x) if x.is_floating_point() else x.long()


class Trial:
    """`inputs` and `outputs` are the `Placed` arrays by name, and `layout` is one for all or a function of the name.

    The dtype is by default float32 for the host's kernels, and bfloat16 for a GPU's.
    """

    def __init__(self, name, device, sizes=SIZES, *, layout=DENSE, dtype=None, batch=(), seed=None):
        self.entry, self.device = OPERATORS[name], device
        self.dtype = dtype or (torch.bfloat16 if device == "cuda" or simulation.active.get() else torch.float32)
        self._layout = layout if callable(layout) else lambda _: layout
        self._arguments = self.entry.inputs(Data(*sizes, self.dtype, batch, seed))
        self.inputs = {
            name: Placed(x, device, self._layout(name), UNREAD).write(x)
            for argument in self._arguments.items()
            for name, x in parts(*argument).items()
        }
        results = zip(self.expected(), self.entry.results(self.dtype), strict=True)
        self._results = {f"out[{i}]": self._blank(x, kind) for i, (x, kind) in enumerate(results)}
        self.outputs = {
            name: Placed(x, device, self._layout(name)._replace(repeated=()))
            for result in self._results.items()
            for name, x in parts(*result).items()
        }

    def _blank(self, like, kind):
        if not isinstance(kind, tw.QuantFormat):
            return torch.empty_like(like, dtype=kind)
        values = torch.empty(kind.values_shape(like.shape), dtype=storage(kind))
        scales = torch.empty(kind.scales_shape(like.shape))
        zeros = torch.empty_like(scales, dtype=torch.uint8) if kind.zero_points else None
        return tw.Quantized(values, scales, kind, zero_points=zeros, dtype=self.dtype, shape=tuple(like.shape))

    def arguments(self, arrays):
        """Those of the entry's call, with these arrays."""
        return {name: _assembled(name, like, arrays) for name, like in self._arguments.items()}

    def given(self, library="torch"):
        """Every array by name."""
        return {name: x.given(library) for name, x in (self.inputs | self.outputs).items()}

    def values(self):
        return {name: x.read() for name, x in self.inputs.items()}

    def expected(self, arguments=None):
        """The reference's results, by default for what the inputs now hold."""
        arguments = arguments or {name: _widened(x) for name, x in self.arguments(self.values()).items()}
        with warnings.catch_warnings(action="ignore"):  # of a variance with no degrees of freedom
            results = self.entry.reference(**arguments)
        return results if isinstance(results, tuple) else (results,)

    def call(self, arrays=None, new=False):
        """Writes the outputs or, if they are to be `new` and the function can, allocates them. It does not wait."""
        arrays = arrays or self.given()
        function, new = self.entry.call or self.entry.function, new and self.entry.allocates
        outs = [None] if new else [_assembled(name, like, arrays) for name, like in self._results.items()]
        result = function(**self.arguments(arrays), out=tuple(outs) if len(outs) > 1 else outs[0])
        assert new or all(x is y for x, y in zip(flat(result), flat(tuple(outs)), strict=True))
        return result

    def check(self, result=None, expected=None):
        """The outputs, or else the arrays of a new `result`, are right, and no guard has changed."""
        if result is None or not self.entry.allocates:
            arrays = {name: x.read() for name, x in self.outputs.items()}
        else:
            arrays = dict(zip(self.outputs, map(on_host, flat(result)), strict=True))
            assert [x.dtype for x in arrays.values()] == [x.tensor.dtype for x in self.outputs.values()]
        for (name, like), wanted in zip(self._results.items(), expected or self.expected(), strict=True):
            if isinstance(found := _assembled(name, like, arrays), tw.Quantized):
                _assert_quantized(found, exact(wanted))
            else:
                (assert_equal if self.entry.exact else assert_close)(found, wanted)
        for x in (self.inputs | self.outputs).values():
            x.assert_guards_stand()

    def run(self, library="torch"):
        """Checks a call into the outputs, one into new arrays, and the first again, which is then warm."""
        before, expected, arrays = self.values(), self.expected(), self.given(library)
        # On a GPU, only a known library can allocate.
        allocates = self.device == "cpu" or any(isinstance(arrays[name], torch.Tensor) for name in self.inputs)
        for new in (False, allocates, False):
            self.clear()
            result = self.call(arrays, new)
            self.check(result if new else None, expected)
        for name, x in self.values().items():
            assert same_bits(x, before[name]), f"{name} has changed"

    def clear(self):
        for x in self.outputs.values():
            x.clear()

    def assert_untouched(self):
        assert all((x.memory == UNWRITTEN).all() for x in self.outputs.values()), "a refused call has written"


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(bits(a), bits(b))


def _assert_quantized(q, expected):
    """A block that holds NaN or an infinity has the scale NaN, and values that mean nothing."""
    lost = ~largest(expected.abs(), q.format).isfinite()
    assert torch.equal(q.scales.isnan(), lost)
    inside = spread(lost, q.format, q.shape)
    values = q.values.view(torch.uint8).masked_fill(inside[..., :: 1 + (q.format.dtype == "int4")], 0)
    zeros = q.zero_points.masked_fill(lost, 0) if q.format.zero_points else None
    rest = tw.Quantized(values.view(q.values.dtype), q.scales.nan_to_num(1), q.format, zero_points=zeros, shape=q.shape)
    assert_stands_for(rest, expected.masked_fill(inside, 0))
