"""The designs on offer, and what each would cost."""

from collections.abc import Iterator

from tilewright.catalog.arguments.reduction import ReductionArguments
from tilewright.catalog.arguments.signatures import COLUMN, FULL
from tilewright.kernels.reduce.design import GATHERED, RAGGED, SCALAR, WHOLE, Design
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import HOPPER, WARP_SIZE
from tilewright.targets.cpu import CPU

REGISTERS = 1 << 16  # of a multiprocessor

_FEWEST_THREADS = 128
_HOST_LANES = 16
_MOST_ROWS = 8  # of a thread on a GPU

# Threads along a row, lines of each, and blocks in a cluster. A thread has room for more lines of a lone input.
_IN_A_BLOCK = [
    *((width, 2, 1) for width in (2, 4, 8, 16, 32)),
    *((width, depth, 1) for width in (32, 64, 128, 256, 512) for depth in (3, 4)),
]
_LONE_IN_A_CLUSTER = [(256, 8, 2), (256, 8, 4), (256, 8, 8), (512, 8, 8)]
_SEVERAL_IN_A_CLUSTER = [(256, 4, 4), (256, 4, 8), (256, 8, 8), (512, 8, 8)]
_LOOPED = (1, 4, 8, 32, 64, 128, 256, 512, 1024)
_LEAST_REGISTERS, _SPARE_REGISTERS = 64, 28  # with fewer, the compiler holds loads back

# In cycles.
_LATENCY, _BARRIER, _LAUNCH, _HOST_STEP = 900, 300, 4000, 40
_BYTES_PER_CYCLE = 18  # of one multiprocessor's share of the memory


def designs_for(args: ReductionArguments) -> Iterator[Design]:
    """Those for one kind of arguments."""
    full = {name: x.dtype.itemsize for name, x in args.operands.items() if args._roles[name].extent == FULL}
    read = [itemsize for name, itemsize in full.items() if name in args._signature.inputs]
    on_host, widest = args.machine.target is CPU, max(full.values())
    lanes = _HOST_LANES if on_host else min(VECTOR_BYTES // widest, _MOST_ROWS if args._across else VECTOR_BYTES)
    modes = {WHOLE: lanes} if on_host or any(args._steps[name] == 1 for name in full) else {}
    if args._across:
        modes[GATHERED] = min(lanes, 4 if on_host or len(full) > 1 else _MOST_ROWS)
    elif modes and len(args._shape) == args.kept + 1:
        modes[RAGGED] = lanes
    for mode, count in (modes | {SCALAR: 1}).items():
        for x in _on_host() if on_host else _across(mode) if args._across else _along(args, mode, len(read)):
            design = x._replace(across=args._across, mode=mode, lanes=count)
            if (registers := _registers(design, args, sum(read), widest)) * design.threads <= REGISTERS:
                yield design._replace(registers=registers)


def _registers(design: Design, args: ReductionArguments, read_bytes: int, widest: int) -> int:
    """Room for a step's loads, and some. A state for each of many rows takes twice as much, but for a plain sum."""
    if not design.across:
        weights = [x.dtype.itemsize for name, x in args.operands.items() if args._roles[name].extent == COLUMN]
        read_bytes += sum(weights) if design.mode == WHOLE else 4 * len(weights)
    needed = max(_LEAST_REGISTERS, design.depth * design.lanes * read_bytes // 4 + _SPARE_REGISTERS)
    is_heavy = widest == 8 or (design.rows_per_thread == _MOST_ROWS and args.function not in ("sum", "mean"))
    return max(needed, 2 * _LEAST_REGISTERS * is_heavy)


def _on_host() -> list[Design]:
    return [Design(1, 1, 4), Design(1, 1, 4, splits=True)]


def _across(mode: str) -> Iterator[Design]:
    yield Design(1, 256, 4)
    for breadth in {WHOLE: (8,), GATHERED: (32,), SCALAR: (32, 8, 2)}[mode]:
        yield from (Design(256 // breadth, breadth, 4, splits=splits) for splits in (False, True))
    if mode == WHOLE:
        yield from (Design(8, 32, 4), Design(128, 8, 4))


def _along(args: ReductionArguments, mode: str, inputs: int) -> Iterator[Design]:
    signature, depth = args._signature, 8 if mode == SCALAR else 4
    if signature.reduces and signature.writes_elements:
        clusters = _LONE_IN_A_CLUSTER if inputs == 1 else _SEVERAL_IN_A_CLUSTER
        for width, lines, cluster in _IN_A_BLOCK + clusters * ((args.machine.target.capability or HOPPER) >= HOPPER):
            if width >= WARP_SIZE or mode != RAGGED:  # which needs a thread for each edge
                yield Design(width, max(_FEWEST_THREADS // width, 1), lines, cluster, loops=False)
    for width in _LOOPED:
        yield Design(width, max(_FEWEST_THREADS // width, 1), depth)
    yield Design(256, 1, depth, splits=True)


def resident_blocks(design: Design) -> int:
    """How many a multiprocessor is to hold."""
    return min(REGISTERS // (design.registers * design.threads), 16)


def groups(design: Design, rows: int) -> int:
    """How many blocks' worth of rows there are."""
    return -(-rows // design.rows_per_block)


def parts(design: Design, args: ReductionArguments) -> int:
    """How many blocks share a row.

    With a reduction they fill the device once, or else so often that the last wave matters little.
    """
    if not design.splits:
        return 1
    steps, units = -(-args.size // design.elements_per_step) or 1, args.machine.units
    if design.threads == 1:
        return max(1, min(steps // 256, 4 * units // (groups(design, args.rows) or 1)))
    if not args._signature.reduces:
        return steps
    slots, count = units * resident_blocks(design), groups(design, args.rows) or 1
    return min(steps, slots // count if 4 * count <= slots else -(-4 * slots // count))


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
    waves = max(1.0, blocks / (units * resident_blocks(design)))
    waiting = waves * (steps * passes * _LATENCY + barriers * _BARRIER)
    run_bytes = (design.breadth if design.across else design.width) * design.lanes * element_bytes
    traffic = rows * args.size * element_bytes * (1 + (passes - 1) / 2) * (1 + 4 / run_bytes)
    moving = traffic / (_BYTES_PER_CYCLE * min(units, 2 * blocks or 1))
    per_line = {WHOLE: 8, RAGGED: 10, GATHERED: 12, SCALAR: 16}[design.mode] * design.lanes
    instructions = blocks * design.threads * (100 + 60 * barriers + steps * passes * design.depth * per_line)
    last_block = waiting / waves
    return max(moving, waiting) + waiting / 16 + last_block + instructions / (1024 * units) + launches
