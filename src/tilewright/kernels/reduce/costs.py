"""The cost model of row kernels also decides how many blocks share a split row."""

from tilewright.kernels.common import ceil_div
from tilewright.kernels.reduce.arguments import RowArguments
from tilewright.kernels.reduce.configs import GATHERED, RAGGED, WHOLE, RowConfig
from tilewright.lang.threads import WARP_SIZE

MANY_ROWS = 1 << 20  # Under `options.batch_invariant`, a kernel is chosen as if there were this many.

# These are in cycles, fitted to timings on an H200. Clusters queue for room once they no longer all fit at once.
_START, _LATENCY, _BARRIER, _CLUSTER, _CLUSTER_QUEUE, _SECOND_LAUNCH, _HOST_STEP = 1500, 600, 100, 1200, 4500, 6500, 40
_SM_BYTES_PER_CYCLE = 17  # This is one SM's share of the memory bandwidth.
_MAX_SHARES_PER_BLOCK = 3
_SHORT_RUN_BYTES = 9  # With contiguous runs this short, half of the traffic is wasted.
_CACHE_BYTES = 80e6  # With this many bytes of rows in flight, a second read misses half of the time.
_SHUFFLE, _LOAD, _ADDITION, _ARITHMETIC = 8, 14, 2, 9  # These count instructions, the last two for each element.
_INSTRUCTIONS_PER_CYCLE = 128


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
