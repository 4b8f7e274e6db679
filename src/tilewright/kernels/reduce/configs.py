"""A config says how a kernel shares rows among threads. This module lists those on offer, and estimates their costs.

As everywhere in the language, a *line* is a short vector of `lanes` elements.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.kernels.common import ceil_div
from tilewright.kernels.reduce.arguments import COLUMN, FULL, ReductionArguments, RowArguments
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import HOPPER, WARP_SIZE
from tilewright.targets.cpu import CPU

# The mode says how lines lie in memory.
WHOLE = "whole"  # Every line is an aligned vector.
RAGGED = "ragged"  # So is every line, but a row has single elements before its first line and after its last.
GATHERED = "gathered"  # Each lane is loaded by itself, under any strides.
SCALAR = "scalar"  # A line has one lane.

# A persistent block loads its next row into registers, or prefetches it to the L2 cache, or has one row in each.
TO_REGISTERS, TO_L2, TO_BOTH = 1, 2, 3

REGISTERS_PER_SM = 1 << 16
MIN_REGISTERS = 64  # With fewer for each thread, the compiler holds loads back.
MIN_THREADS = 128
HOST_LANES = 16

_SPARE_REGISTERS = 28
_FEW_LINES = 8  # A thread with more lines needs further registers, which float64 does not leave.
_MAX_ROWS_PER_THREAD = 8

# Each of these is the threads per row, the lines per thread, and the blocks in a cluster.
_HELD_BY_BLOCK = [
    *((threads, 2, 1) for threads in (2, 4, 8, 16, 32)),
    *((threads, lines, 1) for threads in (32, 64, 128, 256, 512) for lines in (3, 4)),
]
# Each count of lines is the greatest at which some number of blocks share an SM. One input leaves room for more.
_HELD_BY_CLUSTER_ONE_INPUT = [
    *((256, 8, cluster) for cluster in (1, 2, 4, 8)),
    *((128, lines, cluster) for lines in (13, 16) for cluster in (2, 4, 8)),
    *[(128, 20, 8), (512, 8, 8)],  # These hold the largest vocabularies.
]
_HELD_BY_CLUSTER = [(256, lines, cluster) for lines in (4, 7) for cluster in (2, 4, 8)]
# Each of these is the threads per row, the lines per thread and the prefetch. Of equal sizes, the earlier is the faster
# on an H200.
_PERSISTENT = [
    *((threads, 1, TO_REGISTERS) for threads in (4, 8, 16, 32, 64, 128, 256, 512, 1024)),
    *((threads, 2, TO_REGISTERS) for threads in (16, 32, 64, 128, 256, 512)),
    *((threads, 3, TO_REGISTERS) for threads in (4, 8, 16, 32, 64, 128)),
    (256, 3, TO_BOTH),
    *((512, lines, TO_L2) for lines in (2, 3, 4)),
]
_PERSISTENT_SCALAR = [(threads, 4, TO_REGISTERS) for threads in (4, 8, 16)]
_MAX_REGISTERS, _NAMED_BARRIERS = 255, 15

MANY_ROWS = 1 << 20  # Under `options.batch_invariant`, a kernel is chosen as if there were this many.

# These are in cycles, fitted to timings on an H200. Clusters queue for room once they no longer all fit at once.
_START, _LATENCY, _BARRIER, _CLUSTER, _CLUSTER_QUEUE, _SECOND_LAUNCH, _HOST_STEP = 1500, 600, 100, 1200, 4500, 6500, 40
_SM_BYTES_PER_CYCLE = 17  # This is one SM's share of the memory bandwidth.
_MAX_SHARES_PER_BLOCK = 3
_SHORT_RUN_BYTES = 9  # With contiguous runs this short, half of the traffic is wasted.
_CACHE_BYTES = 80e6  # With this many bytes of rows in flight, a second read misses half of the time.
_MAX_CLUSTER, _WIDE_CLUSTER_SLOWDOWN = 8, 1.4  # Such clusters of large blocks leave multiprocessors idle.
_SHUFFLE, _LOAD, _ADDITION, _ARITHMETIC = 8, 14, 2, 9  # These count instructions, the last two for each element.
_INSTRUCTIONS_PER_CYCLE = 128


class RowConfig(NamedTuple):
    """A block has `threads_per_row` x `thread_rows` threads, and each takes `lines_per_thread` lines at a step."""

    threads_per_row: int
    thread_rows: int
    lines_per_thread: int
    cluster: int = 1
    loops: bool = True  # The kernel loops over a row, and reads it again to write. Otherwise registers hold the row.
    split: bool = False  # Several blocks that are not a cluster share a row.
    across: bool = False  # A line has one element of each of several neighbouring rows.
    mode: str = WHOLE
    lanes: int = 1
    registers: int = MIN_REGISTERS  # Each thread needs this many.
    prefetch: int = 0  # A persistent block goes on from row to row, and has this way to ask for the next ones.

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.thread_rows

    @property
    def rows_per_thread(self) -> int:
        return self.lanes if self.across else 1

    @property
    def rows_per_block(self) -> int:
        return self.thread_rows * self.rows_per_thread

    @property
    def elements_per_step(self) -> int:
        """A block or a cluster takes this many elements of one row at a step."""
        return self.threads_per_row * self.cluster * self.lines_per_thread * self.lanes // self.rows_per_thread

    @property
    def ragged_alignment(self) -> int:
        """A ragged row's first line starts on a cache line, if there are threads for so many single elements."""
        return self.lanes * (8 if self.threads_per_row >= 16 * self.lanes and not self.prefetch else 1)

    @property
    def blocks_per_sm(self) -> int:
        return min(REGISTERS_PER_SM // (self.registers * self.threads), 16)

    @property
    def name(self) -> str:
        sizes = f"{self.threads_per_row}x{self.lines_per_thread}" + (f"x{self.cluster}" if self.cluster > 1 else "")
        method = "split" if self.split else "looped" if self.loops else "persistent" if self.prefetch else "held"
        return f"{'across' if self.across else 'along'}_{method}_{sizes}_{self.mode}"

    def row_tiles(self, rows: int) -> int:
        """Counts the tiles of `rows_per_block` rows that cover `rows`."""
        return int(ceil_div(rows, self.rows_per_block))


_ON_HOST = [RowConfig(1, 1, 4), RowConfig(1, 1, 4, split=True)]


def configs_for(args: ReductionArguments) -> Iterator[RowConfig]:
    """Yields the configs for one kind of arguments."""
    full = {name: x.dtype.itemsize for name, x in args.operands.items() if args.roles[name].extent == FULL}
    read = [itemsize for name, itemsize in full.items() if name in args.signature.inputs]
    on_host, widest = args.machine.target is CPU, max(full.values())
    lanes = min(VECTOR_BYTES // widest, _MAX_ROWS_PER_THREAD if args.lines_span_rows else VECTOR_BYTES)
    lanes = HOST_LANES if on_host else lanes
    modes = {WHOLE: lanes} if on_host or any(args.line_strides[name] == 1 for name in full) else {}
    if args.lines_span_rows:
        modes[GATHERED] = min(lanes, 4 if on_host or len(full) > 1 else _MAX_ROWS_PER_THREAD)
    elif modes and len(args.shape) == args.kept + 1:
        modes[RAGGED] = lanes
    for mode, count in (modes | {SCALAR: 1}).items():
        shapes = _ON_HOST if on_host else _across(mode) if args.lines_span_rows else _along(args, mode, len(read))
        for shape in shapes:
            config = shape._replace(across=args.lines_span_rows, mode=mode, lanes=count)
            if (registers := _registers(config, args, sum(read), widest)) * config.threads <= REGISTERS_PER_SM:
                yield config._replace(registers=registers)


def _registers(config: RowConfig, args: ReductionArguments, read_bytes: int, widest: int) -> int:
    """A thread needs room for a step's loads. A state for each of many rows doubles that, unless it is a plain sum."""
    if not config.across:
        weights = [x.dtype.itemsize for name, x in args.operands.items() if args.roles[name].extent == COLUMN]
        read_bytes += sum(weights) if config.mode == WHOLE else 4 * len(weights)
    spare = _SPARE_REGISTERS + (8 if config.lines_per_thread > _FEW_LINES else 0)
    if "more" in args.operands:  # A norm's backward pass with a residual spills without these.
        spare += config.lines_per_thread * config.lanes
    needed = config.lines_per_thread * config.lanes * read_bytes // 4 + spare
    many_states = config.rows_per_thread == _MAX_ROWS_PER_THREAD and args.function not in ("sum", "mean")
    return max(needed, 2 * MIN_REGISTERS if many_states or widest == 8 else MIN_REGISTERS)


def _across(mode: str) -> Iterator[RowConfig]:
    yield RowConfig(1, 256, 4)
    for thread_rows in {WHOLE: (8,), GATHERED: (32,), SCALAR: (32, 8, 2)}[mode]:
        yield from (RowConfig(256 // thread_rows, thread_rows, 4, split=split) for split in (False, True))
    if mode == WHOLE:
        yield from (RowConfig(8, 32, 4), RowConfig(128, 8, 4))


def _along(args: ReductionArguments, mode: str, inputs: int) -> Iterator[RowConfig]:
    looped_lines = 8 if mode == SCALAR else 4
    if args.signature.reduces and args.signature.writes_elements:
        clusters = (args.machine.target.capability or HOPPER) >= HOPPER and mode != SCALAR
        by_cluster = _HELD_BY_CLUSTER_ONE_INPUT if inputs == 1 else _HELD_BY_CLUSTER
        for threads, lines, cluster in _HELD_BY_BLOCK + by_cluster:
            covers_edges = threads >= WARP_SIZE or mode != RAGGED  # Each single element needs a thread.
            if (clusters or cluster == 1) and covers_edges and (lines <= _FEW_LINES or args.x.dtype.itemsize < 8):
                block = MIN_THREADS // 2 if lines > 2 else MIN_THREADS  # A block ends only when its slowest row does.
                yield RowConfig(threads, max(block // threads, 1), lines, cluster, loops=False)
        if clusters:
            yield from (RowConfig(512, 1, looped_lines, cluster) for cluster in (2, 4, 8))
    for threads in (1, 4, 8, 32, 64, 128, 256, 512, 1024):
        yield RowConfig(threads, max(MIN_THREADS // threads, 1), looped_lines)
    yield RowConfig(256, 1, looped_lines, split=True)


def persistent_configs_for(args: ReductionArguments) -> Iterator[RowConfig]:
    """Yields the configs of a function that also sums columns. They hold rows of one axis in a GPU's registers."""
    has_one_axis = len(args.shape) == args.kept + 1
    if not args.signature.sums_columns or args.machine.target is CPU or args.lines_span_rows or not has_one_axis:
        return
    widest = max(x.dtype.itemsize for name, x in args.operands.items() if args.roles[name].extent == FULL)
    for mode, shapes in {WHOLE: _PERSISTENT, RAGGED: _PERSISTENT, SCALAR: _PERSISTENT_SCALAR}.items():
        lanes = 1 if mode == SCALAR else VECTOR_BYTES // widest
        by_name: dict[str, RowConfig] = {}
        for threads, lines, prefetch in shapes:
            shape = RowConfig(threads, 1, lines, loops=False, mode=mode, lanes=lanes, prefetch=prefetch)
            # A thread's ragged rows must all be aligned alike, and each single element needs a thread.
            suits = mode != RAGGED or (args.kept == 1 and threads >= 2 * lanes)
            if suits and (config := _filling_an_sm(shape, _persistent_registers(shape, args))):
                by_name.setdefault(config.name, config)
        yield from by_name.values()


def _filling_an_sm(config: RowConfig, needed: int) -> RowConfig | None:
    """Gives the block as many rows as have room, at `needed` registers a thread. Few blocks leave few partial sums."""
    unit = max(config.threads_per_row, MIN_THREADS)  # Each quarter of an SM has its own registers.
    most = REGISTERS_PER_SM // max(8 * ceil_div(needed, 8), MIN_REGISTERS)
    if config.threads_per_row > WARP_SIZE:
        most = min(most, _NAMED_BARRIERS * config.threads_per_row)
    if needed > _MAX_REGISTERS or not (threads := most // unit * unit):
        return None
    registers = min(REGISTERS_PER_SM // threads, _MAX_REGISTERS)
    return config._replace(thread_rows=threads // config.threads_per_row, registers=registers)


def _persistent_registers(config: RowConfig, args: ReductionArguments) -> int:
    """A line needs room for its loads, its weights and its sums. The rest is fitted to where the compiler spills."""
    sizes = {name: (args.roles[name].extent, x.dtype.itemsize) for name, x in args.operands.items()}
    loads = [size for name, (extent, size) in sizes.items() if extent == FULL and name in args.signature.inputs]
    columns = sum(extent == COLUMN for extent, _ in sizes.values()) * max(4, args.x.dtype.itemsize)
    lines, edges = config.lines_per_thread, 8 if config.mode == RAGGED else 0
    if config.prefetch == TO_L2:
        return lines * config.lanes * (sum(loads) + columns) // 4 + 32 + edges
    third_input = 4 * (lines - 1) * (len(loads) - 2)
    return lines * config.lanes * (2 * sum(loads) + columns + 6) // 4 + 12 + edges + third_input


def split_count(config: RowConfig, args: RowArguments) -> int:
    """Counts the blocks that share a row.

    With a reduction they fill the device once, or else so often that the last wave matters little.
    """
    if not config.split:
        return 1
    steps, tiles = ceil_div(args.size, config.elements_per_step) or 1, config.row_tiles(args.rows) or 1
    if config.threads == 1:
        return max(1, min(steps // 256, 4 * args.machine.units // tiles))
    if not args.signature.reduces:
        return steps
    slots = args.machine.units * config.blocks_per_sm
    return min(steps, slots // tiles if 4 * tiles <= slots else ceil_div(4 * slots, tiles))


def cycles(config: RowConfig, args: RowArguments, rows: int, element_bytes: int) -> float:
    """The time is the longest of those of memory, latency and instruction issue, or more if two are close."""
    signature, sms, splits = args.signature, args.machine.units, split_count(config, args)
    blocks = config.row_tiles(rows) * config.cluster * splits
    steps: int = ceil_div(args.size, config.elements_per_step * splits)
    blocks_on_busiest: int = ceil_div(blocks, sms)
    passes = 2 if signature.reduces and signature.writes_elements and config.loops else 1
    second_launch = _SECOND_LAUNCH if config.split and signature.reduces else 0
    if config.threads == 1:
        steps *= 2 if config.mode == GATHERED else 1
        tie_break = 1 if config.mode == RAGGED else 0
        return blocks_on_busiest * (steps + 1) * _HOST_STEP + second_launch + tie_break
    resident = min(config.blocks_per_sm, blocks_on_busiest or 1)
    waves = max(1.0, blocks / (sms * resident))

    issue = config.threads * _instructions_per_thread(config, args, steps) / _INSTRUCTIONS_PER_CYCLE
    barriers = _BARRIER if signature.reduces and config.threads_per_row > (1 if config.across else WARP_SIZE) else 0
    if config.cluster > 1:
        barriers += _CLUSTER + (_CLUSTER_QUEUE if waves > 1 else 0)
    one_block = steps * passes * _LATENCY + barriers + 1.2 * issue

    in_flight = args.size * element_bytes * config.rows_per_block * resident * sms / (config.cluster * splits)
    read_again = (passes - 1) * in_flight**2 / (in_flight**2 + _CACHE_BYTES**2) / 2
    itemsize = element_bytes / (2 if signature.writes_elements else 1)
    run_bytes = (config.thread_rows if config.across else config.threads_per_row) * config.lanes * itemsize
    traffic = rows * args.size * element_bytes * (1 + read_again) * (1 + (_SHORT_RUN_BYTES / run_bytes) ** 2)
    if config.loops and config.cluster == _MAX_CLUSTER and waves > 1:
        traffic *= _WIDE_CLUSTER_SLOWDOWN
    memory = traffic / (_SM_BYTES_PER_CYCLE * min(sms, _MAX_SHARES_PER_BLOCK * blocks or 1))

    total: float = (memory**6 + (waves * one_block) ** 6 + (blocks_on_busiest * issue) ** 6) ** (1 / 6)
    tail = one_block / 4  # The last blocks leave the device partly idle.
    return total + tail + second_launch + _START * (1 if config.mode in (WHOLE, RAGGED) else 2)


def _instructions_per_thread(config: RowConfig, args: RowArguments, steps: int) -> float:
    loads = config.lanes if config.mode == GATHERED else 1.1 if config.mode == RAGGED else 1
    per_line = loads * _LOAD + config.lanes * (_ADDITION if args.function in ("sum", "mean") else _ARITHMETIC)
    shuffles = (min(config.threads_per_row, WARP_SIZE).bit_length() - 1) * config.rows_per_thread
    passes = 2 if args.signature.writes_elements else 1
    return shuffles * _SHUFFLE + steps * config.lines_per_thread * per_line * passes
