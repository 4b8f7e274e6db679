"""The calls of `generate` that the benchmarks make, and a process that makes them for one contestant.

Each such process runs this module.
"""

import copy
import functools
import importlib
import sys
from typing import Any, NamedTuple

from tilewright.bench import models
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.children import serve
from tilewright.bench.contestants import Worker
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS
from tilewright.runtime import builds

STATIC, GREEDY = "static cache", "greedy"
NEW_TOKENS, WARM_UP = 128, 3

_TOY_PROMPT, _TOY_NEW_TOKENS = 16, 8
_PAD = 0


class Sampling(NamedTuple):
    """The arguments of `generate` that shape the distribution. A `top_k` of 0 turns it off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class Case(NamedTuple):
    """A call of `generate`, and what it should reach.

    Attributes:
        family: The model.
        batch: The number of prompts.
        speed: The target beside the peer.
        peer: `STATIC`, or `GREEDY` for our own loop without sampling.
        prompt: The tokens of the longest prompt.
        is_padded: Whether the prompts have uneven lengths, and are padded on the left.
        sampling: None is greedy.
        most_microseconds: The target for each new token.
    """

    family: str
    batch: int = 1
    speed: float | None = None
    peer: str | None = STATIC
    prompt: int = 512
    is_padded: bool = False
    sampling: Sampling | None = None
    most_microseconds: float | None = None


CASES = {
    "llama-one-prompt": Case("llama", speed=3.0),
    "llama-16-prompts": Case("llama", 16, 3.0),
    "llama-short-prompt": Case("llama", peer=None, prompt=32, most_microseconds=750),
    "llama-top-p": Case("llama", speed=1 / 1.05, peer=GREEDY, sampling=Sampling(top_p=0.9)),
    "llama8b": Case("llama8b", speed=2.0),
    "qwen3": Case("qwen3", speed=2.5),
    "moe": Case("moe", speed=2.5),
    "gemma3-padded": Case("gemma3", 4, is_padded=True),  # No kernel is tuned to these two.
    "qwen2-sampling": Case("qwen2", sampling=Sampling(0.7, 20, 0.8, 1.1)),
}


class Generator:
    """One model under one contestant. A suite calls the public methods from its own process."""

    def __init__(self, device: str, family: str, name: str) -> None:
        library = self.library = PyTorch(device)
        self._name, self._new_tokens = name, NEW_TOKENS if library.on_gpu else _TOY_NEW_TOKENS
        model = self._model = models.build(library, family, dtype=library.dtype)[0].eval()
        # The twin shares the weights, and stays eager.
        self._twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
        self._report: Any = None
        self._latest: dict[Case, tuple[Any, Any]] = {}

    def warm_up(self, case: str) -> None:
        """Makes the case's first calls, which compile."""
        if self._name == OURS and self._report is None:
            self.optimize()
        if self._name == STATIC:  # A sliding cache counts in Python, for which dynamo would compile a second time.
            self.library.torch.compiler.config.dynamic_sources = ".*cumulative_length_int"
        for call in {CASES[case], _greedy(CASES[case]) if CASES[case].peer == GREEDY else CASES[case]}:
            for _ in range(WARM_UP):
                self.generate(call)
                builds.finish()  # Substitutes run until the best kernels are compiled.
        if self._name == STATIC and self.library.on_gpu and not hasattr(self._model, "_compiled_call"):
            raise WrongResultError(f"{case}: transformers did not compile the model")
        self.library.torch.cuda.empty_cache()

    def turn(self, case: str, greedy: bool = False) -> float:
        """Returns the microseconds of one call, prefill included, for each new token of a sequence."""
        call = functools.partial(self.generate, _greedy(CASES[case]) if greedy else CASES[case])
        return models.microseconds_per_step(self.library, call, 1) / self._new_tokens

    def distance(self, case: str) -> float:
        """Returns how far the case's latest tokens are from those that eager could choose, and refuses too far."""
        return self.checked(case, CASES[case])

    def weight_bytes(self) -> int:
        """Returns the bytes of the weights that a step reads: of the experts, only those of one token."""
        model, config = self._model, self._model.config
        share = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts") else 1
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        read = [(name, x) for name, x in model.named_parameters() if x is not table or x is head]
        return round(sum(x.nbytes * (share if ".experts." in name else 1) for name, x in read))

    def leave(self) -> None:
        """Waits for the kernels that are still compiling."""
        builds.finish()

    def optimize(self) -> None:
        """From now on, a call that does not take the fast loop is an error."""
        self._report = importlib.import_module("tilewright.transformers").optimize_(self._model)

    def generate(self, case: Case, new_tokens: int = 0) -> None:
        """Makes the call, and keeps its result."""
        prompts, mask = _prompts(self.library, self._model.config.vocab_size, case)
        count = new_tokens or self._new_tokens
        keywords = {"do_sample": case.sampling is not None, **(case.sampling._asdict() if case.sampling else {})}
        keywords |= {"max_new_tokens": count, "min_new_tokens": count, "use_cache": True, "pad_token_id": _PAD}
        if self._name == STATIC:  # On a GPU transformers then compiles, with CUDA graphs and its best experts.
            keywords["cache_implementation"] = "static"
        self._latest[case] = self._model.generate(prompts, attention_mask=mask, **keywords), mask
        if self._report is not None and (reason := self._report.skipped.get("generate")):
            raise WrongResultError(f"{case.family}: the fast loop was not taken; {reason}")

    def checked(self, title: str, case: Case) -> float:
        """Returns the root mean square of the latest tokens' shortfalls, and refuses more than rounding explains."""
        sequences, mask = self._latest[case]
        if tuple(sequences.shape) != (expected := (case.batch, mask.shape[1] + self._new_tokens)):
            raise WrongResultError(f"{title}: the result's shape is {tuple(sequences.shape)}, not {expected}")
        torch, pads = self.library.torch, (mask == 0).sum(1).tolist()
        with torch.no_grad():
            rows = [self._shortfalls(tokens[pad:], case.sampling) for tokens, pad in zip(sequences, pads, strict=True)]
        apart = float(torch.cat(rows).square().mean().sqrt())
        if not apart <= (limit := models.MOST_DISTANCE[self.library.dtype]):  # In this form a NaN fails.
            raise WrongResultError(
                f"{title}: the tokens are wrong; they are {apart:.3g} from eager's choice, and the limit is {limit:.3g}"
            )
        return apart

    def _shortfalls(self, tokens: Any, sampling: Sampling | None) -> Any:
        """Returns how far each new token's score lies under the least that eager could choose, in standard deviations.

        Two right runs part at their first close call, so eager is given our own tokens before each step.
        """
        torch, hf, count = self.library.torch, importlib.import_module("transformers"), self._new_tokens
        scores = self._twin(tokens[None, :-1], logits_to_keep=count).logits[0].float()
        places = torch.arange(len(tokens), device=tokens.device)
        before = tokens.where(places < places[-count:, None], tokens[0])
        how = sampling or Sampling(top_k=1)
        scores = hf.RepetitionPenaltyLogitsProcessor(how.repetition_penalty)(before, scores) / how.temperature
        spread = scores.std(1)
        if (ends := self._twin.generation_config.eos_token_id) is not None:
            scores[:, ends] = -torch.inf
        kept = hf.TopPLogitsWarper(how.top_p)(before, hf.TopKLogitsWarper(how.top_k or scores.shape[1])(before, scores))
        least = kept.where(kept.isfinite(), torch.inf).amin(1)
        return (least - scores.gather(1, tokens[-count:, None])[:, 0]).clamp(min=0) / spread


def _greedy(case: Case) -> Case:
    return case._replace(sampling=None)


def _prompt_length(library: PyTorch, case: Case) -> int:
    """Returns the tokens of the case's longest prompt, which is shorter on the host."""
    return case.prompt if library.on_gpu else case.prompt * _TOY_PROMPT // Case._field_defaults["prompt"] + 1


@functools.cache
def _prompts(library: PyTorch, vocabulary: int, case: Case) -> tuple[Any, Any]:
    """Returns the tokens and their mask."""
    torch, length = library.torch, _prompt_length(library, case)
    library.seed(case.family)
    tokens = library.indices(vocabulary, case.batch, length)
    pads = torch.arange(case.batch, device=library.device)[:, None] * (length // case.batch * case.is_padded)
    is_real = torch.arange(length, device=library.device) >= pads
    return tokens.where(is_real, _PAD), is_real.long()


if __name__ == "__main__":
    serve(Worker(functools.partial(Generator, sys.argv[1])))
