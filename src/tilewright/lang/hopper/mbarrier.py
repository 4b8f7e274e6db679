"""Barriers in shared memory that count arrivals and bytes."""

import dataclasses

from tilewright.arrays.dtypes import int32, uint64
from tilewright.base.errors import CompileError
from tilewright.lang.hopper import instruction
from tilewright.lang.ir import simulated
from tilewright.lang.tensor import Tensor, shared
from tilewright.lang.values import Index, Value, scalar

_COUNT_LIMIT = 1 << 20


def _count(x: Index, what: str, least: int) -> Value:
    if isinstance(x, int) and not least <= x < _COUNT_LIMIT:
        raise CompileError(f"{what} must be from {least} to {_COUNT_LIMIT - 1:,}, not {x}")
    return scalar(x, int32, what)


@dataclasses.dataclass(frozen=True, eq=False)
class MBarrier:
    """One barrier, or an array of them to be indexed. A phase ends when its arrivals and its bytes are all in."""

    _words: Tensor

    def __getitem__(self, index: Index) -> "MBarrier":
        return MBarrier(self._words.at(index))

    @property
    def address(self) -> Value:
        """The barrier's address in shared memory."""
        if self._words.shape:
            raise CompileError("this is an array of barriers; index it")
        return self._words._shared_address()

    def init(self, arrivals: Index) -> None:
        """Sets how many arrivals end a phase. One thread does this, then `fence_mbarrier_init` and a sync."""
        text = "mbarrier.init.shared::cta.b64 [%0], %1;"
        instruction(
            "mbarrier.init", text, simulated("MBARRIER_INIT", 0, 1), self.address, _count(arrivals, "arrivals", 1)
        )

    def arrive(self, rank: Index | None = None) -> None:
        """Arrives at this barrier, or at its twin in the block of that rank in the cluster."""
        if rank is None:
            text = "mbarrier.arrive.shared::cta.b64 _, [%0];"
            instruction("mbarrier.arrive", text, simulated("MBARRIER_ARRIVE", 0), self.address)
        else:
            text = "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}"
            form = simulated("MBARRIER_ARRIVE", 0, 1)
            instruction("mbarrier.arrive", text, form, self.address, scalar(rank, int32, "a rank"))

    def arrive_expecting(self, nbytes: Index) -> None:
        """Arrives, and makes the phase wait for `nbytes` of asynchronous copies too."""
        text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        form = simulated("MBARRIER_ARRIVE_EXPECTING", 0, 1)
        instruction("mbarrier.arrive_expecting", text, form, self.address, _count(nbytes, "a byte count", 0))

    def wait(self, parity: Index) -> None:
        """Waits for the phase of this parity to end. The first phase has parity 0, so waiting for 1 passes at once."""
        text = "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
        self._wait(text, parity)

    def doze(self, parity: Index, nanoseconds: int) -> None:
        """Waits with backoff: the warp sleeps between polls, and so leaves the scheduler to others."""
        poll = "mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
        self._wait(f"{{.reg .pred p; AGAIN: {poll} nanosleep.u32 {nanoseconds}; bra AGAIN; DONE:}}", parity)

    def _wait(self, text: str, parity: Index) -> None:
        instruction(
            "mbarrier.wait", text, simulated("MBARRIER_WAIT", 0, 1), self.address, scalar(parity, int32, "a parity")
        )


def require_barrier(barrier: object, what: str) -> None:
    """Refuses anything but an `MBarrier`. `what` names its user in the error."""
    if not isinstance(barrier, MBarrier):
        raise CompileError(f"{what} needs one of tw.lang.mbarriers as its barrier, and got {barrier!r}")


def mbarriers(count: int) -> MBarrier:
    """Allocates an array of barriers, each of which must be initialized."""
    return MBarrier(shared(uint64, count, alignment=8))


def fence_mbarrier_init() -> None:
    """Makes initialized barriers visible to the cluster and to the copy engine."""
    instruction("fence_mbarrier_init", "fence.mbarrier_init.release.cluster;", ";")
