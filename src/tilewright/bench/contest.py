"""Checks a result, then races it against its peers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tilewright import driver
from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, WrongResultError, check
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS
from tilewright.bench.timing import Contestant, InputSets
from tilewright.ops.quantize.conversions import parts_of

MOST_CHECKED = 1 << 27  # a larger result or first operand is sampled, since a check takes several float64 copies
SAMPLED_ROWS = 1024


def input_sets(library: Library, label: str, make: Callable[[], tuple[Any, ...]], read: int | None = None) -> InputSets:
    """Makes random inputs with `make`. On a GPU, the first `read` arrays of all the sets together exceed L2."""
    library.seed(label)
    first = make()
    count = timing.sets_to_exceed(driver.Device(0).l2_bytes, bytes_of(*first[:read])) if library.on_gpu else 2
    return [first, *(make() for _ in range(count - 1))]


def bytes_of(*operands: Any) -> int:
    """Returns the bytes of some arrays, each counted once. They may be `Quantized`."""
    return sum({id(part): part.nbytes for x in operands for part in parts_of(x) if part is not None}.values())


def runner_of(library: Library, contestant: Contestant, sets: InputSets) -> timing.Runner:
    """Returns a graph on a GPU, and plain calls on the host."""
    if isinstance(library, PyTorch) and library.on_gpu:
        return timing.GraphRunner(library.torch, contestant, sets)
    return timing.HostRunner(contestant, sets)


def both_passes(library: PyTorch, function: Contestant, leaves: int) -> Contestant:
    """Returns what gives the result and the gradients of the first `leaves` inputs. Its last input is the result's."""

    def call(*inputs: Any) -> tuple[Any, ...]:
        wanted = [x.detach().requires_grad_() for x in inputs[:leaves]]
        out = function(*wanted, *inputs[leaves:-1])
        return out.detach(), *library.torch.autograd.grad(out, wanted, inputs[-1])

    return call


def contest(
    library: Library,
    case: str,
    ours: Contestant,
    peers: Mapping[str, Contestant],
    sets: InputSets,
    by_rows: bool = False,
) -> tuple[dict[str, float], Errors]:
    """Returns microseconds per call, and errors. The first peer sets the accuracy limit and the float64 answer.

    `by_rows` says that a row of the first input gives that row of the result, so a huge one can be checked by a sample.
    """
    runners = {name: runner_of(library, contestant, sets) for name, contestant in {OURS: ours, **peers}.items()}
    judge = next(iter(peers))
    result, theirs, (first, *others) = runners[OURS].result(), runners[judge].result(), sets[-1]
    if by_rows and max(math.prod(result.shape), math.prod(first.shape)) > MOST_CHECKED:
        if (result != result).any():
            raise WrongResultError(f"{case}: the result is wrong; some of it is NaN, or was not written")
        result, theirs, first = (x[..., _sample(result.shape[-2]), :] for x in (result, theirs, first))
    errors = check(case, result, theirs, peers[judge](*map(library.widen, (first, *others))))
    return timing.race(runners), errors


def _sample(rows: int) -> list[int]:
    """Samples rows from the last, which ends a ragged tile. An odd step meets every position within a tile."""
    return list(range(rows - 1, -1, -(rows // SAMPLED_ROWS | 1)))
