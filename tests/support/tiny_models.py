"""Tiny random models of transformers', each beside an optimized copy of itself."""

import copy
import inspect

import torch
import transformers

import tilewright.transformers as twt
from tilewright.transformers import sites

from support.attention import error

LENGTH, WINDOW = 12, 4
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 50, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
SLIDING = DECODER | {"sliding_window": WINDOW}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
CAUSAL_LM, MASKED_LM = "AutoModelForCausalLM", "AutoModelForMaskedLM"
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}
PARTIAL = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}}
MODELS = {
    "llama": (CAUSAL_LM, DECODER),
    "mistral": (CAUSAL_LM, SLIDING),
    "qwen2": (CAUSAL_LM, DECODER),
    "qwen3": (CAUSAL_LM, DECODER),
    "gemma2": (CAUSAL_LM, SLIDING | CAPS),
    "gemma3_text": (CAUSAL_LM, SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
    "phi3": (CAUSAL_LM, DECODER | PARTIAL),
    "mixtral": (CAUSAL_LM, DECODER | EXPERTS),
    "qwen3_moe": (CAUSAL_LM, DECODER | EXPERTS | {"moe_intermediate_size": 32}),
    "gpt_oss": (CAUSAL_LM, SLIDING | EXPERTS),
    "gpt2": (CAUSAL_LM, TEXT | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 32}),
    "bert": (MASKED_LM, TEXT),
    "vit": ("AutoModelForImageClassification", SIZES | {"image_size": 12, "patch_size": 4, "initializer_range": 0.1}),
}
# Gemma 2's soft cap and gpt-oss's sinks need the eager implementation.
NEED_EAGER = "gemma2", "gpt_oss"


def tiny_model(name, implementation=None, **changes):
    """Returns the model in evaluation mode."""
    torch.manual_seed(0)
    auto, settings = MODELS.get(name, (CAUSAL_LM, DECODER))
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings) | changes)
    implementation = implementation or ("eager" if name in NEED_EAGER else None)
    return perturbed(getattr(transformers, auto).from_config(config, attn_implementation=implementation)).eval()


def perturbed(model):
    """No parameter keeps a value, such as 0 or 1, that could hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() <= 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def cache_keyword(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Trio:
    """A model as it is, an optimized copy, and a float32 copy as the reference. On a GPU the first two are bfloat16."""

    def __init__(self, model, device, dtype=None, **options):
        self.device, self.dtype = device, dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
        self.eager = model.to(device, self.dtype)
        self.ours, self.exact = copy.deepcopy(self.eager), copy.deepcopy(self.eager).float()
        self.report = twt.optimize_(self.ours, **options)
        self.tokens = torch.randint(3, 50, (3, LENGTH), generator=torch.Generator().manual_seed(0)).to(device)

    def __iter__(self):
        return iter((self.ours, self.eager, self.exact))

    def batch(self, model):
        if model.main_input_name == "pixel_values":
            pixels = torch.randn(3, 3, 12, 12, generator=torch.Generator().manual_seed(0)).bfloat16()
            return {"pixel_values": pixels.to(self.device, model.dtype), "labels": self.tokens[:, 0] % 2}
        return {"input_ids": self.tokens, "labels": self.tokens}

    def compare(self, results_of=None, **inputs):
        """Compares the results, which are by default the loss, and the gradients of the first of them."""

        def run(model):
            torch.manual_seed(1)
            results = [model(**self.batch(model) | inputs).loss] if results_of is None else results_of(model)
            if not results[0].requires_grad:
                return [x.float() for x in results]
            model.zero_grad()
            (results[0].float().square().mean() if results[0].dim() else results[0]).backward()
            gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
            return [*(x.detach().float() for x in results), torch.cat([x.flatten().float() for x in gradients])]

        floor = 2e-5 if self.dtype is torch.float32 else 4e-3
        for i, (found, usual, exact) in enumerate(zip(*map(run, self), strict=True)):
            assert found.shape == usual.shape
            assert error(found, exact.double()) <= max(2 * error(usual, exact.double()), floor), i


def fused_calls(monkeypatch):
    """Returns a list that gets each module whose block, from now on, serves a call."""
    served, call = [], sites.Site.__call__

    def spy(site, module, *args, **keywords):
        if (result := call(site, module, *args, **keywords)) is not NotImplemented:
            served.append(module)
        return result

    monkeypatch.setattr(sites.Site, "__call__", spy)
    return served


def layers_of(model):
    return list(next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList)))
