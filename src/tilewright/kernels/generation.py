"""The last kernel of a decoding step. It notes each sequence's new token, and makes the next step's input of it."""

import math

from tilewright import lang
from tilewright.kernels.common import pdl_sync
from tilewright.kernels.head.compaction import THREADS
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, minimum
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import multiple_of, where
from tilewright.runtime.kernel import kernel

FINISHED, FAILED = 1, 2


@kernel
def advance_sequences(
    pdl: lang.Constant[bool],
    chosen: Tensor,
    scores: Tensor | None,
    is_end: Tensor,
    pad: Tensor,
    uniforms: Tensor,
    embedding: Tensor,
    scale: Value,
    places: Tensor | None,
    steps: Tensor,
    positions: Tensor,
    finished: Tensor,
    history: Tensor,
    seen: Tensor,
    uniform: Tensor,
    x: Tensor,
) -> None:
    """Each block has one sequence, which gets `pad` in place of its `chosen` token once it has `finished`.

    `history[step]` gets the tokens, and then the sequences' states. One has `FAILED` if its token was sampled from
    `scores` that give no distribution. `x` gets the token's row of `embedding` times `scale`, plus its position's row
    of any `places`. `scores` and `uniforms` are flat, so that no size of theirs compiles the kernel anew.
    """
    row, dtype = lang.block_index(), working(x.dtype)
    lanes = math.gcd(multiple_of(x.shape[1]), VECTOR_BYTES // x.dtype.itemsize)
    pdl_sync(pdl)
    step, position, had_finished, choice = steps[row], positions[row] + 1, finished[row], chosen[row].to(lang.int32)
    token = where(had_finished, pad[0], choice)
    lang.sync_block()

    if lang.thread_index() == 0:
        has_finished = had_finished | is_end[choice]
        state, (batch, vocabulary) = where(has_finished, FINISHED, 0), seen.shape
        if scores is not None:
            state = where(had_finished | (abs(scores[row * vocabulary + choice]) < math.inf), state, FAILED)
        history[step, 0, row], history[step, 1, row] = token, state
        steps[row], positions[row], finished[row] = step + 1, position, has_finished
        seen.store((row, token), True, mask=(token >= 0) & (token < vocabulary))
        uniform[row] = uniforms[(step + 1) * batch + row]

    # No step reads the result for the very last position, and none that counts reads the padding's.
    token = clamp(token, 0, embedding.shape[0] - 1)
    for line in lang.loop(lang.thread_index(), x.shape[1] // lanes, THREADS, unroll=2).known_to_fit():
        found = embedding.load((token, line * lanes), lanes).to(dtype) * scale.to(dtype)
        if places is not None:
            found += places.load((minimum(position, places.shape[0] - 1), line * lanes), lanes).to(dtype)
        x.store((row, line * lanes), found)
