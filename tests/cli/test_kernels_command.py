import re

import pytest

import tilewright as tw
from tilewright.targets.cuda import Cuda


@pytest.fixture
def kernels(cli, no_gpu, monkeypatch):
    monkeypatch.setattr(Cuda, "emit", lambda *_: pytest.fail("a kernel was generated"))
    return lambda *arguments: cli("kernels", *arguments)


def listed(outcome):
    return dict(line.split()[:2] for line in outcome.out.splitlines()[2:])


def reasons(outcome):
    return dict(re.split(" +", line.strip(), maxsplit=1) for line in outcome.out.splitlines()[6:])


def test_the_list(kernels):
    operations = listed(kernels())
    square = tw.ArraySpec((256, 256), "bfloat16")
    explanation = tw.explain(tw.GemmArguments(square, square.T, square), cc=90)
    matmuls = {name for name, operation in operations.items() if operation == "gemm"}
    assert matmuls == {explanation.chosen.metadata.name, *explanation.reasons}
    assert operations["elementwise_tiled_vector"] == "elementwise"
    assert {name.split("_")[1] for name in listed(kernels("reduction"))} == {"along", "across"}
    assert listed(kernels("fill")) == {"fill_vector": "fill", "fill_scalar": "fill"}


@pytest.mark.parametrize(("arch", "absent"), [("8.0", "hopper"), ("sm_100", "hopper"), ("cpu", "tiled")])
def test_the_list_follows_the_architecture(kernels, arch, absent):
    outcome = kernels("--arch", arch)
    assert "elementwise_vector" in listed(outcome)
    assert absent not in outcome.out


def test_the_choice_is_the_catalogs(kernels):
    outcome = kernels("--dtype", "float16", "--shape", "512,1024,256")
    a, b, out = (tw.ArraySpec(shape, "float16") for shape in ((512, 256), (1024, 256), (512, 1024)))
    explanation = tw.explain(tw.GemmArguments(a, b.T, out), cc=90)
    assert outcome.fact("Chosen") == explanation.chosen.metadata.name
    assert reasons(outcome) == explanation.reasons


@pytest.mark.parametrize(
    ("arguments", "chosen", "other", "why"),
    [
        ("elementwise --shape 12,10", "elementwise_vector", "elementwise_scalar", "times as long"),
        ("elementwise --shape 12,10 --layout nr", "elementwise_scalar", "elementwise_vector", "not divisible by 8"),
        ("elementwise --layout t", "elementwise_tiled_vector", "elementwise_vector", "times as long"),
        ("elementwise --function builtins:divmod", "elementwise_vector", "elementwise_scalar", "supported"),
        ("fill --value 2.5 --arch cpu", "fill_vector", "fill_scalar", "supported"),
        ("reduction --shape 4096,50257", "reduction_along_held", "reduction_along_held_32x3_ragged", "it holds 768"),
        ("reduction --function sum --layout t", "reduction_across", "reduction_across_looped_1x4_whole", "as long"),
    ],
)
def test_reasons(kernels, arguments, chosen, other, why):
    outcome = kernels(*arguments.split())
    assert outcome.fact("Chosen").startswith(chosen)
    assert why in reasons(outcome)[other]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("--shape 100,200,63", "not divisible by 8"),
        ("gemm --dtype float32", "a is float32"),
        ("--bias --arch 8.0", "not on sm_80"),
        ("--activation swiglu", "times as long"),
        ("--dtype int8", "times as long"),
    ],
)
def test_reasons_for_matmuls(kernels, arguments, why):
    outcome = kernels(*arguments.split())
    assert outcome.status == 0
    assert any(why in reason for name, reason in reasons(outcome).items() if name.startswith("hopper"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sort", "no operation 'sort'; the operations are gemm, attention, conv, elementwise, fill"),
        ("sort --bias", "no operation 'sort'"),
        ("--groups 2", "--groups is not for gemm"),
        ("--b-format int4:128", "--b-format is 'int4:128'; it must be DTYPE"),
        ("--a-format int3", "--a-format is 'int3'"),
        ("grouped_gemm --groups 2,2", "must be one number"),
        ("attention --shape 8,8", "the batch, heads, queries and head size"),
        ("attention --kv-heads 5", "32 heads, which is not a multiple of the 5"),
        ("conv --shape 8,8", "images, channels and one to three more"),
        ("conv --stride 1,1,1", "--stride has 3 sizes"),
        ("conv --groups 3", "does not divide the 128 channels"),
        ("conv --layout nt", "one of cc, cn, nc, nn"),
        ("--dtype int32", "must be floats"),
        ("--shape 99999999999,99999999999,8", "more bytes than any memory"),
        ("--value 1", "--value is not for gemm"),
        ("--function double", "FILE.py:NAME or MODULE:NAME"),
        ("--function operator:absent", "operator has no function named 'absent'"),
        ("--arch 12", "must be a compute capability"),
        ("elementwise --layout nx", "n, t or r for each input"),
        ("elementwise --layout nnn", "needs a --function"),
        ("elementwise --layout t --shape 64", "two sizes or more"),
        ("fill --value many", "must be a number"),
        ("fill --value 300 --dtype uint8", "does not fit in uint8"),
        ("fill --layout nn", "must be n or t"),
        ("reduction --function median", "it must be one of sum, mean"),
        ("reduction --dtype int32", "x is int32; it must hold floats"),
        ("reduction --bias", "--bias is not for reduction"),
    ],
)
def test_wrong_options(kernels, arguments, words):
    assert words in kernels(*arguments.split()).refusal()


@pytest.mark.parametrize(
    ("arguments", "chosen"),
    [
        ("--shape 16,4096,4096 --b-format int4:1x128:zero_points", "hopper_weights"),
        ("--a-format int8:1x-1 --b-format int8", "hopper"),
        ("grouped_gemm --a-format float8_e4m3fn:1x128 --b-format float8_e4m3fn:128x128 --bias", "hopper"),
        ("attention --causal", "hopper_attention"),
        ("attention --shape 1,32,1,128 --keys 32768 --kv-heads 8 --layout n", "hopper_decode"),
        ("attention --dtype float32", "portable_attention"),
        ("conv --shape 32,64,56,56 --filters 128,3 --padding 1 --stride 2,1 --activation relu", "conv_hopper"),
    ],
)
def test_quantized_and_grouped_matmuls_and_convolutions(kernels, arguments, chosen):
    assert kernels(*arguments.split()).fact("Chosen").startswith(chosen)
