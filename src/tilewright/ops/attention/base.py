"""What the operators of attention's two passes share: their settings and their plan."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright.base.errors import ArgumentError
from tilewright.catalog.selection import plan_of
from tilewright.kernels.attention import checks
from tilewright.kernels.attention.arguments import BaseArguments, functions_of, input_names
from tilewright.ops.operator import KernelChoice, Operator, Request, Size
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan


class AttentionSettings(NamedTuple):
    causal: bool | str
    window: Sequence[Size | None] | None
    scale: float | None
    softcap: float | None
    outputs: tuple[str, ...]
    kernel: KernelChoice


class Pass(Operator[AttentionSettings]):
    """One pass, whose kernels take `arguments`. The user's function is a pair: the mask function and `score_mod`."""

    Settings = AttentionSettings
    arguments: ClassVar[type[BaseArguments]]
    function_name = "function"
    is_deterministic = False

    def run_cold(self, request: Request[AttentionSettings], *others: Any) -> Any:
        out, count = request.out, len(request.settings.outputs)
        if out is not None and (len(out) if isinstance(out, tuple | list) else 1) != count:
            raise ArgumentError("out must be one array or, with return_lse, a pair with the lse")
        return super().run_cold(request, *others)

    def plan(self, call: Call, request: Request[AttentionSettings]) -> Plan:
        plan = plan_of(args := self.arguments_of(call, request), call, request.settings.kernel)
        # Lengths in the host's memory are checked on each call.
        return plan._replace(reusable=False) if call.place.kind == "cpu" and checks.has_lengths(args.operands) else plan

    def arguments_of(self, call: Call, request: Request[AttentionSettings]) -> BaseArguments:
        *rules, outputs, _ = request.settings
        checked = checks.rules_of(*rules)._replace(is_deterministic=self.is_deterministic)
        fixed = functions_of(request.function, request.key)
        return self.arguments.from_call(call, checked, fixed, len(request.inputs), outputs)

    def input_names(self, settings: AttentionSettings, count: int) -> Sequence[str]:
        return input_names(self.arguments.fixed_inputs, count)

    def output_names(self, settings: AttentionSettings, count: int) -> Sequence[str]:
        return settings.outputs[:count]
