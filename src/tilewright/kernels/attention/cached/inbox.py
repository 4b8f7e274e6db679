"""Lets the blocks of a cluster send each other registers (`st.async`), with no fence and no barrier of the cluster."""

from tilewright import lang
from tilewright.lang import Tensor, Value
from tilewright.lang.hopper.mbarrier import MBarrier
from tilewright.lang.matrices import names
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import Index

_WORD_BYTES = 4
_VECTOR_WORDS = VECTOR_BYTES // _WORD_BYTES


def expect(barrier: MBarrier, words: int) -> None:
    """Initializes a barrier whose first phase ends when `send` has brought so many 32-bit words.

    A GPU counts their bytes. The simulator has no `st.async`, and counts an arrival for each word.
    """
    text = "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    lang.ptx(text, barrier.address, words * _WORD_BYTES, host=lambda *_: barrier.init(words))


def send(rank: Index, row: Tensor, column: Index, line: Value, barrier: MBarrier) -> None:
    """Writes a line of 2, 4 or 8 words to a shared tensor in the block of that rank, where `barrier` counts them."""
    lanes = min(line.lanes, _VECTOR_WORDS)
    text = "{.reg .b32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %2, %0; "
    text += f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{lanes}.f32 [a], {names(3, lanes)}, [b];}}"
    for first in range(0, line.lanes, lanes):

        def simulated(*operands: Value, start: Index = column + first) -> None:
            row.in_block(rank).store(start, lang.line(operands[3:]))
            for _ in range(lanes):
                barrier.arrive(rank)

        words = list(line)[first : first + lanes]
        lang.ptx(text, rank, row.at(column + first).address, barrier.address, *words, host=simulated)
