"""A model of how many blocks fit on a multiprocessor. It needs no GPU."""

from typing import NamedTuple

from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError

_WARP = 32
_SCHEDULERS = 4  # each has a quarter of the registers, and a warp's registers all come from one
_REGISTERS = 65536
_REGISTER_UNIT = 256
_SHARED_UNIT = 128
_SHARED_RESERVED = 1024  # the system takes this much from every block
_CARVEOUTS_KB = (0, 8, 16, 32, 64, 100, 132, 164, 196, 228)


class _Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared_kb: int
    barriers: int | None = None


_MULTIPROCESSORS = {
    (8, 0): _Multiprocessor(64, 32, 164),
    (8, 6): _Multiprocessor(48, 16, 100),
    (8, 7): _Multiprocessor(48, 16, 164),
    (8, 9): _Multiprocessor(48, 24, 100),
    (9, 0): _Multiprocessor(64, 32, 228, 64),
    (10, 0): _Multiprocessor(64, 32, 228, 64),
    (10, 3): _Multiprocessor(64, 32, 228, 64),
    (11, 0): _Multiprocessor(48, 24, 228, 24),
    (12, 0): _Multiprocessor(48, 24, 100, 24),
    (12, 1): _Multiprocessor(48, 24, 100, 24),
}


class Occupancy(NamedTuple):
    """What one multiprocessor holds at once. `limits` gives the blocks that each resource alone would allow."""

    blocks: int
    warps: int
    fraction: float
    limited_by: str
    limits: dict[str, int]


def shared_limit(capability: tuple[int, int]) -> int:
    """Returns the bytes of shared memory that one block can have. An unknown GPU counts as the smallest."""
    return _MULTIPROCESSORS.get(capability, _MULTIPROCESSORS[8, 6]).shared_kb * 1024 - _SHARED_RESERVED


def occupancy(
    *,
    registers: int,
    shared_bytes: int,
    threads: int,
    compute_capability: tuple[int, int] = (9, 0),
    barriers: int = 1,
    carveout: int = -1,
) -> Occupancy:
    """Computes occupancy. `registers` is per thread; `shared_bytes` is static plus dynamic, per block."""
    key = tuple(compute_capability) if isinstance(compute_capability, tuple | list) else None
    if key not in _MULTIPROCESSORS:
        known = ", ".join(map(str, _MULTIPROCESSORS))
        raise ArgumentError(f"compute_capability is {compute_capability!r}; the model knows {known}")
    chip = _MULTIPROCESSORS[key]
    warps = _round_up(integer("threads", threads, 1, 1024), _WARP) // _WARP
    warp_registers = _round_up(integer("registers", registers, 0, 255) * _WARP, _REGISTER_UNIT)
    shared = _round_up(integer("shared_bytes", shared_bytes, 0) + _SHARED_RESERVED, _SHARED_UNIT)

    limits = {"warps": chip.warps // warps, "blocks": chip.blocks}
    if warp_registers:
        limits["registers"] = _REGISTERS // _SCHEDULERS // warp_registers * _SCHEDULERS // warps
    limits["shared memory"] = _carved_out(chip, integer("carveout", carveout, -1, 100), shared) // shared
    if integer("barriers", barriers, 0, 16) and chip.barriers:
        limits["barriers"] = chip.barriers // barriers

    # On a tie the earlier name wins: freeing registers gains nothing once every warp slot is taken.
    limited_by = min(limits, key=limits.__getitem__)
    blocks = limits[limited_by]
    return Occupancy(blocks, blocks * warps, blocks * warps / chip.warps, limited_by, limits)


def _carved_out(chip: _Multiprocessor, percent: int, block_bytes: int) -> int:
    most = chip.shared_kb * 1024
    wanted = most if percent < 0 else min(most, max(block_bytes, most * percent // 100))
    return next(size * 1024 for size in _CARVEOUTS_KB if size * 1024 >= wanted)


def _round_up(value: int, unit: int) -> int:
    return (value + unit - 1) // unit * unit
