"""The arguments of a matmul with a quantized operand or result."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import SCALE_DTYPES, WHOLE, QuantFormat
from tilewright.arrays.quantized import Quantized, is_odd
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.elements import Signature
from tilewright.catalog.arguments.outputs import check_output
from tilewright.catalog.tuning.keys import AXIS_LETTERS
from tilewright.kernels.gemm.arguments import GemmArguments, merge_batches, require_factor, sum_dtype, unit_axis
from tilewright.kernels.gemm.epilogue import Fusion
from tilewright.kernels.quantize.arguments import array_of, infer_parts, shape_of_parts
from tilewright.kernels.quantize.tiles import SCALES_ORDER
from tilewright.lang.parameters import Fixed
from tilewright.runtime.call import Allocation, Call

STAND_IN_BLOCK = 128  # This block stands for a whole axis, along which the scales then have a stride of 0.

OUT_NAMES = "out.values", "out.scales"
_FUSED_BLOCKS = (1, 32), (1, 64), (1, 128)


class Scheme(NamedTuple):
    """What the arrays of a `Quantized` do not tell. `odd` says that the last half byte of int4 is unused."""

    format: QuantFormat
    dtype: DType
    odd: bool

    @property
    def arrays(self) -> int:
        """How many arrays there are beside the values."""
        return 1 + self.format.zero_points


class Scaling(NamedTuple):
    """Scales and zero points of (..., outer blocks, K blocks), for each `block` of (outer, K). Outer is M or N."""

    scales: View
    zero_points: View | None
    block: tuple[int, int]


def taken_apart(x: Any) -> tuple[Any, tuple[Any, ...], Scheme | None]:
    """An operand's values, its other arrays and its scheme. A plain array has only the first."""
    if type(x) is not Quantized:
        return x, (), None
    fmt = x.format
    scheme = Scheme(fmt, x.dtype, is_odd(x))
    return x.values, (x.scales, x.zero_points) if fmt.zero_points else (x.scales,), scheme


def array_names(names: Sequence[str], schemes: Sequence[Scheme | None]) -> list[str]:
    """What errors call the other arrays of some operands."""
    pairs = zip(names, schemes, strict=False)
    return [f"{name}.{part}" for name, x in pairs if x for part in ("scales", "zero_points")[: x.arrays]]


def read_scaling(call: Call, slot: int, first: int, scheme: Scheme, transposed: bool) -> Scaling:
    """Checks the operand whose values are at `slot`, and whose other arrays start at `first`.

    It is `transposed` if its last axes are (K, outer). A whole axis is still `WHOLE` in the result, with one scale.
    """
    fmt = scheme.format
    shape_of_parts(call, slot, first, fmt, scheme.odd)

    def oriented(view: View) -> View:
        if fmt.block is None:
            return view.restrided((1, 1), (0, 0))
        return view.with_axis(0) if len(view.shape) == 1 else view.transposed() if transposed else view

    scales, (rows, columns) = oriented(call.items[first]), fmt.block or (WHOLE, WHOLE)
    zero_points = oriented(call.items[first + 1]) if fmt.zero_points else None
    return Scaling(scales, zero_points, (columns, rows) if transposed else (rows, columns))


def spread(scaling: Scaling, batch: tuple[int, ...], sizes: tuple[int, int], outer_block: int) -> Scaling:
    """Stretches scales over `batch`, and over a whole axis as blocks, which are `outer_block` long on the outer one."""
    block = tuple(y if x == WHOLE else x for x, y in zip(scaling.block, (outer_block, STAND_IN_BLOCK), strict=True))
    shape = (*batch, *((size + step - 1) // step for size, step in zip(sizes, block, strict=True)))
    scales, zero_points = (x and x.broadcast_to(shape) for x in scaling[:2])
    assert scales is not None
    return Scaling(scales, zero_points, (block[0], block[1]))


class Coding(NamedTuple):
    """What is compiled in of an operand, and part of the arguments' kind.

    `packed` is "k" or "outer" for the axis along which int4 values share a byte, and `odd` that its length is odd.
    `block` is (outer, K). It is None if there are no scales, or if the arguments' function applies them.
    """

    packed: str | None = None
    odd: bool = False
    block: tuple[int, int] | None = None
    zero_points: bool = False


class ScaledGemmArguments(GemmArguments):
    """What `GemmArguments` gives for `Quantized` values. Kernels for plain arrays never see these.

    `a` and `b` are the stored values, and `m`, `n` and `k` the sizes that they stand for. Scales of whole rows of `a`
    or columns of `b` are the first of `extras`, and `function` applies them, unless a sum in int32 could wrap first.
    Any others are in `scalings`, and a kernel must apply them as `codings` say. Among the call's values, scales and
    zero points are the last before the outputs.

    With an `out_format`, `out` is the result's values and `out_scales` its scales. If the function `keeps` further
    results for a backward pass, they are new, plain outputs.
    """

    codings: tuple[Coding, Coding]
    scalings: tuple[Scaling | None, Scaling | None]
    out_format: QuantFormat | None = None
    out_scales: View | None = None
    schemes: tuple[Scheme | None, Scheme | None] = None, None
    keeps = False
    _has_scales = True
    _own_trailing = 0  # A subclass has so many inputs between the epilogue's arguments and the scales.
    spare_inputs = 0  # So many values after the scales are no concern of the matmul.

    def _flatten_operands(self, a: Any, b: Any) -> tuple[Any, Any, Sequence[Any], Sequence[str]]:
        (a, of_a, first), (b, of_b, second) = taken_apart(a), taken_apart(b)
        self.schemes = first, second
        return a, b, of_a + of_b, array_names(self._operand_names, self.schemes)

    def _flatten_outputs(self, out: Any) -> tuple[Sequence[Any], Sequence[str]]:
        if type(out) is not Quantized:
            return super()._flatten_outputs(out)
        self.out_format = out.format
        return (out.values, out.scales), OUT_NAMES

    def _fuse(self, fusion: Fusion, inputs: int) -> None:
        arrays = sum(x.arrays for x in self.schemes if x)
        self._plain, self.trailing_inputs = fusion, self._own_trailing + arrays + self.spare_inputs
        super()._fuse(fusion, inputs)

    def _replace_key(self, old: Hashable, new: Hashable) -> None:
        plain, is_plain = self._plain.function, self.fixed_function is self._plain.function
        super()._replace_key(old, new)
        function = self.fixed_function if is_plain else plain.rekeyed(old, new)
        self._plain = self._plain._replace(function=function, key=new)

    def _settings_key(self) -> Hashable:
        return self._plain.function.key, self.schemes, self.out_format

    def _read_operands(self, call: Call) -> tuple[View, View]:
        """The views have the dequantized shapes, until `_describe` gives them the stored ones."""
        self._fuse(self._plain, self.input_count)
        first, views = self.input_count - self.trailing_inputs + self._own_trailing, []
        self._given: list[tuple[Coding, Scaling | None]] = []
        for slot, scheme in enumerate(self.schemes):
            view = require_factor(call, slot, scheme is not None)
            transposed = slot == 1 and len(view.shape) > 1 and call.names[1] != "weight"
            coding, scaling = Coding(), None
            if scheme is not None:
                scaling, first = read_scaling(call, slot, first, scheme, transposed), first + scheme.arrays
                view = view.restrided(scheme.format.logical_shape(view.shape, scheme.odd), view.strides)
                if scheme.format.dtype == "int4":
                    coding = Coding("k" if (scheme.format.packed_axis == -2) == transposed else "outer", scheme.odd)
            views.append(view)
            self._given.append((coding, scaling))
        plain = [x.dtype for x, scheme in zip(views, self.schemes, strict=True) if scheme is None]
        if len(plain) == 2 and plain[0] is not plain[1]:
            super()._read_operands(call)
        if self.out_format is not None and len(views[1].shape) == 1:
            raise ArgumentError(f"{call.names[1]} is a vector, and a kernel quantizes only the rows of a matrix")
        self._may_wrap = all(sum_dtype(x.dtype, views[0].shape[-1]) is dtypes.int64 for x in views)
        self._default_dtype, self._shapes = default_dtype(plain, self.schemes), [x.shape for x in views]
        return views[0], self._as_matrix(call, views[1])

    def _read_outputs(self, call: Call, count: int, shape: tuple[int, ...]) -> list[View]:
        if (fmt := self.out_format) is None:
            return super()._read_outputs(call, count, shape)
        if not can_fuse(fmt):
            blocks = ", ".join(map(str, _FUSED_BLOCKS))
            raise ArgumentError(f"out has {fmt}, and a matmul's kernel gives only 8-bit values in blocks of {blocks}")
        parts, first = infer_parts(shape, fmt, None, "the result"), self.input_count
        if self.keeps:
            kept = [Allocation(shape, dtype) for dtype in self._new_dtypes(call)[1:]]
            parts = [parts[0], *kept, parts[1]._replace(order=SCALES_ORDER)]
        if call.items[first] is None:
            return [call.allocate(*part) for part in parts]
        outputs = [array_of(call, first + i, x, fmt) for i, x in enumerate(((fmt.storage,), SCALE_DTYPES))]
        for out, part in zip(outputs, parts, strict=True):
            check_output(call, out, part.shape, ())
        return outputs

    def _accumulator_dtype(self, a: View, b: View) -> DType:
        if dtypes.float64 in (a.dtype, b.dtype):
            return dtypes.float64
        scaled = any(x and not self._is_outer(x) for _, x in self._given)
        return dtypes.float32 if scaled or a.dtype.is_float or b.dtype.is_float else sum_dtype(a.dtype, a.shape[-1])

    def _is_outer(self, scaling: Scaling) -> bool:
        """Whether the scales can wait until the accumulator is complete, as an array that broadcasts against it."""
        return not self._may_wrap and scaling.zero_points is None and scaling.block in ((1, WHOLE), (WHOLE, WHOLE))

    def _require_values(self, call: Call) -> None:
        if self.out_format is None:
            super()._require_values(call)

    def _signature(self, dtype: DType | None = None) -> Signature:
        """The plain function gets an integer accumulator in float32, once the scales have been applied."""
        converts = self.fixed_function is self._plain.function and not self.accumulator_dtype.is_float
        return super()._signature(dtypes.float32 if converts and any(self.schemes) else dtype)

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        batch, (m, k), n = a.shape[:-2], a.shape[-2:], b.shape[-1]
        codings, scalings, outer_scales = [], [], []
        for is_b, (coding, scaling) in enumerate(self._given):
            waits = scaling is not None and self._is_outer(scaling)
            outer_scales.append(self._outer_scales(scaling, (*batch, m, n), is_b) if scaling and waits else [])
            if scaling is None or outer_scales[-1]:
                scaling = None
            else:
                scaling = spread(scaling, batch, (n if is_b else m, k), STAND_IN_BLOCK if is_b else 1)
                coding = coding._replace(block=scaling.block, zero_points=scaling.zero_points is not None)
            codings.append(coding)
            scalings.append(scaling)
        self.codings, self.extras = (codings[0], codings[1]), [*outer_scales[0], *outer_scales[1], *self.extras]
        if any(outer_scales):
            super()._fuse(_with_scales(self._plain, *map(len, outer_scales)), self.input_count)
        a, b = _stored(a, codings[0]), _stored(b.transposed(), codings[1]).transposed()
        a, b, outputs = self._merge_all(a, b, outputs, scalings) if batch and self._merges_batches else (a, b, outputs)
        self.scalings, self.is_regular = (scalings[0], scalings[1]), False
        self.out_scales = None if self.out_format is None else outputs.pop()
        super()._describe(a, b, outputs)
        if self.out_scales is not None:
            self.output_slots = *self.output_slots, self.out_scales.slot
        self.k, self.kind = k, (self.kind, "scaled", b.dtype, self.codings, self.out_format)
        self.size_class = self.size_class, k

    def _outer_scales(self, scaling: Scaling, shape: tuple[int, ...], is_b: int) -> list[View]:
        """The scales of whole rows or columns, in the shape of the result."""
        view = (scaling.scales.transposed() if is_b else scaling.scales).broadcast_to(shape)
        assert view is not None
        return self.gating.split(view)[: None if is_b else 1]

    def _merge_all(
        self, a: View, b: View, outputs: list[View], scalings: list[Scaling | None]
    ) -> tuple[View, View, list[View]]:
        """`merge_batches` of every view. It replaces the items of `scalings` and `extras`."""
        of_a, of_b = ([view for view in x[:2] if view] if x else [] for x in scalings)
        by_rows = self.codings[0].packed != "outer" and (self.codings[0].block or (1,))[0] == 1
        extras = [x for x in self.extras if type(x) is View]
        b, views = merge_batches(b, [*of_b, a, *of_a, *outputs, *extras], len(of_b), by_rows)
        rest = iter(views)

        def replaced(x: Scaling | None) -> Scaling | None:
            return x and Scaling(next(rest), x.zero_points and next(rest), x.block)

        scalings[1], a, scalings[0] = replaced(scalings[1]), next(rest), replaced(scalings[0])
        outputs = [next(rest) for _ in outputs]
        self.extras = [next(rest) if type(x) is View else x for x in self.extras]
        return a, b, outputs

    def tuning_class(self) -> list[str]:
        a, b = map(_operand_key, (self.a, self.b), self.codings, self.scalings)
        parts = [f"quantized {a} by {b}", *super().tuning_class()]
        if (fmt := self.out_format) and fmt.block:
            parts.append(f"result in {fmt.block[0]}x{fmt.block[1]} blocks")
        return parts

    def trial_values(self, slot: int) -> range | list[int]:
        """Scales are powers of two, so that it does not matter where a kernel applies them. Any byte is valid int4."""
        is_scale = any(scaling and scaling.scales.slot == slot for _, scaling in self._given)
        return range(1, 3) if is_scale else super().trial_values(slot)

    def trial_slack(self, slot: int) -> float:
        """A result that lies between two quantized values may be rounded to either."""
        return 1.0 if self.out_format is not None and slot == self.out.slot else 0.0


def _operand_key(stored: View, coding: Coding, scaling: Scaling | None) -> str:
    """An operand's format in the name of a tuning class, such as int4:k:1x128n:zero_points."""
    parts = [f"int4:{coding.packed}" if coding.packed else stored.dtype.name]
    if scaling is not None:
        parts.append(f"{scaling.block[0]}x{scaling.block[1]}{AXIS_LETTERS[unit_axis(scaling.scales)]}")
    if coding.zero_points:
        parts.append("zero_points")
    return ":".join(parts)


def can_fuse(fmt: QuantFormat | None) -> bool:
    """Whether a matmul's store can give a result of this format."""
    return fmt is not None and fmt.dtype != "int4" and fmt.block in _FUSED_BLOCKS


def default_dtype(plain: Sequence[DType], schemes: Sequence[Scheme | None]) -> DType:
    """The result has the dtype of a `plain` float operand of 16 bits or more, or else what a quantized one names."""
    wide = [x for x in plain if x.is_float and x.bits > 8]
    return [*wide, *(x.dtype for x in schemes if x), *plain][0]


def _stored(view: View, coding: Coding) -> View:
    """The bytes of a view of (..., outer, K)."""
    *batch, outer, k = view.shape
    sizes = (outer, (k + 1) // 2) if coding.packed == "k" else ((outer + 1) // 2, k) if coding.packed else (outer, k)
    return view.restrided((*batch, *sizes), view.strides)


def _with_scales(plain: Fusion, of_a: int, of_b: int) -> Fusion:
    """Puts so many scales of each operand before the other extras. Under swiglu, b has one for each half."""
    inner: Callable[..., Any] = plain.function.value

    def function(accumulator: Any, *extras: Any) -> Any:
        parts = [x if x.dtype.is_float else x.to(dtypes.float32) for x in plain.gating.parts(accumulator)]
        if of_a:
            parts = [x * extras[0] for x in parts]
        if of_b:
            parts = [x * scale for x, scale in zip(parts, extras[of_a:], strict=False)]
        return inner(plain.gating.joined(parts), *extras[of_a + of_b :])

    named = " and ".join(filter(None, ("scales", plain.named)))
    return plain._replace(function=Fixed(function, (plain.function.key, of_a, of_b)), named=named)


GemmArguments.quantized_class = ScaledGemmArguments
