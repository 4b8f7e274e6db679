"""The suites of the host's time, on arrays too small for the arithmetic to matter.

They time a matmul's call and its backward pass, the catalog, the making of a tensor map, and a call that the takeover
intercepts.
"""

import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import tilewright as tw
from tilewright import driver
from tilewright.base.bounded import forget_choices
from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, WrongResultError, check
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.models import taken_over
from tilewright.bench.results import OURS, Calls, Progress, Row, Target
from tilewright.bench.timing import Contestant, InputSets
from tilewright.bench.user import adder, with_gelu_tanh
from tilewright.ops.matmul.dense import linear, matmul
from tilewright.tma import tensor_map

BURST = 200  # a wait follows this many calls, since a full launch queue would make the host wait for the GPU
BURSTS = 30
NEW_SHAPES = 100
WARM_COST = 0.7  # this is a share of the peer's time
TRAINING_COST = 1.3  # this is a multiple of the peer's time
NEW_SHAPE_MICROSECONDS = 100
FIND_MICROSECONDS = 5000
SERVED_COST, DECLINED_COST = 1.4, 1.7  # under the takeover, these are multiples of PyTorch's time

_MAP_SHAPE, _MAP_BOX = (256, 256), (64, 32)


def host(library: Library, progress: Progress) -> Iterator[Row]:
    size, mm = 128 if library.on_gpu else 16, library.mm

    def ours_into(a: Any, b: Any, c: Any, *_: Any) -> Any:
        return matmul(a, b, out=c)

    def peer_into(a: Any, b: Any, c: Any, *_: Any) -> Any:
        return mm(a, b, out=c)

    cases: dict[str, tuple[Contestant, Contestant]] = {
        "matmul(a, b, out=c)": (ours_into, peer_into),
        "matmul(a, b)": (lambda a, b, *_: matmul(a, b), lambda a, b, *_: mm(a, b)),
        "matmul(x, w.T, epilogue=lambda ...)": (
            lambda a, b, c, w, bias: with_gelu_tanh(a, w, bias),
            lambda a, b, c, w, bias: library.gelu(library.linear(a, w, bias), True),
        ),
    }
    for case, (ours, peer) in cases.items():
        progress(case)
        library.seed(case)
        sets = [_inputs(library, size, size) for _ in range(BURST)]
        errors = _check_results(library, case, [ours(*inputs) for inputs in sets], peer, sets)
        samplers = {OURS: burst(library, ours, sets), library.name: burst(library, peer, sets)}
        row = Row(case, timing.medians(samplers, BURSTS), errors)
        yield row.aiming_at(1 / WARM_COST if library.on_gpu and ours is ours_into else None)
    progress(case := "a new shape, with out=")
    yield _new_shapes(library, case, size, ours_into, peer_into)
    if isinstance(library, PyTorch):
        progress(case := "linear(x, w, bias), with its backward pass")
        yield _training(library, case, size)


def _training(library: PyTorch, case: str, size: int) -> Row:
    """All three inputs get a gradient."""

    def both_passes(layer: Contestant) -> Contestant:
        def step(x: Any, w: Any, bias: Any, gradient: Any) -> Any:
            return library.torch.autograd.grad(layer(x, w, bias), (x, w, bias), gradient)

        return step

    def joined(step: Contestant) -> Contestant:
        return lambda *inputs: library.torch.cat([x.flatten() for x in step(*inputs)])

    library.seed(case)
    ours, peer = both_passes(linear), both_passes(library.linear)
    layers = [library.layer(size, size, size) for _ in range(BURST)]
    sets = [(*[x.requires_grad_() for x in layer], library.normal(size, size)) for layer in layers]
    with library.torch.enable_grad():
        errors = _check_results(library, case, [joined(ours)(*inputs) for inputs in sets], joined(peer), sets)
        samplers = {OURS: burst(library, ours, sets), library.name: burst(library, peer, sets)}
        row = Row(case, timing.medians(samplers, BURSTS), errors)
    return row.aiming_at(1 / TRAINING_COST if library.on_gpu else None)


def _inputs(library: Library, rows: int, size: int) -> tuple[Any, ...]:
    x, w, bias = library.layer(rows, size, size)
    return x, w.T, library.unwritten(rows, size), w, bias


def race(
    library: Library,
    case: str,
    ours: Contestant,
    our_sets: InputSets,
    peer: Contestant,
    sets: InputSets,
    cost: float | None = None,
    peer_name: str | None = None,
) -> Row:
    """Races the peer. `our_sets` hold the arrays of `sets`, output last. `cost` is our target over the peer's."""
    peer_name = peer_name or library.name
    for values in our_sets:
        ours(*values)
    errors = _check_results(library, case, [out for *_, out in sets], peer, sets)
    microseconds = timing.medians({OURS: burst(library, ours, our_sets), peer_name: burst(library, peer, sets)}, BURSTS)
    return Row(case, microseconds, errors).aiming_at(1 / cost if cost and library.on_gpu else None)


def _check_results(library: Library, case: str, results: list[Any], peer: Contestant, sets: InputSets) -> Errors:
    """Checks our result for each input set."""
    ours = library.join(results)  # this copies them before the peer writes to the same outputs
    theirs = library.join([peer(*inputs) for inputs in sets])
    return check(case, ours, theirs, library.join([peer(*map(library.widen, inputs)) for inputs in sets]))


def burst(library: Library, contestant: Contestant, sets: InputSets) -> Callable[[], float]:
    """Returns a sampler of the host's microseconds per call."""
    runner = timing.HostRunner(contestant, sets)

    def microseconds() -> float:
        library.synchronize()
        return runner.seconds(1) / runner.calls * 1e6

    return microseconds


def _new_shapes(library: Library, case: str, size: int, ours: Contestant, peer: Contestant) -> Row:
    """Even row counts bring in the kernels, and the odd ones between them are each timed once."""
    library.seed(case)
    sets = [_inputs(library, size + 2 + more, size) for more in range(2 * NEW_SHAPES)]
    known, new = sets[::2], sets[1::2]
    _check_results(library, case, [ours(*inputs) for inputs in known], peer, known)

    def one_at_a_time(contestant: Contestant, waiting: Iterator[tuple[Any, ...]]) -> float:
        inputs = next(waiting)
        start = time.perf_counter()
        contestant(*inputs)
        return (time.perf_counter() - start) * 1e6

    with_other_outputs = [(a, b, library.unwritten(*c.shape)) for a, b, c, *_ in new]
    samplers = {
        OURS: functools.partial(one_at_a_time, ours, iter(new)),
        library.name: functools.partial(one_at_a_time, peer, iter(with_other_outputs)),
    }
    library.synchronize()
    microseconds = timing.medians(samplers, NEW_SHAPES)
    errors = _check_results(library, case, [c for _, _, c, *_ in new], peer, new)
    target = Target.of_time(microseconds, NEW_SHAPE_MICROSECONDS) if library.on_gpu else None
    return Row(case, microseconds, errors, target=target)


def catalog(library: Library, progress: Progress) -> Iterator[Row]:
    size, mm, sum_into, add = 128 if library.on_gpu else 16, library.mm, library.add, adder()

    def inputs(case: str, transposed: bool = False) -> InputSets:
        progress(case)
        library.seed(case)
        layers = [library.layer(size, size, size) for _ in range(BURST)]
        return [(x, w.T if transposed else w, library.unwritten(size, size)) for x, w, _ in layers]

    def peer_sum(a: Any, b: Any, c: Any) -> Any:
        return sum_into(a, b, out=c)

    runs: list[tuple[Any, Contestant, bool, float | None]] = [
        (tw.GemmArguments, lambda a, b, c: mm(a, b, out=c), True, WARM_COST),
        (tw.ElementwiseArguments, peer_sum, False, None),
    ]
    for operation, peer, transposed, cost in runs:
        sets = inputs(case := f"kernel.run({operation.__name__})", transposed)
        built = [(operation(*arrays),) for arrays in sets]
        kernel = tw.find_kernels(built[0][0])[0]
        yield race(library, case, kernel.run, built, peer, sets, cost)

    sets = inputs(case := "elementwise(f)(a, b, out=c)")
    yield race(library, case, lambda a, b, c: add(a, b, out=c), sets, peer_sum, sets)

    for case, first_sight in (("find_kernels", False), ("find_kernels, on a new kind of arguments", True)):
        progress(case)
        microseconds = {OURS: statistics.median(_searches(library, case, size, first_sight))}
        yield Row(case, microseconds, target=Target.of_time(microseconds, FIND_MICROSECONDS))


def _searches(library: Library, case: str, size: int, first_sight: bool) -> Iterator[float]:
    """Yields the microseconds of a search for each layout of a matmul's three arrays."""
    arrays = [library.unwritten(size, size) for _ in range(3)]
    forget_choices()
    for layout in itertools.product(*((x, x.T) for x in arrays)):
        arguments = tw.GemmArguments(*layout)
        if not first_sight:
            tw.find_kernels(arguments)
        start = time.perf_counter()
        found = tw.find_kernels(arguments)
        seconds = time.perf_counter() - start
        if not found:
            raise WrongResultError(f"{case}: no kernel is found for {arguments}")
        yield seconds * 1e6


def descriptors(library: Library, progress: Progress) -> Iterator[Row]:
    sets = [(library.unwritten(*_MAP_SHAPE),) for _ in range(BURST)]
    progress(case := "tensor_map(x, box), on a layout seen before")
    if (made := tensor_map(sets[0][0], _MAP_BOX)).shape != _MAP_SHAPE or made.box_dim != _MAP_BOX:
        raise WrongResultError(f"{case}: the result is {made}")
    contestants: dict[str, Contestant] = {OURS: lambda x: tensor_map(x, _MAP_BOX)}
    if library.on_gpu and driver.Device(0).compute_capability >= (9, 0):
        contestants |= _cuda_core()
    yield Row(case, timing.medians({name: burst(library, run, sets) for name, run in contestants.items()}, BURSTS))


def _cuda_core() -> dict[str, Contestant]:
    try:
        core: Any = importlib.import_module("cuda.core")
        view = importlib.import_module("cuda.core.utils").StridedMemoryView
    except ImportError:
        return {}
    core.Device(0).set_current()
    return {"cuda.core": lambda x: view.from_any_interface(x, stream_ptr=-1).as_tensor_map(_MAP_BOX)}


def takeover(library: PyTorch, progress: Progress) -> Iterator[Row]:
    size = 128 if library.on_gpu else 16

    def real() -> Any:
        return library.normal(size, size)

    def imaginary() -> Any:
        return real().float() * 1j

    for how, make, force, served in (
        ("with force=True", real, True, True),
        ("of complex numbers", imaginary, False, False),
        ("by default", real, False, None),
    ):
        progress(how)
        library.seed(how)
        yield _takeover_row(library, f"torch.add {how}", [(make(), make()) for _ in range(BURST)], force, served)


def _takeover_row(library: PyTorch, case: str, sets: InputSets, force: bool, served: bool | None) -> Row:
    """`served` is what must become of the calls. If it is None, they need only all fare alike."""
    add, use = library.torch.add, functools.partial(taken_over, library, force)
    with use() as report:
        results = [add(*inputs) for inputs in sets]
    if not all(library.torch.equal(result, add(*inputs)) for result, inputs in zip(results, sets, strict=True)):
        raise WrongResultError(f"{case}: the result is wrong; it differs from PyTorch's")
    served = bool(Calls.of(report).served) if served is None else served
    expected = Calls(len(sets), 0) if served else Calls(0, len(sets))
    sampler = burst(library, add, sets)

    def ours() -> float:
        with use() as report:
            microseconds = _settled(sampler)
        total = Calls.of(report)
        if (calls := Calls(total.served // 2, total.declined // 2)) != expected:
            raise WrongResultError(f"{case}: a burst should count as {expected}, and the report has {calls}")
        return microseconds

    microseconds = timing.medians({OURS: ours, library.name: functools.partial(_settled, sampler)}, BURSTS)
    cost = SERVED_COST if served else DECLINED_COST
    target = Target(f"{cost} times {library.name}'s time", microseconds[OURS] <= cost * microseconds[library.name])
    case = f"{case}, {'served' if served else 'declined'}"
    return Row(case, microseconds, target=target if library.on_gpu else None, calls=expected)


def _settled(sampler: Callable[[], float]) -> float:
    """Returns the second of two bursts, since turning the takeover on or off leaves the first one cold."""
    sampler()
    return sampler()
