"""The suites of attention: both passes, masks and decoding, beside cuDNN, SDPA and FlexAttention."""

import contextlib
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.bench import bandwidth, timing
from tilewright.bench.accuracy import Errors, WrongResultError, check
from tilewright.bench.contest import bytes_of, input_sets, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant, InputSets, Runner
from tilewright.ops.attention.attention import attention

CUDNN, SDPA, FLEX, UNORDERED = "cuDNN", "SDPA", "FlexAttention", "nondeterministic"

_LEAST_MEANS = {"forward": 1.2, "backward": 1.15}
_LEAST_DETERMINISTIC = 0.85
_BACKWARD_WORK = 2.5  # The backward pass has five matmuls, and the forward pass two.
_LEAST_OF_COPY, _LARGE_CACHE_BYTES = 0.95, 256 * 10**6
_NEW_LENGTHS, _NEW_LENGTH_MICROSECONDS = 12, 200
_COMPILE_MICROSECONDS = 20_000  # A call that compiles takes longer than this.


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.heads}/{self.kv_heads} x {self.length} x {self.dim}"

    @property
    def flops(self) -> int:
        """The arithmetic of a forward pass with no mask."""
        return 4 * self.batch * self.heads * self.length**2 * self.dim

    def operands(self, library: Library) -> tuple[Any, ...]:
        """Returns Q, K, V and the result's gradient, with each token's heads together, as a model has them."""
        heads = self.heads, self.kv_heads, self.kv_heads, self.heads
        return tuple(library.normal(self.batch, self.length, x, self.dim).transpose(1, 2) for x in heads)

    def decoding(self, library: Library) -> tuple[Any, ...]:
        """Returns one query for each head, and a cache of K and V."""
        cache = self.batch, self.kv_heads, self.length, self.dim
        return library.normal(self.batch, self.heads, 1, self.dim), library.normal(*cache), library.normal(*cache)


def _named(causal: Sequence[Shape], full: Sequence[Shape]) -> dict[str, tuple[Shape, bool]]:
    return {f"causal {x}": (x, True) for x in causal} | {f"full {x}": (x, False) for x in full}


USUAL = _named(
    [
        Shape(4, 32, 8, 2048, 64),
        Shape(2, 16, 8, 4096, 128),
        Shape(1, 32, 8, 16384, 128),
        Shape(16, 12, 12, 1024, 64),
        Shape(2, 8, 4, 4096, 256),
    ],
    [Shape(64, 12, 12, 512, 64), Shape(256, 12, 12, 197, 64), Shape(2, 24, 24, 4608, 128)],
)
UNUSUAL = _named(
    [Shape(3, 28, 4, 3000, 128), Shape(8, 32, 32, 777, 96), Shape(1, 14, 2, 6001, 64), Shape(24, 40, 8, 333, 128)],
    [Shape(32, 16, 16, 577, 80), Shape(6, 20, 20, 1500, 64), Shape(1, 12, 12, 9000, 128)],
)
MASKED, WINDOW, DOCUMENT_STARTS, SOFTCAP = (
    Shape(1, 32, 8, 8192, 128),
    1024,
    (701, 1001, 2901, 3501, 5801, 6101, 7701),
    50,
)
MASKS = "window", "documents", "causal", "soft cap"
DECODING = {
    str(x): x
    for x in (
        Shape(1, 32, 8, 1024, 64),
        Shape(1, 32, 8, 32768, 128),
        Shape(32, 32, 8, 4096, 128),
        Shape(128, 32, 8, 512, 128),
        Shape(7, 28, 4, 3001, 128),
        Shape(48, 12, 12, 2500, 64),
    )
}
PAGES = 16, 256
NEW_LENGTH, NEW_LENGTH_CASES = Shape(1, 32, 8, 700, 128), ("a new length, prefill", "a new length, decoding")
DECODE_CASES = *DECODING, *NEW_LENGTH_CASES


def passes(
    shapes: Mapping[str, tuple[Shape, bool]], library: Library, progress: Progress, chosen: Container[str] | None = None
) -> Iterator[Row]:
    """Times each pass. The backward pass is both passes less the forward pass."""
    assert isinstance(library, PyTorch)
    by_shape = []
    for name, (shape, causal) in shapes.items():
        if chosen is None or name in chosen:
            progress(name)
            by_shape.append(rows := _passes(library, name, shape, causal))
            yield from rows
    if len(by_shape) == len(shapes):
        for column, (label, least) in zip(zip(*by_shape, strict=True), _LEAST_MEANS.items(), strict=False):
            means = {who: statistics.geometric_mean(row.microseconds[who] for row in column) for who in (OURS, CUDNN)}
            yield Row(f"geometric mean, {label}", means).aiming_at(least)


usual, unusual = functools.partial(passes, USUAL), functools.partial(passes, UNUSUAL)


def _passes(library: PyTorch, name: str, shape: Shape, causal: bool) -> list[Row]:
    sets = input_sets(library, name, lambda: shape.operands(library), read=3)
    ours, peer = functools.partial(attention, causal=causal), _cudnn(library, is_causal=causal)
    forward = {who: runner_of(library, f, [x[:3] for x in sets]) for who, f in ((OURS, ours), (CUDNN, peer))}
    both = {who: _both_passes(library, f, sets) for who, f in ((OURS, ours), (CUDNN, peer))}
    both["deterministic"] = _both_passes(library, ours, sets, deterministic=True)

    exact = _exact(library, sets[-1], _dense(library, _causal, shape.length) if causal else None)
    forward_errors = _checked(name, [forward[OURS].result()], [forward[CUDNN].result()], exact[:1])
    errors = {who: _checked(name, both[who].result(), both[CUDNN].result(), exact) for who in (OURS, "deterministic")}

    times = timing.race(forward | {f"{who}, both": runner for who, runner in both.items()})
    backward = {who: times[f"{who}, both"] - times.get(who, times[OURS]) for who in both}
    ordered = {OURS: backward.pop("deterministic"), UNORDERED: backward[OURS]}
    flops = shape.flops // (2 if causal else 1)
    return [
        Row(f"{name}, forward", {who: times[who] for who in forward}, forward_errors).rated(flops).aiming_at(1.0),
        Row(f"{name}, backward", backward, errors[OURS]).rated(int(_BACKWARD_WORK * flops)).aiming_at(1.0),
        Row(f"{name}, deterministic", ordered, errors["deterministic"]).aiming_at(_LEAST_DETERMINISTIC),
    ]


class Entry(NamedTuple):
    """One way to give a mask: our keywords, the peer that it is set beside, and the least speed over that peer's."""

    keywords: dict[str, Any]
    peer: str
    least: float


def masks(library: Library, progress: Progress, chosen: Container[str] = MASKS) -> Iterator[Row]:
    """Times both passes together. The ways to give one mask share a race, so each peer runs once."""
    assert isinstance(library, PyTorch)
    torch, length = library.torch, MASKED.length
    bounds = torch.tensor([0, *DOCUMENT_STARTS, length], dtype=torch.int32, device=library.device)
    documents = torch.bucketize(torch.arange(length, device=library.device), bounds, right=True, out_int32=True)
    window = WINDOW

    def in_window(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i >= j) & (i - j < window)

    def in_document(b: Any, h: Any, i: Any, j: Any, documents: Any) -> Any:
        return (i >= j) & (documents[i] == documents[j])

    rules = {"window": in_window, "documents": lambda b, h, i, j: in_document(b, h, i, j, documents)}
    given: dict[str, dict[str, Entry]] = {
        "window": {
            "as arguments": Entry({"causal": True, "window": (window - 1, 0)}, FLEX, 1.5),
            "as a function": Entry({"mask": in_window}, FLEX, 1.5),
        },
        "documents": {
            "as arguments": Entry({"causal": True, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}, FLEX, 1.5),
            "as a function": Entry({"mask": in_document, "score_args": (documents,)}, FLEX, 1.5),
        },
        "causal": {},
        "soft cap": {"causal": Entry({"causal": True, "softcap": SOFTCAP}, FLEX, 2.0)},
    }
    for name in MASKS:
        if name in chosen:
            progress(name)
            yield from _masked(library, name, rules.get(name, _causal), given[name])


def _masked(library: PyTorch, name: str, rule: Callable[..., Any], entries: dict[str, Entry]) -> Iterator[Row]:
    sets = input_sets(library, name, lambda: MASKED.operands(library), read=3)
    dense, softcap = _dense(library, rule, MASKED.length), SOFTCAP if name == "soft cap" else None
    peers = {FLEX: _flex(library, rule, softcap)} if entries else {}
    if softcap is None:
        peers[SDPA] = _cudnn(library, attn_mask=dense[None, None])
        entries = entries | {"as a dense mask": Entry({"mask": dense[None, None]}, SDPA, 12.0 if entries else 3.0)}
    ours = {way: functools.partial(attention, **entry.keywords) for way, entry in entries.items()}
    runners = {who: _both_passes(library, f, sets) for who, f in (ours | peers).items()}
    exact = _exact(library, sets[-1], dense, softcap)
    errors = {
        way: _checked(f"{name} {way}", runners[way].result(), runners[entry.peer].result(), exact)
        for way, entry in entries.items()
    }
    times, flops = timing.race(runners), (1 + _BACKWARD_WORK) * MASKED.flops * float(dense.float().mean())
    for way, (_, peer, least) in entries.items():
        yield (
            Row(f"{name}, {way}", {OURS: times[way], peer: times[peer]}, errors[way]).rated(int(flops)).aiming_at(least)
        )


def decode(library: Library, progress: Progress, chosen: Container[str] | None = None) -> Iterator[Row]:
    """Times one query against a cache, contiguous and paged, and the host's work for a length that is new."""
    assert isinstance(library, PyTorch)
    size = bandwidth.PLAIN[not library.on_gpu]
    copies = input_sets(library, bandwidth.COPY, lambda: (library.normal(*size), library.unwritten(*size)))
    copy = runner_of(library, lambda x, y: library.copy(y, x), copies)
    for name, shape in DECODING.items():
        if chosen is None or name in chosen:
            progress(name)
            yield from _decoding(library, shape, copy, bytes_of(*copies[0]))
    for name, is_prefill in zip(NEW_LENGTH_CASES, (True, False), strict=True):
        if chosen is None or name in chosen:
            progress(name)
            yield _new_lengths(library, name, is_prefill)


def _decoding(library: PyTorch, shape: Shape, copy: Runner, copied_bytes: int) -> Iterator[Row]:
    def paged(q: Any, k: Any, v: Any, table: Any, lengths: Any) -> Any:
        return attention(q, k, v, block_table=table, kv_lengths=lengths)

    sets = input_sets(library, str(shape), lambda: shape.decoding(library))
    ours = {"contiguous": runner_of(library, attention, sets)}
    for page in PAGES:
        ours[f"pages of {page}"] = runner_of(library, paged, [_in_pages(library, q, k, v, page) for q, k, v in sets])
    peer, exact = runner_of(library, _cudnn(library), sets), _exact(library, sets[-1])
    errors = {way: _checked(f"{shape}, {way}", [x.result()], [peer.result()], exact) for way, x in ours.items()}

    nbytes = bytes_of(*sets[0][1:])
    is_large = nbytes >= _LARGE_CACHE_BYTES
    times = timing.race(ours | {CUDNN: peer} | ({bandwidth.COPY: copy} if is_large else {}))
    for way in ours:
        microseconds = {OURS: times[way], CUDNN: times[CUDNN]}
        target = Target.of_speed(microseconds, CUDNN, 1.0)
        if is_large:
            microseconds[bandwidth.COPY] = times[bandwidth.COPY] * nbytes / copied_bytes
            target &= Target.of_speed(microseconds, bandwidth.COPY, _LEAST_OF_COPY)
        yield Row(f"{shape}, {way}", microseconds, errors[way], target=target).rated(0, nbytes)


def _in_pages(library: PyTorch, q: Any, k: Any, v: Any, page: int) -> tuple[Any, ...]:
    """Returns Q, the caches as shuffled pages, the block table and the lengths."""
    torch, (batch, heads, length, dim) = library.torch, k.shape
    count = -(-length // page)
    order = library.normal(batch * count).argsort()

    def pages_of(cache: Any) -> Any:
        whole = library.functional.pad(cache, (0, 0, 0, count * page - length))
        return whole.unflatten(2, (count, page)).transpose(1, 2).reshape(-1, heads, page, dim)[order]

    table = order.argsort().view(batch, count).to(torch.int32)
    return q, pages_of(k), pages_of(v), table, table.new_full((batch,), length)


def _new_lengths(library: PyTorch, name: str, is_prefill: bool) -> Row:
    """The first and the last length bring in the kernels. Each length between them is timed once, on the host."""
    library.seed(name)
    shapes = [NEW_LENGTH._replace(length=NEW_LENGTH.length + i) for i in range(_NEW_LENGTHS + 2)]
    first, *sets, last = [x.operands(library)[:3] if is_prefill else x.decoding(library) for x in shapes]
    ours: Contestant = functools.partial(attention, causal=is_prefill)
    contestants = {OURS: ours, CUDNN: _cudnn(library, is_causal=is_prefill)}
    samples: dict[str, list[float]] = {who: [] for who in contestants}
    results = {}
    for who, contestant in contestants.items():
        contestant(*first), contestant(*last)
        for inputs in sets:
            library.synchronize()
            start = time.perf_counter()
            results[who] = contestant(*inputs)
            samples[who].append((time.perf_counter() - start) * 1e6)
    exact = _exact(library, sets[-1], _dense(library, _causal, shapes[-2].length) if is_prefill else None)
    errors = _checked(name, [results[OURS]], [results[CUDNN]], exact)
    microseconds = {who: statistics.median(x) for who, x in samples.items()}
    target = Target("no compile", max(samples[OURS]) < _COMPILE_MICROSECONDS)
    return Row(name, microseconds, errors, target=Target.of_time(microseconds, _NEW_LENGTH_MICROSECONDS) & target)


def _causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return i >= j


def _dense(library: PyTorch, rule: Callable[..., Any], length: int) -> Any:
    positions = library.torch.arange(length, device=library.device)
    return rule(0, 0, positions[:, None], positions)


def _cudnn(library: PyTorch, **keywords: Any) -> Contestant:
    """Returns SDPA on cuDNN, which is its fastest back end."""
    backends = importlib.import_module("torch.nn.attention")

    def call(q: Any, k: Any, v: Any) -> Any:
        with backends.sdpa_kernel(backends.SDPBackend.CUDNN_ATTENTION) if library.on_gpu else contextlib.nullcontext():
            return library.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **keywords)

    return call


def _flex(library: PyTorch, rule: Callable[..., Any], softcap: float | None) -> Contestant:
    """Returns compiled FlexAttention. Its block mask is made here, so that work is not timed."""
    torch, flex = library.torch, importlib.import_module("torch.nn.attention.flex_attention")
    blocks = flex.create_block_mask(rule, None, None, MASKED.length, MASKED.length, device=library.device)

    def capped(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return softcap * torch.tanh(score / softcap)

    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=capped if softcap else None, block_mask=blocks, enable_gqa=True)


def _both_passes(library: PyTorch, function: Contestant, sets: InputSets, deterministic: bool = False) -> Runner:
    """Returns a runner whose result is the output and the gradients of Q, K and V."""
    torch = library.torch

    def call(q: Any, k: Any, v: Any, d_out: Any) -> tuple[Any, ...]:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = function(*leaves)
        with _deterministic(torch) if deterministic else contextlib.nullcontext():
            return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    return runner_of(library, call, sets)


@contextlib.contextmanager
def _deterministic(torch: Any) -> Iterator[None]:
    """PyTorch would also fill each new array with NaN, which is no part of attention's time."""
    settings = torch.utils.deterministic
    was_on, fills = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)
        settings.fill_uninitialized_memory = fills


def _exact(library: PyTorch, arrays: Sequence[Any], mask: Any = None, softcap: float | None = None) -> list[Any]:
    """Returns the float64 output and, given its gradient as a fourth array, those of Q, K and V.

    The scores of a whole case would not fit in memory, so this covers the last KV head of the last sequence.
    """
    torch, group = library.torch, arrays[0].shape[1] // arrays[1].shape[1]
    q, k, v = (x[-1, -n:].double().requires_grad_() for x, n in zip(arrays, (group, 1, 1), strict=False))
    outs = []
    for head in range(-group, 0):
        scores = q[head] @ k[0].T * q.shape[-1] ** -0.5
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        out = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v[0]
        if len(arrays) > 3:
            out.backward(arrays[3][-1, head].double())
        outs.append(out.detach())
    return [torch.stack(outs), *(x.grad for x in (q, k, v) if x.grad is not None)]


def _checked(case: str, ours: Sequence[Any], peers: Sequence[Any], exact: Sequence[Any]) -> Errors:
    """Checks each array where `exact` covers it, and elsewhere for NaN. Returns the errors of the last one."""
    for name, our, peer, right in zip(("output", "dQ", "dK", "dV"), ours, peers, exact, strict=False):
        if our.isnan().any():
            raise WrongResultError(f"{case}, {name}: the result is wrong; some of it is NaN, or was not written")
        errors = check(f"{case}, {name}", our[-1, -len(right) :], peer[-1, -len(right) :], right)
    return errors
