"""Every GPU product in the catalogue, on a GPU and in the simulator, with integer data that makes the answer exact."""

import itertools

import pytest
import torch

import tilewright as tw

from support.catalogue import GPU_PRODUCTS as NAMES

RAGGED = "hopper_pingpong_128x128_cluster1_ragged"
SHAPES = [(8, 8, 8), (128, 256, 64), (392, 264, 72), (136, 72, 520)]


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.hopper)])
def on_gpu(request):
    """Two multiprocessors give a simulated block several tiles, as a large product does on a GPU."""
    on_gpu = request.param == "gpu"
    with torch.device("cuda") if on_gpu else tw.simulate(multiprocessors=2):
        yield on_gpu


def integers(*shape, dtype=torch.bfloat16, transposed=False, device=None):
    stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    x = torch.randint(-2, 3, stored, device=device).to(dtype)
    return x.mT if transposed else x


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("a_transposed", "b_transposed"), list(itertools.product([False, True], repeat=2)))
def test_layouts_and_tails(on_gpu, name, a_transposed, b_transposed):
    dtype = torch.float16 if a_transposed == b_transposed else torch.bfloat16
    for m, n, k in SHAPES + [(3000, 2504, 328)] * on_gpu:
        a, b = (
            integers(m, k, dtype=dtype, transposed=a_transposed),
            integers(k, n, dtype=dtype, transposed=b_transposed),
        )
        whole = torch.full((m + 2, n + 16), 77, dtype=dtype)
        out = tw.matmul(a, b, out=whole[1:-1, 8:-8], kernel=name)
        assert torch.equal(out, (a.double() @ b.double()).to(dtype)), (m, n, k)
        out.fill_(77)
        assert (whole == 77).all(), (m, n, k)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("out_dtype", "n"), [(torch.bfloat16, 136), (torch.bfloat16, 133), (torch.float32, 136)])
def test_batched_epilogue_with_every_kind_of_argument(on_gpu, name, out_dtype, n):
    a, b = integers(3, 1, 132, 72), integers(2, 72, n, transposed=True)
    row, column, full = integers(n), integers(132, 1, dtype=torch.float32), integers(3, 2, 132, n, dtype=torch.int8)

    def epilogue(acc, row, column, full, scale):
        return (acc + row) * column - full * scale

    keywords = {"out_dtype": out_dtype, "epilogue": epilogue, "epilogue_args": (row, column, full, 0.5), "kernel": name}
    if n % 8 and name.startswith("hopper") and name != RAGGED:
        with pytest.raises(ValueError, match="not divisible by 8"):
            tw.matmul(a, b, **keywords)
        return
    out = tw.matmul(a, b, **keywords)
    assert torch.equal(out, epilogue(a.double() @ b.double(), row, column, full, 0.5).to(out_dtype))


@pytest.mark.parametrize("n", [1, 61])
def test_nothing_is_written_past_a_row_that_ends_within_16_bytes(on_gpu, n):
    a, b, whole = integers(9, 8), integers(8, n, transposed=True), torch.full((9, 64), 77, dtype=torch.bfloat16)
    assert torch.equal(tw.matmul(a, b, out=whole[:, :n], kernel=RAGGED), a @ b)
    assert (whole[:, n:] == 77).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_floats_take_a_portable_kernel(on_gpu, dtype):
    a, b = integers(70, 37, dtype=dtype), integers(37, 45, dtype=dtype)
    assert torch.equal(tw.matmul(a, b), a @ b)


def test_a_row_of_one_and_an_epilogue_with_64_bit_offsets(on_gpu):
    a, b = integers(2, 8), integers(8, 8)
    far = torch.empty(2**31 + 8, dtype=torch.int8).as_strided((2, 8), (2**31, 1)).copy_(integers(2, 8))
    for rows in (1, 2):
        out = tw.matmul(a[:rows], b, epilogue=lambda acc, x: acc + x, epilogue_args=(far[:rows],), kernel=NAMES[0])
        assert torch.equal(out, a[:rows] @ b + far[:rows])


@pytest.mark.hopper
def test_a_chain_of_products_sees_each_earlier_result():
    """Each kernel starts before the last has ended, and must still wait for its output."""
    x = integers(2048, 2048, device="cuda")
    y, shift, expected = torch.empty_like(x), torch.eye(2048).to(x).roll(1, 0), x.clone()
    for _ in range(100):
        tw.matmul(shift, x, out=y)
        tw.matmul(y.T, shift, out=x)
    for _ in range(100):
        expected = expected.roll(1, 0).T.roll(-1, 1)
    assert torch.equal(x, expected)


@pytest.mark.hopper
def test_an_output_beyond_32_bits():
    a, b = integers(70_000, 64, device="cuda"), integers(64, 32_768, device="cuda")
    out = a.new_empty(70_000, 32_768)
    for name in NAMES:
        tw.matmul(a, b, out=out.fill_(1), epilogue=lambda acc, old: acc + old, epilogue_args=(out,), kernel=name)
        for rows in (slice(0, 200), slice(65_400, 65_700), slice(-200, None)):
            assert torch.equal(out[rows], a[rows] @ b + 1)
