"""Register budgets (setmaxnreg), and the search for a claim that would wait for ever.

A block's threads share the registers that they started with. A claim waits until others have released enough, and a
warpgroup that returns releases nothing.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.base.errors import CompileError
from tilewright.lang import ir
from tilewright.lang.hopper import instruction
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.intervals import Bounds, Dataflow, Interval, calls_in
from tilewright.lang.trace import Trace, current
from tilewright.lang.values import Value

_MULTIPROCESSOR_REGISTERS = 65536
_MOST, _STEP = 256, 8
_CLAIM = "claim_registers"
_PER_THREAD = frozenset(("thread", "elect_one", "atomic", "load_acquire", "shared"))


def _set_registers(name: str, direction: str, count: int) -> None:
    if type(count) is not int or count not in range(24, _MOST + 1, _STEP):
        raise CompileError(f"a register budget is a multiple of 8 from 24 to 256, not {count}")
    trace = current()
    trace.resident_blocks = 1  # the instruction is ignored unless the budget at entry is fixed
    form = ir.simulated(name.upper(), str(count), "ENTRY_REGISTERS")
    instruction(name, f"setmaxnreg.{direction}.sync.aligned.u32 {count};", form, exclusive=True)
    trace.budgets[trace.block.statements[-1]] = count


def release_registers(count: int) -> None:
    """Lowers each thread's register budget to `count` (setmaxnreg.dec)."""
    _set_registers("release_registers", "dec", count)


def claim_registers(count: int) -> None:
    """Raises each thread's register budget to `count` (setmaxnreg.inc), once others have released enough."""
    _set_registers(_CLAIM, "inc", count)


def _claims(trace: Trace) -> dict[ir.Call, int]:
    traced = (call for call, _ in calls_in(trace.root) if call.intrinsic.name == _CLAIM) if trace.budgets else ()
    return {call: trace.budgets[call] for call in traced}


def entry_registers(trace: Trace) -> int:
    """Returns the budget that ptxas starts each thread with: an equal share, but no more than the largest claim."""
    threads = math.ceil(math.prod(trace.block_shape) / WARPGROUP_SIZE) * WARPGROUP_SIZE
    share = _MULTIPROCESSOR_REGISTERS // threads // _STEP * _STEP
    return min(share, max(_claims(trace).values(), default=_MOST))


class _WarpgroupBounds(Bounds):
    """Bounds the integers of one warpgroup, whose shuffles stay within it."""

    def _define(self, name: str, result: Value, operands: Sequence[Value]) -> None:
        if name == "bitcast" and result.lanes == operands[0].lanes:
            name = "cast"
        super()._define(name, result, operands)

    def _apply(self, name: str, operands: Sequence[Value]) -> Interval | None:
        return self.of(operands[0]) if name == "shuffle" else super()._apply(name, operands)


def _uniform(trace: Trace, parameters: Sequence[ir.Parameter]) -> set[int]:
    """Returns the ids of symbols that are known to be the same in all threads of a block."""
    uniform = {id(parameter.symbol) for parameter in parameters}
    for call, _ in calls_in(trace.root):
        if call.intrinsic.name not in _PER_THREAD and all(x.text or id(x) in uniform for x in call.operands):
            uniform.add(id(call.result))
    return uniform


class _Warpgroup:
    """Follows one warpgroup through a kernel. Where its branch is not known, it takes both."""

    def __init__(self, trace: Trace, size: int, bounds: Bounds, uniform: set[int], entry: int) -> None:
        self.size = size
        self.reached: set[ir.Statement] = set()  # It may run these releases and claims.
        self._budgets, self._bounds, self._uniform = trace.budgets, bounds, uniform
        self._jumps: dict[tuple[int, bool], set[int]] = defaultdict(set)
        self.last = min(self._walk(trace.root, {entry}, True), default=0)  # It ends with at least this budget.
        self.lowest = min([entry, *(trace.budgets[call] for call in self.reached)])

    def _walk(self, block: ir.Block, budgets: set[int], whole_block: bool) -> set[int]:
        """Returns the budgets that it may have after `block`, from those that it may have before."""
        for statement in block.statements:
            if not budgets:
                break
            match statement:
                case ir.Call() if statement in self._budgets:
                    self.reached.add(statement)
                    budgets = {self._budgets[statement]}
                case ir.Block():
                    budgets = self._walk(statement, budgets, whole_block)
                case ir.ByTarget(cuda, _):
                    budgets = self._walk(cuda, budgets, whole_block)
                case ir.If(condition, then, otherwise):
                    truth, together = self._bounds.of(condition), whole_block and id(condition) in self._uniform
                    arms = [then] * truth.most + [otherwise] * (not truth.least)
                    budgets = set().union(*(self._walk(arm, budgets, together) for arm in arms))
                case ir.Loop(body):  # Any pass may start with a budget that another has set.
                    budgets = budgets | {self._budgets[call] for call, _ in calls_in(body) if call in self._budgets}
                    self._walk(body, budgets, False)
                case ir.Goto(label):
                    self._jumps[id(label), whole_block and not self.reached] |= budgets
                    budgets = set()
                case ir.Labeled(body, label):
                    budgets = self._walk(body, budgets, whole_block) | self._jumps[id(label), False]
                    if not self.reached:  # A block that skips every budget as a whole does not excuse the others.
                        budgets |= self._jumps[id(label), True]
        return budgets


class Shortfall(NamedTuple):
    """Why a claim cannot be met, and its line."""

    message: str
    location: ir.Location


def shortfall(trace: Trace, parameters: Sequence[ir.Parameter]) -> Shortfall | None:
    """Returns a claim that cannot be met, whichever way the warpgroups go at the branches that are not known."""
    if not (claims := _claims(trace)):
        return None
    threads, entry = math.prod(trace.block_shape), entry_registers(trace)
    flow, uniform = Dataflow(trace.root), _uniform(trace, parameters)
    is_flat = threads == trace.block_shape[0]
    indices = [x.result for x in flow.steps if x.intrinsic.cuda == "threadIdx.x" and is_flat]
    groups = []
    for first in range(0, threads, WARPGROUP_SIZE):
        size = min(WARPGROUP_SIZE, threads - first)
        bounds = _WarpgroupBounds(
            flow, [(x, Interval(first, first + size - 1)) for x in indices if isinstance(x, Value)]
        )
        groups.append(_Warpgroup(trace, size, bounds, uniform, entry))

    def total(budgets: Sequence[int]) -> int:
        return sum(budget * group.size for budget, group in zip(budgets, groups, strict=True))

    for call, count in sorted(claims.items(), key=lambda claim: -claim[1]):
        ways = [[count if x is group else x.lowest for x in groups] for group in groups if call in group.reached]
        needed = max(min(ways, key=total), [group.last for group in groups], key=total) if ways else None
        if needed and total(needed) > entry * threads:
            message = (
                f"claim_registers({count}) would wait for ever: the warpgroups' budgets of "
                f"{' + '.join(map(str, needed))} take {total(needed):,} registers, and the block's {threads} threads "
                f"start with {entry} each, or {entry * threads:,}; release more or claim fewer"
            )
            return Shortfall(message, call.location)
    return None
