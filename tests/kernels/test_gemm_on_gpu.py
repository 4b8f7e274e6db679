"""Every product in the catalogue, in every operand layout, on integer data that makes the answer exact."""

import itertools

import pytest
import torch

import tilewright as tw
from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.selection import kernels_for
from tilewright.targets.cuda import cuda_target

pytestmark = pytest.mark.hopper

NAMES = [kernel.metadata.name for kernel in kernels_for(GemmArguments, cuda_target((9, 0)))]
SHAPES = [(8, 8, 8), (128, 256, 64), (136, 264, 72), (392, 200, 520), (3000, 2504, 328)]


def integers(*shape, dtype=torch.bfloat16, transposed=False):
    stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    x = torch.randint(-2, 3, stored, device="cuda").to(dtype)
    return x.mT if transposed else x


def guarded(m, n, dtype):
    whole = torch.full((m + 2, n + 16), 77, dtype=dtype, device="cuda")
    return whole, whole[1:-1, 8:-8]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("a_transposed", "b_transposed"), list(itertools.product([False, True], repeat=2)))
def test_layouts_and_tails(name, a_transposed, b_transposed):
    dtype = torch.float16 if a_transposed == b_transposed else torch.bfloat16
    for m, n, k in SHAPES:
        a, b = (
            integers(m, k, dtype=dtype, transposed=a_transposed),
            integers(k, n, dtype=dtype, transposed=b_transposed),
        )
        whole, out = guarded(m, n, dtype)
        tw.matmul(a, b, out=out, kernel=name)
        assert torch.equal(out, (a.double() @ b.double()).to(dtype)), (m, n, k)
        out.fill_(77)
        assert (whole == 77).all(), (m, n, k)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("out_dtype", "n"), [(torch.bfloat16, 520), (torch.bfloat16, 333), (torch.float32, 520)])
def test_batched_epilogue_with_every_kind_of_argument(name, out_dtype, n):
    a, b = integers(3, 1, 260, 136), integers(2, 136, n, transposed=True)
    row, column, full = integers(n), integers(260, 1, dtype=torch.float32), integers(3, 2, 260, n, dtype=torch.int8)

    def epilogue(acc, row, column, full, scale):
        return (acc + row) * column - full * scale

    out = tw.matmul(a, b, out_dtype=out_dtype, epilogue=epilogue, epilogue_args=(row, column, full, 0.5), kernel=name)
    assert torch.equal(out, epilogue(a.double() @ b.double(), row, column, full, 0.5).to(out_dtype))


def test_a_chain_of_products_sees_each_earlier_result():
    """Each kernel starts before the last has ended, and must still wait for its output."""
    x, y = integers(2048, 2048), torch.empty(2048, 2048, dtype=torch.bfloat16, device="cuda")
    shift, start = torch.eye(2048, dtype=torch.bfloat16, device="cuda").roll(1, 0), x.clone()
    for _ in range(100):
        tw.matmul(shift, x, out=y)
        tw.matmul(y.T, shift, out=x)
    for _ in range(100):
        start = start.roll(1, 0).T.roll(-1, 1)
    assert torch.equal(x, start)


def test_offsets_beyond_32_bits():
    a, b = integers(70_000, 64), integers(64, 32_768)
    out = torch.ones(70_000, 32_768, dtype=torch.bfloat16, device="cuda")
    for name in ("hopper_cooperative_128x256_cluster2", "portable_128x64"):
        tw.matmul(a, b, out=out.fill_(1), epilogue=lambda acc, old: acc + old, epilogue_args=(out,), kernel=name)
        for rows in (slice(0, 200), slice(65_400, 65_700), slice(-200, None)):
            assert torch.equal(out[rows], a[rows] @ b + 1)
