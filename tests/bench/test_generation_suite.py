"""The suite of `generate`: its targets, its check of the tokens, and how it fits in memory."""

import pytest

from tilewright.bench import generation
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.generators import CASES, GREEDY, STATIC, Generator
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS, Row, Target

pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("case", "times", "target"),
    [
        ("llama-one-prompt", {OURS: 1000, STATIC: 3000}, Target("3.00x static cache", True)),
        ("llama8b", {OURS: 4300, STATIC: 8400}, Target("2.00x static cache", False)),
        ("llama-short-prompt", {OURS: 751}, Target("under 0.75 ms", False)),
        ("llama-top-p", {OURS: 1049, GREEDY: 1000}, Target("0.95x greedy", True)),
        ("llama-top-p", {OURS: 1051, GREEDY: 1000}, Target("0.95x greedy", False)),
        ("gemma3-padded", {OURS: 1000, STATIC: 3000}, None),
    ],
)
def test_the_targets(case, times, target):
    assert generation.target_of(Row(case, times | {generation.WEIGHTS: 590})) == target


def test_a_small_gpu_takes_a_few_models_at_a_time():
    cases = list(CASES)
    assert generation.groups(cases, 80e9) == [cases]
    assert generation.groups(cases, 36e9) == [cases[:4], ["llama8b"], cases[5:]]
    assert generation.groups(cases[:1], 1e9) == [cases[:1]]


@pytest.mark.parametrize("case", ["gemma3-padded", "qwen2-sampling", "llama-top-p"])
def test_eagers_own_tokens_pass_and_an_unlikely_one_does_not(case):
    generator = Generator("cpu", CASES[case].family, STATIC)
    generator.turn(case)
    assert generator.distance(case) == 0
    sequences, mask = generator._latest[CASES[case]]
    assert mask.sum(1).tolist() == ([17, 13, 9, 5] if CASES[case].is_padded else [17])
    sequences[0, -1] = generator._twin(sequences[:1, :-1]).logits[0, -1].argmin()
    with pytest.raises(WrongResultError, match=f"{case}: the tokens are wrong"):
        generator.distance(case)


def test_a_call_that_leaves_the_fast_loop_is_an_error():
    generator = Generator("cpu", "llama", OURS)
    generator.optimize()
    generator._model.generation_config.no_repeat_ngram_size = 2
    with pytest.raises(WrongResultError, match=r"the fast loop was not taken; .* NoRepeatNGramLogitsProcessor"):
        generator.turn("llama-one-prompt")


def test_a_step_reads_the_chosen_experts_and_no_untied_embedding():
    generator = Generator("cpu", "moe", STATIC)
    attention, norms, router, expert, head = 32 * (32 + 16 + 16 + 32), 3 * 32 + 2 * 16, 4 * 32, 3 * 32 * 32, 99 * 32
    assert generator.weight_bytes() == 4 * (attention + norms + router + 2 * expert + head)


@pytest.mark.parametrize(
    "cases", [["llama-top-p"], pytest.param(list(CASES), marks=pytest.mark.exhaustive)], ids=["one", "all"]
)
@pytest.mark.timeout(900)
def test_the_races_on_the_host(cases):
    rows = list(generation.generation(PyTorch("cpu"), print, cases))
    assert [row.case for row in rows] == cases
    for row in rows:
        assert list(row.speedups) == [*filter(None, [CASES[row.case].peer]), generation.WEIGHTS]
        assert row.distance < 1e-5
        assert row.target is None
