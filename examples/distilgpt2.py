"""A pretrained model generates the same tokens on Tilewright's kernels as on PyTorch's.

It needs `transformers`, and downloads the model's 350 MB from Hugging Face on its first run.
"""

import torch
import transformers

import tilewright.torch

NAME = "distilbert/distilgpt2"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
for parameter in model.parameters():  # the file is mapped at an offset where no float is aligned, which is declined
    parameter.data = parameter.data.clone()
prompt = tokenizer("The fastest way to multiply two matrices is", return_tensors="pt")


def generate():
    return model.generate(**prompt, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.eos_token_id)[0]


expected = generate()
with tilewright.torch.use(device="cpu", force=True) as report:
    tokens = generate()

print(tokenizer.decode(tokens), report, sep="\n\n")
assert report.served["aten::addmm"] > 0
assert tokens.tolist() == expected.tolist()
print("The tokens are right.")
