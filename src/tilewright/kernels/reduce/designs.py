"""The designs on offer, and what each would cost."""

from collections.abc import Iterator

from tilewright.catalog.arguments.reduction import ReductionArguments
from tilewright.catalog.arguments.signatures import FULL
from tilewright.kernels.reduce.design import GATHERED, RAGGED, SCALAR, WHOLE, Design
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import HOPPER, WARP_SIZE
from tilewright.targets.cpu import CPU

_FEWEST_THREADS = 128
_HOST_LANES = 16

# Threads along a row, lines of each, and blocks in a cluster.
_HELD = [
    *((width, 2, 1) for width in (2, 4, 8, 16, 32)),
    *((width, depth, 1) for width in (32, 64, 128, 256, 512) for depth in (3, 4)),
    *((256, 8, cluster) for cluster in (2, 4, 8)),
    (512, 8, 8),
]
_LOOPED = (1, 4, 8, 32, 64, 128, 256, 512)

# In cycles.
_LATENCY, _BARRIER, _LAUNCH, _HOST_STEP = 900, 300, 4000, 40
_BYTES_PER_CYCLE = 18  # of one multiprocessor's share of the memory
_THREADS_IN_FLIGHT = 1536  # of a multiprocessor


def designs_for(args: ReductionArguments) -> Iterator[Design]:
    """Those for one kind of arguments."""
    full = [
        (x.dtype.itemsize, args._steps[name]) for name, x in args.operands.items() if args._roles[name].extent == FULL
    ]
    on_host, is_lined = args.machine.target is CPU, any(step == 1 for _, step in full)
    lanes = (
        _HOST_LANES
        if on_host
        else min(VECTOR_BYTES // max(size for size, _ in full), _HOST_LANES // (1 + args._across))
    )
    modes = {WHOLE: lanes} if is_lined or on_host else {}
    if args._across:
        modes[GATHERED] = 4
    elif modes and len(args._shape) == args.kept + 1:
        modes[RAGGED] = lanes
    for mode, count in (modes | {SCALAR: 1}).items():
        shapes = _on_host() if on_host else _across(mode) if args._across else _along(args, mode)
        yield from (x._replace(across=args._across, mode=mode, lanes=count) for x in shapes)


def _on_host() -> list[Design]:
    return [Design(1, 1, 4), Design(1, 1, 4, splits=True)]


def _across(mode: str) -> Iterator[Design]:
    yield Design(1, 256, 4)
    for breadth in (32, 8, 2) if mode == SCALAR else (32, 8) if mode == WHOLE else (32,):
        yield from (Design(256 // breadth, breadth, 4, splits=splits) for splits in (False, True))


def _along(args: ReductionArguments, mode: str) -> Iterator[Design]:
    signature, depth = args._signature, 8 if mode == SCALAR else 4
    if signature.reduces and signature.writes_elements:
        has_clusters = (args.machine.target.capability or HOPPER) >= HOPPER
        for width, lines, cluster in _HELD:
            if (cluster == 1 or has_clusters) and (width >= WARP_SIZE or mode != RAGGED):  # a thread for each edge
                yield Design(width, max(_FEWEST_THREADS // width, 1), lines, cluster, loops=False)
    for width in _LOOPED:
        yield Design(width, max(_FEWEST_THREADS // width, 1), depth)
    yield Design(256, 1, depth, splits=True)


def groups(design: Design, rows: int) -> int:
    """How many blocks' worth of rows there are."""
    return -(-rows // design.rows_per_block)


def parts(design: Design, args: ReductionArguments) -> int:
    """How many blocks share a row. With a reduction, they are as many as fill the device once."""
    if not design.splits:
        return 1
    steps, units = -(-args.size // design.elements_per_step) or 1, args.machine.units
    if design.threads == 1:
        return max(1, min(steps // 256, 4 * units // (groups(design, args.rows) or 1)))
    if not args._signature.reduces:
        return steps
    return max(1, min(steps, units * (1024 // design.threads) // (groups(design, args.rows) or 1)))


def cycles(design: Design, args: ReductionArguments, rows: int, element_bytes: int) -> float:
    """The time of the memory or of the waits, whichever is longer, and a share of the instructions."""
    signature, units, shares = args._signature, args.machine.units, parts(design, args)
    blocks, steps = groups(design, rows) * design.cluster * shares, -(-args.size // (design.elements_per_step * shares))
    passes = 2 if signature.reduces and signature.writes_elements and design.loops else 1
    launches = _LAUNCH * (design.splits and signature.reduces)
    if design.threads == 1:
        scattered = 2 if design.mode == GATHERED else 1
        return -(-blocks // units) * (steps * scattered + 1) * _HOST_STEP + launches + (design.mode == RAGGED)
    barriers = signature.reduces * ((design.width > (1 if design.across else WARP_SIZE)) + 2 * (design.cluster > 1))
    waves = max(1.0, blocks * design.threads / (units * _THREADS_IN_FLIGHT))
    waiting = waves * (steps * passes * _LATENCY + barriers * _BARRIER)
    run_bytes = (design.breadth if design.across else design.width) * design.lanes * element_bytes
    traffic = rows * args.size * element_bytes * (1 + (passes - 1) / 2) * (1 + 8 / run_bytes)
    moving = traffic / (_BYTES_PER_CYCLE * min(units, 2 * blocks or 1))
    per_line = {WHOLE: 8, RAGGED: 10, GATHERED: 12, SCALAR: 16}[design.mode] * design.lanes
    instructions = blocks * design.threads * (100 + 60 * barriers + steps * passes * design.depth * per_line)
    return max(moving, waiting) + waiting / 8 + instructions / (512 * units) + launches
