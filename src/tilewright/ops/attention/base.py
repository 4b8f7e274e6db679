"""What the operators of attention's two passes share: their settings and their plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright.base.errors import ArgumentError, GradientError
from tilewright.catalog.selection import plan_of
from tilewright.kernels.attention import checks
from tilewright.kernels.attention.arguments import NO_FUNCTIONS, BaseArguments, functions_of, input_names
from tilewright.lang.keys import Opaque
from tilewright.ops.operator import Inputs, KernelChoice, Operator, Request, UserFunction
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan


class UserFunctions:
    """A call's mask function and `score_mod`. Two are equal if they give the same code."""

    def __init__(self, mask: Callable[..., Any] | None, score_mod: Callable[..., Any] | None) -> None:
        self.fixed = functions_of(mask, score_mod)
        self._traced: Hashable = None  # The forward pass notes here the trace of functions that have no key.

    def require_unchanged(self, traced: Hashable = None) -> None:
        """Refuses a backward pass that would use another mask than the forward pass did."""
        if type(self.fixed.key) is Opaque:
            self._traced = self._traced or traced
            is_same = traced in (None, self._traced)
        else:
            is_same = functions_of(*self.fixed.value) == self.fixed
        if not is_same:
            raise GradientError(
                "a value that the mask function reads has changed since attention's forward pass; "
                "pass that value in score_args"
            )

    def __hash__(self) -> int:
        return hash(self.fixed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunctions) and self.fixed == other.fixed


class AttentionSettings(NamedTuple):
    causal: bool | str
    window: Sequence[int | None] | None
    scale: float | None
    softcap: float | None
    outputs: tuple[str, ...]
    functions: UserFunctions | None
    kernel: KernelChoice


class Pass(Operator[AttentionSettings]):
    """One pass, whose kernels take `arguments`."""

    Settings = AttentionSettings
    arguments: ClassVar[type[BaseArguments]]
    is_deterministic = False

    def evaluate(self, inputs: Inputs, out: Any, settings: AttentionSettings, function: UserFunction = None) -> Any:
        return self.run(inputs, out, settings, None, settings.functions and settings.functions.fixed.key, True)

    def run_cold(self, request: Request[AttentionSettings], *others: Any) -> Any:
        out, count = request.out, len(request.settings.outputs)
        if out is not None and (len(out) if isinstance(out, tuple | list) else 1) != count:
            raise ArgumentError("out must be one array or, with return_lse, a pair with the lse")
        return super().run_cold(request, *others)

    def plan(self, call: Call, request: Request[AttentionSettings]) -> Plan:
        *rules, outputs, functions, kernel = request.settings
        checked = checks.rules_of(*rules)._replace(is_deterministic=self.is_deterministic)
        fixed = NO_FUNCTIONS if functions is None else functions.fixed
        args = self.arguments.from_call(call, checked, fixed, len(request.inputs), outputs)
        if functions is not None and type(fixed.key) is Opaque:
            args.resolve_key()
            functions.require_unchanged(args.user_key)
        plan = plan_of(args, call, kernel)
        # Lengths in the host's memory are checked on each call.
        return plan._replace(reusable=False) if call.place.kind == "cpu" and checks.has_lengths(args.operands) else plan

    def input_names(self, settings: AttentionSettings, count: int) -> Sequence[str]:
        return input_names(self.arguments.fixed_inputs, count)

    def output_names(self, settings: AttentionSettings, count: int) -> Sequence[str]:
        return settings.outputs[:count]
