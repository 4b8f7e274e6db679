"""The arguments of attention's two passes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from tilewright import lang
from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.base import Arguments, Stated
from tilewright.catalog.arguments.outputs import check_output, require_outputs
from tilewright.kernels.attention import checks, dq_sums
from tilewright.kernels.attention.checks import Rules
from tilewright.kernels.attention.problem import UNBOUNDED, Functions, Logits, Problem, Traits
from tilewright.kernels.attention.score_gradients import modified
from tilewright.kernels.common import ABSENT, divisor
from tilewright.lang.digest import digest_of
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import ANY, Fixed, Layout, TensorSpec
from tilewright.lang.trace import current
from tilewright.lang.tracing import trace_kernel
from tilewright.lang.values import Value
from tilewright.runtime.call import Allocation, Call, array_at
from tilewright.runtime.specs import Scalar, spec_of

INPUTS = "q", "k", "v", "mask", "sinks", "cu_seqlens_q", "cu_seqlens_k", "kv_lengths", "block_table"
GRADIENTS = {"dq": "q", "dk": "k", "dv": "v", "d_sinks": "sinks"}
_MASK = INPUTS.index("mask")
NO_FUNCTIONS = Fixed(Functions(None, None), None)


class FunctionTrace(NamedTuple):
    """What tracing shows of the user's functions: their code, and whether the mask reads b and h.

    `has_slope` is found only for the backward pass.
    """

    code: tuple[Any, ...]
    by_batch: bool
    by_head: bool
    has_slope: bool


_traces: BoundedDict[Hashable, FunctionTrace] = BoundedDict(1024)


class BaseArguments(Arguments):
    """What both passes have: Q, K, V, and the rules that say which keys a query sees.

    The call's values are `fixed_inputs`, of which some may be None, then the items of `score_args`, then the outputs.

    Attributes:
        batch, heads, kv_heads, queries, keys: The sizes. Under a `block_table`, `keys` is what a row's pages hold.
        page: The keys in a page, or 0 if K and V are not paged.
        sequences: How many there are. The padding after packed sequences counts as one.
        mask_varies: Whether the user's mask differs along the batch, and along the heads.
    """

    fixed_inputs: ClassVar[tuple[str, ...]] = INPUTS
    rules: Rules
    traits: Traits

    @classmethod
    def from_call(
        cls,
        call: Call,
        rules: Rules,
        functions: Fixed,
        input_count: int,
        outputs: Sequence[str],
        reads_lengths: bool = True,
    ) -> Self:
        """The arguments of an array function's call, whose values after the inputs are `outputs`, or one None.

        If it `reads_lengths`, those in the host's memory are checked.
        """
        self = object.__new__(cls)
        self._ask(rules, functions, input_count, outputs)
        self._bind(call)
        self._read(call, len(call.items))
        if reads_lengths:
            self._require_values(call)
        return self

    @property
    def has_mask(self) -> bool:
        """Whether there is a mask of the user's, as an array or a function."""
        return "mask" in self.operands or self.function.mask is not None

    @property
    def is_ragged(self) -> bool:
        """Whether K and V may hold rows that are not a sequence's own."""
        return bool(self.page) or "kv_lengths" in self.operands or "cu_seqlens_q" in self.operands

    @property
    def working_dtype(self) -> DType:
        """The dtype of the logits and of the rows' statistics."""
        return working_dtype(self.operands["q"].dtype)

    def problem(self) -> list[Any]:
        """Returns the last arguments of a launch, of which the kernel makes its `Problem`."""
        rules, form = self.rules, self.traits.logits
        scale, softcap = checks.scale_of(rules, self.traits.dim), rules.softcap or 1.0
        unit = scale if form == Logits.SCORES else softcap if form == Logits.CAPPED else 1.0
        window = [UNBOUNDED if x is None else min(x, UNBOUNDED) for x in (rules.before, rules.after)]
        sizes = self.batch, self.heads, self.heads // self.kv_heads, self.queries, self.keys, *window
        factors = scale, softcap, scale / softcap, unit, unit * math.log2(math.e)
        return [
            Fixed(self.traits, self.traits),
            self.fixed_function,
            *[constant(x) for x in sizes],
            Scalar(rules.top_left, -1),
            *[constant(x, self.working_dtype) for x in factors],
            divisor(self.heads // self.kv_heads),
            divisor(self.page),
            *[self.operands.get(name, ABSENT) for name in INPUTS[3:]],
            *self.score_args,
        ]

    def _ask(self, rules: Rules, functions: Fixed, input_count: int, outputs: Sequence[str]) -> None:
        self.rules, self.input_count, self._outputs = rules, input_count, tuple(outputs)
        self.function, self.fixed_function, self.user_key = functions.value, functions, functions.key
        self.user_function = functions.value if any(functions.value) else None

    def _settings_key(self) -> Hashable:
        return self.rules, self.fixed_function.key

    def _output_forms(self) -> dict[str, Allocation]:
        """Returns what each output that the pass can give must be."""
        raise NotImplementedError

    def _read(self, call: Call, count: int) -> None:
        given = [
            (slot, name) for slot, name in enumerate(self.fixed_inputs) if slot < 3 or call.items[slot] is not None
        ]
        self.operands = arrays = {name: array_at(call, slot) for slot, name in given}
        sizes = checks.sizes_of(arrays)
        self.batch, self.heads, self.kv_heads, self.queries, self.keys, self.page, self.sequences = sizes
        if "mask" in arrays:
            arrays["mask"] = checks.stretched_mask(arrays["mask"], (self.batch, self.heads, self.queries, self.keys))
        self.score_args = call.items[len(self.fixed_inputs) : self.input_count]
        checks.require_score_args(self.score_args, self.function, 0 not in sizes[:5])
        arrays.update((call.names[x.slot], x) for x in self.score_args if type(x) is View)
        self._read_outputs(call, count)
        sizes_of_heads, has_softcap = (arrays["q"].shape[3], arrays["v"].shape[3]), self.rules.softcap is not None
        self.traits = Traits(*sizes_of_heads, self._logits(), has_softcap, self._has_slope())

        if (mask := arrays.get("mask")) is not None:
            self.mask_varies = tuple(size > 1 and x != 0 for size, x in zip(mask.shape[:2], mask.strides, strict=False))
        else:
            self.mask_varies = (False, False) if self.user_function is None else self._trace()[1:3]
        classes = tuple([(name, x.dtype, len(x.shape), has_unit_stride(x)) for name, x in arrays.items()])
        self.kind = self.name, self.traits, classes, self.heads // self.kv_heads, self.page, self.mask_varies[1]
        self.kind += self.function.mask is None, self.function.score_mod is None, self.rules.is_deterministic
        self.kind += self.rules.after is None, len(self.score_args)

    def _logits(self) -> Logits:
        adds = "mask" in self.operands and self.operands["mask"].dtype.is_float
        if adds or self.function.score_mod is not None:
            return Logits.NATURAL
        if self.rules.softcap is not None:
            return Logits.CAPPED
        # Only a positive scale keeps the largest score the largest.
        return Logits.SCORES if self.rules.scale is None or self.rules.scale > 1e-20 else Logits.NATURAL

    def _has_slope(self) -> bool:
        return False

    def _read_outputs(self, call: Call, count: int) -> None:
        forms, first = self._output_forms(), self.input_count
        if call.items[first] is None and count == first + 1:
            outputs = [call.allocate(*forms[name]) for name in self._outputs]
        else:
            outputs = [array_at(call, slot) for slot in range(first, count)]
            for name, out in zip(self._outputs, outputs, strict=True):
                check_output(call, out, forms[name].shape, ())
                if out.dtype is not forms[name].dtype:
                    raise ArgumentTypeError(f"{call.names[out.slot]} is {out.dtype}; it must be {forms[name].dtype}")
        self.operands.update(zip(self._outputs, outputs, strict=True))
        self.output_slots, self.is_empty = [x.slot for x in outputs], all(0 in x.shape for x in outputs)

    def _require_values(self, call: Call) -> None:
        if call.place.kind == "cpu":
            checks.require_lengths(self.operands, self.queries, self.keys)

    def _traced_code(self) -> tuple[Any, ...]:
        return self._trace().code

    def _trace(self, learned: tuple[bool, ...] | None = None) -> FunctionTrace:
        return trace_of(self.fixed_function, self.score_args, self.working_dtype, learned)


class AttentionArguments(BaseArguments):
    """`out = attention(q, k, v)`, with the keywords of `tilewright.attention`. `out` may be a pair with the lse.

    `divisibility` and `alignment` state what the operands have, as in `TensorAttributes`: one number, or one by name.
    """

    name = "attention"

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        *,
        causal: bool | str = False,
        window: tuple[int | None, int | None] | None = None,
        mask: Any = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Any = None,
        score_mod: Callable[..., Any] | None = None,
        score_args: Sequence[Any] = (),
        cu_seqlens_q: Any = None,
        cu_seqlens_k: Any = None,
        kv_lengths: Any = None,
        block_table: Any = None,
        divisibility: Stated = None,
        alignment: Stated = None,
    ) -> None:
        outputs = require_outputs(out if isinstance(out, tuple | list) else (out,))
        if len(outputs) > 2:
            raise ArgumentError(f"out has {len(outputs)} arrays; it must be the result, or a pair with the lse")
        given = mask if callable(mask) else None, score_mod
        functions = functions_of(given, key_of(given, "the function"))
        lengths = cu_seqlens_q, cu_seqlens_k, kv_lengths, block_table
        inputs = q, k, v, None if callable(mask) else mask, sinks, *lengths, *checks.as_score_args(score_args)
        self._ask(
            checks.rules_of(causal, window, scale, softcap), functions, len(inputs), ("out", "lse")[: len(outputs)]
        )
        names = [*input_names(INPUTS, len(inputs)), *self._outputs]
        self._build((*inputs, *outputs), names, divisibility, alignment)

    def _output_forms(self) -> dict[str, Allocation]:
        return forward_outputs(self.operands["q"], self.operands["v"])


class AttentionBackwardArguments(BaseArguments):
    """The gradients `dq`, `dk` and `dv`, from the forward pass's `out` and `stats`, and the gradients of its results.

    `d_sinks` is optional, and so are the outputs of `sum_names`, which must hold zeros in the working dtype.
    `dq_sums` is a new array that takes the place of `dq`, for a kernel that `leaves_dq`.
    """

    name = "attention_backward"
    sums: Sequence[str]  # These are the outputs of `sum_names` that are asked for.
    fixed_inputs = (*INPUTS, "out", "stats", "d_out", "d_lse")

    def _output_forms(self) -> dict[str, Allocation]:
        given = {name: self.operands.get(of) for name, of in GRADIENTS.items()}
        forms = {name: Allocation(x.shape, x.dtype) for name, x in given.items() if x is not None}
        if "dq_sums" in self._outputs:
            forms["dq_sums"] = Allocation(dq_sums.shape_of(forms["dq"].shape), dtypes.float32)
        summed = zip(sum_names(1 + len(self.score_args)), (self.call.items[_MASK], *self.score_args), strict=True)
        return forms | {name: Allocation(x.shape, self.working_dtype) for name, x in summed if type(x) is View}

    def _read_outputs(self, call: Call, count: int) -> None:
        super()._read_outputs(call, count)
        self.sums = [name for name in sum_names(1 + len(self.score_args)) if name in self.operands]
        if "d_mask" in self.sums:
            self.operands["d_mask"] = checks.stretched_mask(self.operands["d_mask"], self.operands["mask"].shape)

    def _has_slope(self) -> bool:
        """A soft cap's slope must come after the sums, which `has_slope` sees to."""
        learned = tuple([name in self.sums for name in sum_names(1 + len(self.score_args))[1:]])
        if self.function.score_mod is not None and (self._trace(learned).has_slope or any(learned)):
            return True
        return self.rules.softcap is not None and (bool(self.sums) or self.function.score_mod is not None)


def sum_names(count: int) -> list[str]:
    """Returns the first `count` names of the gradients of the mask and of the items of `score_args`."""
    return ["d_mask", *(f"d_score_args[{i}]" for i in range(count - 1))][:count]


def forward_outputs(q: Any, v: Any) -> dict[str, Allocation]:
    """Returns the form of each output, from sizes that may be symbolic.

    `stats` has two numbers for each row: a logit near its largest, and the sum of its exponentials relative to that.
    The lse alone would not do for the backward pass, since adding a huge logit loses the sum.
    """
    rows, working = tuple(q.shape[:3]), working_dtype(q.dtype)
    return {
        "out": Allocation((*rows, v.shape[3]), q.dtype, head_order(q.strides)),
        "lse": Allocation(rows, working),
        "stats": Allocation((*rows, 2), working),
    }


def head_order(strides: Sequence[int]) -> tuple[int, ...] | None:
    """Returns the order in memory of the batch, the heads and the rows, or None if that is row-major."""
    order = *sorted(range(3), key=lambda axis: -abs(strides[axis])), 3
    return None if order == (0, 1, 2, 3) else order


def working_dtype(dtype: DType) -> DType:
    return dtypes.promote(dtype, dtypes.float32)


def functions_of(given: tuple[Any, Any] | None, key: Hashable) -> Fixed:
    """Returns the user's mask function and `score_mod` as kernels take them."""
    mask, score_mod = given or (None, None)
    if mask is None and score_mod is None:
        return NO_FUNCTIONS
    if score_mod is not None and not callable(score_mod):
        raise ArgumentTypeError(f"score_mod is of type {type(score_mod).__name__}; it must be a function")
    return Fixed(Functions(mask, score_mod), key)


def input_names(fixed: Sequence[str], count: int) -> list[str]:
    """Returns what errors call the `count` inputs of a pass."""
    return [*fixed, *(f"score_args[{i}]" for i in range(count - len(fixed)))]


def has_unit_stride(view: View) -> bool:
    """Returns whether an array's last axis is contiguous."""
    return bool(view.shape) and (view.strides[-1] == 1 or view.shape[-1] == 1)


def constant(number: float, dtype: DType = dtypes.int32) -> Scalar:
    """Returns a run-time argument that is part of the plan."""
    scalar = Scalar(number, -1)
    scalar.dtype = dtype
    return scalar


def trace_of(
    functions: Fixed, score_args: Sequence[Any], dtype: DType, learned: tuple[bool, ...] | None = None
) -> FunctionTrace:
    """Traces the functions on `score_args`, of whose arrays it reads the dtype and rank. A key of None keeps nothing.

    For the backward pass, `learned` says which of them need a gradient.
    """
    specs = tuple(spec_of(x) if type(x) is Scalar else _table_spec(x.dtype, len(x.shape)) for x in score_args)
    if (found := _traces.get(key := (functions.key, specs, dtype, learned))) is None:
        found = _traced(functions.value, specs, dtype, learned)
        if functions.key is not None:
            _traces[key] = found
    return found


def _table_spec(dtype: DType, rank: int) -> TensorSpec:
    return TensorSpec(dtype, (ANY,) * rank, False, False, False)


def _traced(functions: Functions, specs: Sequence[Any], dtype: DType, learned: Sequence[bool] | None) -> FunctionTrace:
    """Traces the functions alone. An index that the mask never reads can be swapped for another with no effect."""
    found: list[Any] = []

    def probe(*arguments: Any) -> None:
        one, *index = arguments[:5]
        blank = Problem.of([None] * len(Problem._fields))
        problem = blank._replace(functions=functions, score_args=arguments[5:], gain=lang.cast(1, dtype))
        problem = problem._replace(traits=Traits(0, 0, Logits.NATURAL, False), heads=one, queries=one, keys=one)
        statements = current().block.statements
        if functions.mask is not None:
            found.append(problem.call_mask(index))
        code = list(statements), *found
        varies = [digest_of(index[axis], code) != digest_of(Value(dtypes.int32), code) for axis in (0, 1)]
        score, has_slope = current().declare(Value(dtype)), False
        found.append(problem.logit(score, index, abs))
        if learned is not None:
            sums = [x if is_learned else None for x, is_learned in zip(arguments[5:], learned, strict=True)]
            has_slope = not modified(problem, score, index, abs, sums).slope.is_one
        found[:] = (arguments[:5], statements, *found), *varies, has_slope

    layout = Layout([dtypes.int32] * 5 + list(specs), [""] * (5 + len(specs)))
    trace_kernel(lambda *arguments: probe(*arguments), layout, (1, 1, 1), (1, 1, 1))
    return FunctionTrace(*found)
