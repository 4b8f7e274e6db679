"""The suite of convolutions: ResNet's 3 x 3 layers, plain and with a bias and ReLU."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.bench.contest import contest, input_sets
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import EAGER, OURS, Progress, Row
from tilewright.catalog.selection import select
from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.ops.conv.convolution import conv

_LEAST, _LEAST_FUSED = 0.90, 1.5


class Layer(NamedTuple):
    """A layer with as many filters as channels, over square images with a padding of 1."""

    images: int
    channels: int
    size: int

    def __str__(self) -> str:
        return f"{self.images} x {self.channels} x {self.size} x {self.size}"

    @property
    def flops(self) -> int:
        return 2 * self.images * self.size**2 * 9 * self.channels**2

    def operands(self, library: Library) -> tuple[Any, Any, Any]:
        """Returns a channels-last input and weight, and a bias, scaled so that the result is of order one."""
        images, channels, size = self
        x = library.normal(images, size, size, channels)
        weight = library.normal(channels, 3, 3, channels, scale=(9 * channels) ** -0.5)
        return x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), library.normal(channels)


LAYERS = [Layer(256, 64, 56), Layer(256, 128, 28), Layer(256, 256, 14), Layer(256, 512, 7)]
_SMALL_LAYERS = [Layer(2, 32, 14), Layer(2, 64, 7)]


def convolution(library: Library, progress: Progress) -> Iterator[Row]:
    assert isinstance(library, PyTorch)
    for fused, least in ((False, _LEAST), (True, _LEAST_FUSED)):
        rows, suffix = [], ", bias and ReLU" if fused else ""
        peer = EAGER if fused else "cuDNN" if library.on_gpu else library.name
        for layer in LAYERS if library.on_gpu else _SMALL_LAYERS:
            progress(case := f"{layer}{suffix}")
            rows.append(row := _measure(library, layer, case, peer, fused))
            yield row
        means = {name: statistics.geometric_mean(row.microseconds[name] for row in rows) for name in (OURS, peer)}
        yield Row(f"geometric mean{suffix}", means).aiming_at(least if library.on_gpu else None)


def autotuned(library: PyTorch, x: Any, weight: Any, bias: Any = None) -> Any:
    """Runs PyTorch's convolution, and with a bias its ReLU. The float64 reference is not tuned."""
    with library.torch.backends.cudnn.flags(enabled=True, benchmark=x.itemsize < 8):
        result = library.functional.conv2d(x, weight, bias, padding=1)
    return result if bias is None else result.relu_()


def _measure(library: PyTorch, layer: Layer, case: str, peer: str, fused: bool) -> Row:
    activation = "relu" if fused else None

    def ours(*operands: Any) -> Any:
        return conv(*operands, padding=1, activation=activation)

    sets = input_sets(library, case, lambda: layer.operands(library)[: 3 if fused else 2])
    microseconds, errors = contest(library, case, ours, {peer: lambda *x: autotuned(library, *x)}, sets)
    x, weight = sets[0][:2]
    kernel = select(ConvArguments(x, weight, library.torch.empty_like(x), padding=1)).metadata.name
    return Row(case, microseconds, errors, kernel=kernel).rated(layer.flops)
