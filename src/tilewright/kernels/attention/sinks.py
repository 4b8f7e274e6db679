"""The gradient of the sinks. The backward pass leaves a term for each row, and one more launch adds them in order."""

from collections.abc import Mapping

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch
from tilewright.catalog.providers.language import Step
from tilewright.kernels.attention.arguments import BaseArguments, constant
from tilewright.kernels.attention.kernel import Scratch
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.common import ceil_div, pdl_sync, supports_pdl
from tilewright.lang.math import exp
from tilewright.lang.parameters import Fixed
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel
from tilewright.targets.cpu import CPU

_THREADS = 256


def steps(args: BaseArguments) -> list[Step]:
    return [(sum_terms, _threads(args), 1)] if "d_sinks" in args.operands else []


def scratch(args: BaseArguments) -> Scratch:
    shape = args.batch, args.heads, ceil_div(args.queries, 4) * 4
    return {"sink_terms": (shape, args.working_dtype)} if "d_sinks" in args.operands else {}


def launches(args: BaseArguments, arrays: Mapping[str, View]) -> list[Launch]:
    if "d_sinks" not in args.operands:
        return []
    config = _threads(args), supports_pdl(args.machine.target)
    given = args.operands["d_sinks"], arrays["sink_terms"], constant(args.queries)
    return [Launch(Fixed(config, config), *given, grid=args.heads)]


def term(problem: Problem, head: Index, peak: Value, total: Value, delta: Value, is_empty: Value) -> Value:
    """Returns the term of a row, from its statistics and its sum of O dO."""
    assert problem.sinks is not None
    weight = exp((problem.sinks[head].to(total.dtype) / problem.unit - peak) * problem.unit) / total
    found: Value = where(is_empty, 0.0, -weight * delta)
    return found


@kernel
def sum_terms(config: tuple[int, bool], d_sinks: lang.Tensor, terms: lang.Tensor, queries: Value) -> None:
    """Each block adds up the terms of one head."""
    (threads, pdl), head, thread = config, lang.block_index(), lang.thread_index()
    parts, total = lang.shared(terms.dtype, threads), lang.cast(0, terms.dtype)
    pdl_sync(pdl)
    for batch in lang.loop(terms.shape[0], unroll=1):
        for query in lang.loop(thread, queries, threads, unroll=8).known_to_fit():
            total += terms[batch, head, query]
    parts[thread] = total
    if threads > 1:
        lang.sync_block()
    if thread == 0:
        d_sinks[head] = sum(parts)


def _threads(args: BaseArguments) -> int:
    return 1 if args.machine.target is CPU else _THREADS
