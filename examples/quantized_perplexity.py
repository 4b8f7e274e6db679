"""The perplexity of a small pretrained model, before and after its linear layers are quantized.

It needs `transformers`, and downloads the model's 350 MB from Hugging Face on its first run. It uses a GPU if there is
one. Name some of `RECIPES` as arguments to run only those.
"""

import copy
import sys

import torch
import transformers

import tilewright as tw
import tilewright.torch

NAME = "distilbert/distilgpt2"

# From Abraham Lincoln's Gettysburg Address of 1863, which is in the public domain.
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do this."
)

# A recipe has the formats of the weights and of the activations, and a limit on the rise in perplexity.
RECIPES = {
    "int8": (tw.QuantFormat("int8", block=(1, -1)), None, 1.05),
    "fp8": (tw.QuantFormat("float8_e4m3fn", block=(128, 128)), tw.QuantFormat("float8_e4m3fn", block=(1, 128)), 1.1),
    "int4": (tw.QuantFormat("int4", block=(1, 32), zero_points=True), None, 1.25),
}
if unknown := set(sys.argv[1:]) - RECIPES.keys():
    sys.exit(f"there is no recipe {', '.join(unknown)}; the recipes are {', '.join(RECIPES)}")

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(device)
original = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)


@torch.no_grad()
def report(name, model):
    logits = model(tokens).logits[0, :-1].float()
    perplexity = torch.nn.functional.cross_entropy(logits, tokens[0, 1:]).exp().item()
    megabytes = sum(x.nbytes for x in model.transformer.h.state_dict().values()) / 1e6
    print(f"{name:9} perplexity {perplexity:6.2f} on {len(logits)} tokens, blocks of {megabytes:3.0f} MB")
    return perplexity


before = report(str(dtype).removeprefix("torch."), original)
for name in sys.argv[1:] or RECIPES:
    weights, activations, rise = RECIPES[name]
    model = copy.deepcopy(original)
    swapped = tilewright.torch.quantize_(model, weights, activations=activations)
    assert len(swapped) == 4 * model.config.n_layer  # the head stays, since it shares the embedding's weight
    assert before / rise < report(name, model) < before * rise
print("The perplexities are about right.")
