"""The reference that the suite of quantized weights is checked against."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.bench import quantized
from tilewright.bench.libraries import library_named

from support.quantizing import dequantized


@pytest.mark.parametrize("name", ["NumPy", "PyTorch"])
@pytest.mark.parametrize("fmt", quantized.WEIGHT_FORMATS.values(), ids=str)
def test_the_reference_does_not_use_our_dequantize(name, fmt, monkeypatch):
    monkeypatch.delattr(tw.Quantized, "dequantize")
    x = np.random.default_rng(0).standard_normal((4, 256), np.float32)
    q = tw.quantize(torch.from_numpy(x), fmt)
    ours = quantized.widened(library_named(name, "cpu"), q if name == "PyTorch" else tw.quantize(x, fmt))
    assert np.array_equal(ours, dequantized(q))


@pytest.mark.parametrize("block", [None, (128, 128)], ids=str)
def test_the_reference_takes_one_scale_and_tall_blocks(block):
    x = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    q = tw.quantize(x, tw.QuantFormat("float8_e4m3fn", block)).mT
    assert torch.equal(quantized.widened(library_named("PyTorch", "cpu"), q), q.dequantize(out_dtype="float64"))
