"""The suite of matmuls with a fused bias and GELU."""

from collections.abc import Iterator

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.bench.contest import contest, input_sets
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import EAGER, OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant
from tilewright.bench.user import with_gelu, with_gelu_tanh


def layer_shape(library: Library) -> tuple[int, int, int]:
    """Returns M, N and K of the layer."""
    return (8192, 3072, 768) if library.on_gpu else (256, 768, 192)


def eager(library: Library, tanh: bool) -> Contestant:
    """Returns the same layer from the library's own operators."""
    return lambda x, w, bias: library.gelu(library.linear(x, w, bias), tanh)


def fused(library: Library, progress: Progress) -> Iterator[Row]:
    for tanh in (True, False) if isinstance(library, PyTorch) else (True,):
        progress(case := f"{'tanh' if tanh else 'erf'} GELU, {' x '.join(map(str, layer_shape(library)))}")
        yield _row(library, case, tanh)


def _row(library: Library, case: str, tanh: bool) -> Row:
    m, n, k = layer_shape(library)
    peers = {EAGER: eager(library, tanh)}
    if tanh and isinstance(library, PyTorch) and library.on_gpu:
        addmm = private.addmm_activation
        peers["cuBLASLt"] = lambda x, w, bias: addmm(bias, x, w.T, use_gelu=True)
    sets = input_sets(library, case, lambda: library.layer(m, n, k))
    microseconds, errors = contest(library, case, with_gelu_tanh if tanh else with_gelu, peers, sets)
    target = Target.of_speed(microseconds, EAGER, 1.30 if tanh else 1.20) if library.on_gpu else None
    if target and "cuBLASLt" in peers:
        target &= Target.of_speed(microseconds, "cuBLASLt", 1.00)
    return Row(case, microseconds, errors, 2 * m * n * k / microseconds[OURS] * 1e6, target=target)
