"""An operator that is defined outside the package gets gradients, autocast and graphs from the bridge."""

from typing import ClassVar, NamedTuple

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from tilewright import lang
from tilewright.base.errors import ArgumentError
from tilewright.ops.arrays import Array
from tilewright.ops.operator import Operator, register
from tilewright.runtime.call import Allocation, array_at
from tilewright.runtime.kernel import plan_launch

from support.gradients import assert_compiles_alike, leaves
from support.matmuls import refused

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")


@tw.kernel
def scaled_square_kernel(x, scale, out):
    i = lang.block_index(0) * 128 + lang.thread_index(0)
    if i < x.shape[0]:
        out[i] = (x[i] * x[i] * scale).to(out.dtype)


class NoSettings(NamedTuple):
    pass


class ScaledSquare(Operator[NoSettings]):
    """`scale * x * x` of a vector."""

    namespace = "toy"
    inputs: ClassVar = {"x": Array, "scale": float}
    Settings = NoSettings

    def infer(self, inputs, settings, training):
        x = inputs[0]
        if len(x.shape) != 1:
            raise ArgumentError(f"x has shape {x.shape}; it must be a vector")
        return [Allocation(x.shape, x.dtype)]

    def plan(self, call, request):
        (result,) = self.infer((array_at(call, 0),), request.settings, False)
        call.allocate(*result)
        return plan_launch(scaled_square_kernel, call, grid=(result.shape[0] + 127) // 128, block=128)

    def lowered_inputs(self, settings):
        return 1

    def save(self, needed, inputs, outputs, settings):
        return inputs[:1]

    def vjp(self, backward):
        return [slope(*backward.gradients, *backward.saved, backward.numbers[1])]


slope = tw.elementwise(lambda gradient, x, scale: 2 * scale * x * gradient)
SCALED_SQUARE = register(ScaledSquare("scaled_square"))


def scaled_square(x, scale=1.0):
    return SCALED_SQUARE.run((x, float(scale)), None, ())


def test_it_runs_cold_and_warm_on_any_library(device):
    for scale in (2, 3):
        assert scaled_square(torch.arange(3.0, device=device), scale).tolist() == [0, scale, 4 * scale]
        assert scaled_square(np.arange(3.0), scale).tolist() == [0, scale, 4 * scale]
    with refused(ValueError, "it must be a vector"):
        scaled_square(torch.ones(2, 2, device=device))


def test_it_differentiates_and_follows_autocast(device):
    assert gradcheck(lambda x: scaled_square(x, 1.5), leaves(device, (5,)))
    with torch.autocast(device, torch.bfloat16):
        assert scaled_square(torch.ones(5, device=device)).dtype is torch.bfloat16


def test_one_graph_serves_every_size(device):
    def model(x):
        return scaled_square(x + 1, 0.5)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_compiles_alike(compiled, model, leaves(device, (5,)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiles_alike(compiled, model, leaves(device, (200,)))
    assert make_fx(model)(torch.ones(3)).graph.find_nodes(
        op="call_function", target=torch.ops.toy.scaled_square.default
    )


def test_it_may_be_registered_after_the_bridge_is_loaded():
    tw.sum(*leaves("cpu", (2,)))
    late = register(ScaledSquare("late_scaled_square"))
    assert gradcheck(lambda x: late.run((x, 2.0), None, ()), leaves("cpu", (5,)))
    with refused(ValueError, "late_scaled_square is already registered"):
        register(ScaledSquare("late_scaled_square"))
