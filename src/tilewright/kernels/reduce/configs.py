"""The designs on offer, and what each would cost."""

from collections.abc import Iterator

from tilewright.kernels.reduce.arguments import ReductionArguments
from tilewright.kernels.reduce.config import GATHERED, RAGGED, SCALAR, WHOLE, Design
from tilewright.kernels.reduce.signatures import COLUMN, FULL
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import HOPPER, WARP_SIZE
from tilewright.targets.cpu import CPU

REGISTERS = 1 << 16  # of a multiprocessor

_FEWEST_THREADS = 128
_HOST_LANES = 16
_FEW_LINES = 8  # a thread with more needs further registers, which float64 does not leave
_MOST_ROWS = 8  # of a thread on a GPU

# Threads along a row, lines of each, and blocks in a cluster. A thread has room for more lines of a lone input.
_IN_A_BLOCK = [
    *((width, 2, 1) for width in (2, 4, 8, 16, 32)),
    *((width, depth, 1) for width in (32, 64, 128, 256, 512) for depth in (3, 4)),
]
# Each depth is the greatest at which some number of blocks share a multiprocessor.
_LONE_IN_A_CLUSTER = [
    *((256, 8, cluster) for cluster in (1, 2, 4, 8)),
    *((128, depth, cluster) for depth in (13, 16) for cluster in (2, 4, 8)),
]
_SEVERAL_IN_A_CLUSTER = [(256, depth, cluster) for depth in (4, 7) for cluster in (2, 4, 8)]
_LOOPED_IN_A_CLUSTER = [(512, 2), (512, 4), (512, 8)]
_LOOPED = (1, 4, 8, 32, 64, 128, 256, 512, 1024)
_LEAST_REGISTERS, _SPARE_REGISTERS = 64, 28  # with fewer, the compiler holds loads back

# In cycles, fitted to timings on an H200. Clusters also wait for room, once they no longer all fit at once.
_START, _LATENCY, _BARRIER, _CLUSTER, _CLUSTER_QUEUE, _LAUNCH, _HOST_STEP = 1500, 600, 100, 1200, 4500, 6500, 40
_BYTES_PER_CYCLE = 17  # of one multiprocessor's share of the memory
_MOST_SHARES = 3  # that one block can take
_SHORT_RUN = 9  # bytes side by side, at which half of the traffic is wasted
_CACHE_BYTES = 80e6  # of rows under way, at which a second read misses half of the time
_SHUFFLE, _LOAD, _ADDITION, _ARITHMETIC = 8, 14, 2, 9  # instructions; the last two are for an element
_ISSUE = 128  # instructions of a multiprocessor in a cycle


def designs_for(args: ReductionArguments) -> Iterator[Design]:
    """Those for one kind of arguments."""
    full = {name: x.dtype.itemsize for name, x in args.operands.items() if args.roles[name].extent == FULL}
    read = [itemsize for name, itemsize in full.items() if name in args.signature.inputs]
    on_host, widest = args.machine.target is CPU, max(full.values())
    lanes = (
        _HOST_LANES if on_host else min(VECTOR_BYTES // widest, _MOST_ROWS if args.lines_span_rows else VECTOR_BYTES)
    )
    modes = {WHOLE: lanes} if on_host or any(args.line_strides[name] == 1 for name in full) else {}
    if args.lines_span_rows:
        modes[GATHERED] = min(lanes, 4 if on_host or len(full) > 1 else _MOST_ROWS)
    elif modes and len(args.shape) == args.kept + 1:
        modes[RAGGED] = lanes
    for mode, count in (modes | {SCALAR: 1}).items():
        for x in _on_host() if on_host else _across(mode) if args.lines_span_rows else _along(args, mode, len(read)):
            design = x._replace(across=args.lines_span_rows, mode=mode, lanes=count)
            if (registers := _registers(design, args, sum(read), widest)) * design.threads <= REGISTERS:
                yield design._replace(registers=registers)


def _registers(design: Design, args: ReductionArguments, read_bytes: int, widest: int) -> int:
    """Room for a step's loads, and some. A state for each of many rows takes twice as much, but for a plain sum."""
    if not design.across:
        weights = [x.dtype.itemsize for name, x in args.operands.items() if args.roles[name].extent == COLUMN]
        read_bytes += sum(weights) if design.mode == WHOLE else 4 * len(weights)
    spare = _SPARE_REGISTERS + 8 * (design.depth > _FEW_LINES)
    needed = max(_LEAST_REGISTERS, design.depth * design.lanes * read_bytes // 4 + spare)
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
    signature, depth = args.signature, 8 if mode == SCALAR else 4
    if signature.reduces and signature.writes_elements:
        clusters = (args.machine.target.capability or HOPPER) >= HOPPER and mode != SCALAR
        for width, lines, cluster in _IN_A_BLOCK + (_LONE_IN_A_CLUSTER if inputs == 1 else _SEVERAL_IN_A_CLUSTER):
            has_edges = width >= WARP_SIZE or mode != RAGGED  # each needs a thread
            if (clusters or cluster == 1) and has_edges and (lines <= _FEW_LINES or args.x.dtype.itemsize < 8):
                threads = _FEWEST_THREADS // (1 + (lines > 2))  # a block leaves only when its slowest row does
                yield Design(width, max(threads // width, 1), lines, cluster, loops=False)
        yield from (Design(width, 1, depth, cluster) for width, cluster in _LOOPED_IN_A_CLUSTER * clusters)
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
    if not args.signature.reduces:
        return steps
    slots, count = units * resident_blocks(design), groups(design, args.rows) or 1
    return min(steps, slots // count if 4 * count <= slots else -(-4 * slots // count))


def cycles(design: Design, args: ReductionArguments, rows: int, element_bytes: int) -> float:
    """The time of the memory, of the waits or of the instructions: the longest, or more if two are close.

    The last blocks leave the device partly idle.
    """
    signature, units, shares = args.signature, args.machine.units, parts(design, args)
    blocks, steps = groups(design, rows) * design.cluster * shares, -(-args.size // (design.elements_per_step * shares))
    passes = 2 if signature.reduces and signature.writes_elements and design.loops else 1
    launches = _LAUNCH * (design.splits and signature.reduces)
    if design.threads == 1:
        scattered = 2 if design.mode == GATHERED else 1
        return -(-blocks // units) * (steps * scattered + 1) * _HOST_STEP + launches + (design.mode == RAGGED)
    resident = min(resident_blocks(design), -(-blocks // units) or 1)
    waves = max(1.0, blocks / (units * resident))

    issuing = design.threads * _instructions(design, args, steps) / _ISSUE
    barriers = _BARRIER * (signature.reduces and design.width > (1 if design.across else WARP_SIZE))
    barriers += (design.cluster > 1) * (_CLUSTER + _CLUSTER_QUEUE * (waves > 1))
    one_block = steps * passes * _LATENCY + barriers + 1.2 * issuing

    under_way = args.size * element_bytes * design.rows_per_block * resident * units / (design.cluster * shares)
    again = (passes - 1) * under_way**2 / (under_way**2 + _CACHE_BYTES**2) / 2
    itemsize = element_bytes / (1 + signature.writes_elements)
    run_bytes = (design.breadth if design.across else design.width) * design.lanes * itemsize
    traffic = rows * args.size * element_bytes * (1 + again) * (1 + (_SHORT_RUN / run_bytes) ** 2)
    moving = traffic / (_BYTES_PER_CYCLE * min(units, _MOST_SHARES * blocks or 1))

    total: float = (moving**6 + (waves * one_block) ** 6 + (-(-blocks // units) * issuing) ** 6) ** (1 / 6)
    return total + one_block / 4 + launches + _START * (1 if design.mode in (WHOLE, RAGGED) else 2)


def _instructions(design: Design, args: ReductionArguments, steps: int) -> float:
    """Of one thread."""
    loads = design.lanes if design.mode == GATHERED else 1.1 if design.mode == RAGGED else 1
    per_line = loads * _LOAD + design.lanes * (_ADDITION if args.function in ("sum", "mean") else _ARITHMETIC)
    shuffles = (min(design.width, WARP_SIZE).bit_length() - 1) * design.rows_per_thread
    return shuffles * _SHUFFLE + steps * design.depth * per_line * (1 + args.signature.writes_elements)
