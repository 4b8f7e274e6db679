"""The suites of `topk`, beside PyTorch's, and of `sample`, beside transformers' warpers and `torch.multinomial`.

The rows stay in the L2 cache, as logits do that a head has just written.
"""

import importlib
from collections.abc import Iterator
from typing import Any

from tilewright.bench import timing
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.contest import runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import EAGER, OURS, Progress, Row
from tilewright.bench.timing import Contestant
from tilewright.ops.rows import selection

# Each of these is the rows, their length and k.
_TOPK = [(1, 128256, 50), (16, 128256, 50), (256, 32000, 50), (8192, 128, 8), (4096, 4096, 64), (1, 128256, 16384)]
_LOGITS = [(1, 128256), (16, 128256), (1, 32000), (16, 151936), (1, 262144)]
_FILTERS = {"top-p 0.9": (0, 0.9), "top-k 50": (50, 1.0), "both": (50, 0.9)}
_SMALL = 2, 1000

_TEMPERATURE, _PEAKS, _PEAK_HEIGHT = 0.8, 20, 12.0
_SLACK = 1e-5  # A cumulative probability may be this far from float64's.


def topk(library: Library, progress: Progress) -> Iterator[Row]:
    assert isinstance(library, PyTorch)
    for rows, size, k in _TOPK if library.on_gpu else [(*_SMALL, 8)]:
        progress(case := f"{rows} x {size}, k = {k}")
        x = _normal(library, case, rows, size)
        values, indices = selection.topk(x, k)
        if not (values.equal(library.torch.topk(x, k).values) and values.equal(x.gather(1, indices))):
            raise WrongResultError(f"{case}: the result is wrong; it differs from PyTorch's")
        yield _raced(library, case, selection.topk, library.torch.topk, x, k)


def sample(library: Library, progress: Progress) -> Iterator[Row]:
    """Random weights give flat logits, of which top-p keeps most. A trained model's are peaked."""
    assert isinstance(library, PyTorch)
    for rows, size in _LOGITS if library.on_gpu else [_SMALL]:
        flat = _normal(library, f"{rows} x {size}", rows, size)
        peaked = flat.scatter_add(1, library.indices(size, rows, _PEAKS), flat.new_full((rows, _PEAKS), _PEAK_HEIGHT))
        for kind, logits in (("flat", flat), ("peaked", peaked)):
            for name, (top_k, top_p) in _FILTERS.items():
                progress(case := f"{rows} x {size}, {kind}, {name}")
                yield _measure_sample(library, case, logits, top_k, top_p)


def _measure_sample(library: PyTorch, case: str, logits: Any, top_k: int, top_p: float) -> Row:
    torch, hf = library.torch, importlib.import_module("transformers")
    warpers = [hf.TemperatureLogitsWarper(_TEMPERATURE)]
    warpers += [hf.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [hf.TopPLogitsWarper(top_p)] if top_p < 1 else []
    uniform = (torch.arange(len(logits), device=logits.device) + 0.5) / len(logits)

    def probabilities(scores: Any) -> Any:
        for warper in warpers:
            scores = warper(None, scores)
        return scores.softmax(-1)

    def ours(logits: Any) -> Any:
        return selection.sample(logits, uniform, temperature=_TEMPERATURE, top_k=top_k, top_p=top_p)

    exact, tokens = probabilities(logits.double()), ours(logits)[:, None]
    own, upto = (x.gather(1, tokens)[:, 0] for x in (exact, exact.cumsum(-1)))
    if not ((own > 0) & (upto - own - _SLACK <= uniform) & (uniform <= upto + _SLACK)).all():
        raise WrongResultError(f"{case}: the result is wrong; it is not the token that float64 draws")
    return _raced(library, case, ours, lambda logits: torch.multinomial(probabilities(logits), 1), logits)


def _normal(library: PyTorch, label: str, *shape: int) -> Any:
    (wide := library.with_dtype("float32")).seed(label)
    library.seed(label)
    return wide.normal(*shape)


def _raced(library: PyTorch, case: str, ours: Contestant, peer: Contestant, *inputs: Any) -> Row:
    return Row(case, timing.race({who: runner_of(library, x, [inputs]) for who, x in ((OURS, ours), (EAGER, peer))}))
