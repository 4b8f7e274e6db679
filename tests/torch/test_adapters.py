"""LoRA's adapters in a fused projection, against float64."""

import pytest
import torch

from tilewright.torch.blocks import projection, stages
from tilewright.torch.blocks.chain import Chain, Link
from tilewright.torch.blocks.projection import Adapter, Linear, Projection
from tilewright.torch.blocks.tape import run

from support.blocks import Maker, assert_as_exact_as_pytorch, normalized

TOKENS, FEATURES = 150, 72
slow = pytest.mark.exhaustive_on_host


def adapted(x, linear):
    def term(down, up, scale, dropout, mask):
        return (x if mask is None else x * mask / (1 - dropout)) @ down.T @ up.T * scale

    return x @ linear.weight.T + sum(term(*adapter) for adapter in linear.adapters)


@pytest.mark.parametrize(
    ("ranks", "dropout", "frozen"),
    [
        ([[5, 3], [], [7]], 0.0, None),
        pytest.param([[16], [16], [16]], 0.0, None, marks=slow),
        pytest.param([[5, 3], [1], []], 0.5, None, marks=slow),
        pytest.param([[], [80], [4]], 0.0, None, marks=slow),
        pytest.param([[8], [8], [8]], 0.0, "up", marks=slow),
        pytest.param([[8], [8], [8]], 0.0, "down", marks=slow),
    ],
    ids=str,
)
def test_any_adapters_on_any_layers(hopper, ranks, dropout, frozen):
    """Each of three linear layers has adapters of the given ranks."""

    def build(make):
        def adapter(width, rank):
            down = (make.constant if frozen == "down" else make.leaf)(rank, FEATURES, scale=FEATURES**-0.5)
            up = (make.constant if frozen == "up" else make.leaf)(width, rank)
            mask = make.constant(TOKENS, FEATURES) > 0 if dropout else None
            return Adapter(down, up, 2 / rank, dropout, mask)

        x, norm = make.leaf(TOKENS, FEATURES), make.norm(FEATURES)
        linears = [
            Linear(make.constant(width, FEATURES, scale=FEATURES**-0.5), None, [adapter(width, rank) for rank in own])
            for width, own in zip((320, 64, 64), ranks, strict=True)
        ]
        stage = stages.Output(stages.Entry(norm, Projection(linears)))
        return (
            lambda: run(stage, x.dtype, x, None),
            lambda: [torch.cat([adapted(normalized(x, norm), linear) for linear in linears], 1)],
        )

    assert_as_exact_as_pytorch(build, hopper, torch.bfloat16)


def test_a_chain_packs_once_and_reads_each_gradient_once(hopper, monkeypatch):
    make, packed, served = Maker(hopper, torch.bfloat16), [], []
    pad, thin_matmuls = projection.pad, projection.thin_matmuls

    def spy(x, *others):
        is_served = thin_matmuls(x, *others)
        served.extend([is_served] * (not x.is_meta))  # A rehearsal is no launch.
        return is_served

    monkeypatch.setattr(projection, "pad", lambda jobs: packed.append(len(jobs)) or pad(jobs))
    monkeypatch.setattr(projection, "thin_matmuls", spy)
    entries = [stages.Entry(None, Projection([make.linear(FEATURES, FEATURES, rank=8)])) for _ in range(2)]
    chain = Chain([Link(stages.Output(entry), ("x", "none"), ("x",)) for entry in entries], ("x",), ("x",))
    make.outcome(run(chain, torch.bfloat16, make.leaf(TOKENS, FEATURES)))
    assert set(packed) == {4}
    assert served == [True] * 4
