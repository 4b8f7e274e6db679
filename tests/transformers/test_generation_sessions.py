"""The caches and graphs of `generate` are reused, bounded and freed, and never give an earlier call's results."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("transformers")

import tilewright.transformers as twt
from tilewright.transformers.generation import sessions
from tilewright.transformers.modules import SITE

from support.generating import LEFT, Pair, Recorded, reason
from support.tiny_models import LENGTH, cache_keyword

WHOLE = {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def pair(device):
    return Pair("qwen2", device)


@pytest.fixture
def made(monkeypatch):
    """Gets a weak reference to each new session."""
    found, make = [], sessions.Session.__init__

    def spy(session, *args):
        make(session, *args)
        found.append(weakref.ref(session))

    monkeypatch.setattr(sessions.Session, "__init__", spy)
    return found


def living(made):
    gc.collect()
    return [session for x in made if (session := x()) is not None]


def test_a_session_is_reused_and_earlier_results_stay(pair, made):
    kept, expected = pair.same(**WHOLE)
    assert made[0]().program.is_recorded
    for cache in made[0]().caches:
        cache.fill_(torch.nan)
    pair.same(tokens=pair.tokens[:, :3].flip(0), max_new_tokens=20)
    pair.same(attention_mask=LEFT.to(pair.device))
    assert len(made) == 1
    pair.same(tokens=pair.tokens[:2])
    assert len(made) == 2
    keys = [x[cache_keyword(pair.eager)].layers[1].keys for x in (kept, expected)]
    torch.testing.assert_close((kept.logits, keys[0]), (expected.logits, keys[1]), atol=1e-4, rtol=1e-4)
    assert torch.equal(kept.sequences, expected.sequences)


@pytest.mark.parametrize("name", ["qwen2", "gemma3_text"])
def test_the_cache_grows_as_the_sequences_do(name, device, made, monkeypatch):
    monkeypatch.setattr(sessions, "_LEAST_CAPACITY", 2)
    monkeypatch.setattr(sessions, "_idle_bytes", lambda _: 0)
    pair = Pair(name, device, sliding_window=20)
    settings = {"attention_mask": LEFT.to(device), "repetition_penalty": 1.3, "max_new_tokens": 30}
    ends = pair.same(**settings)[0][:, LENGTH + 24].tolist()
    assert len(made) > 2
    ours, theirs = pair.same(eos_token_id=ends, min_new_tokens=9, **settings, **WHOLE)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    assert not living(made)


def test_a_vast_limit_takes_no_memory_before_it_is_needed(pair):
    ends = pair.same()[0][:, LENGTH + 2].tolist()
    pair.same(max_new_tokens=10**9, eos_token_id=ends)


def test_changed_and_replaced_weights_are_followed_and_old_ones_are_freed(pair):
    results = [pair.same()[0]]
    for model in pair:  # The biases of q, k and v are joined, so the step holds a copy of them.
        model.model.layers[0].self_attn.v_proj.bias.data += 3
    results.append(pair.same()[0])
    old = weakref.ref(pair.ours.lm_head.weight.untyped_storage())
    for model in pair:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    gc.collect()
    assert old() is None
    results.append(pair.same()[0])
    for model in pair:
        model.model.rotary_emb.inv_freq *= 7
    results.append(pair.same()[0])
    assert len({str(x.tolist()) for x in results}) == 4
    for model in pair:
        model.double()
    pair.same()


def test_few_sessions_are_kept_and_they_go_with_the_model(pair, made):
    for batch in range(1, 7):
        pair.ours.generate(pair.tokens.repeat(2, 1)[:batch], max_new_tokens=2)
    assert len(living(made)) == 4
    assert not len(vars(pickle.loads(pickle.dumps(pair.ours)))[SITE].generation.pool)
    for free in (lambda: pair.ours.to(pair.device), lambda: twt.restore_(pair.ours), lambda: delattr(pair, "ours")):
        twt.optimize_(pair.ours)
        pair.ours.generate(pair.tokens, max_new_tokens=2)
        assert living(made)
        free()
        assert not living(made)


def test_inference_mode_may_come_and_go(pair, made):
    with torch.inference_mode():
        pair.same()
    pair.same()
    with torch.inference_mode():
        pair.same()
    assert len(made) == 1


def test_each_thread_gets_its_own_answer(pair):
    prompts, barrier = [pair.tokens.roll(i, 1) for i in range(4)], threading.Barrier(4)

    def generated(model, tokens):
        return [model.generate(tokens, max_new_tokens=12, do_sample=False).tolist() for _ in range(3)]

    def at_once(tokens):
        barrier.wait()
        return generated(pair.ours, tokens)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(at_once, prompts)) == [generated(pair.eager, x) for x in prompts]
    assert reason(pair.report) is None


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_the_model_is_usable_after_an_error_in_the_loop(pair, made, error):
    pair.same()
    with pytest.raises(error):
        pair.ours.generate(pair.tokens, max_new_tokens=9, streamer=Recorded(error))
    assert not living(made)
    pair.same()


@pytest.mark.gpu
def test_a_cache_that_does_not_fit_leaves_the_model_usable(monkeypatch):
    pair = Pair("qwen2", "cuda")
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(sessions, "_cache_shapes", lambda *_: [torch.Size([1 << 40])])
        pair.same()
    pair.same()


@pytest.mark.gpu
def test_calls_may_be_on_any_stream():
    pair = Pair("qwen2", "cuda")
    for stream in (torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            pair.same(eos_token_id=7, max_new_tokens=40)
