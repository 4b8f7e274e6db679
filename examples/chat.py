"""A chat in the terminal, whose replies stream from `generate` under `optimize_`.

Type a line for each turn, and end with Ctrl-D. `--greedy` turns sampling off. It needs `transformers`, and downloads
the model's 270 MB from Hugging Face on its first run.
"""

import sys
import time

import torch
import transformers

import tilewright.transformers as twt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
report = twt.optimize_(model)  # This is the only line that Tilewright needs.
streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
choice = {"do_sample": False} if "--greedy" in sys.argv else SAMPLING


def reply_to(chat):
    """Prints the reply as it comes, and returns its tokens."""
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    return model.generate(**inputs, streamer=streamer, max_new_tokens=256, **choice)[0, inputs["input_ids"].shape[1] :]


chat = []
while True:
    try:
        chat.append({"role": "user", "content": input("> ")})
    except (EOFError, KeyboardInterrupt):
        print()
        break
    start = time.perf_counter()
    tokens = reply_to(chat)
    seconds, loop = time.perf_counter() - start, report.skipped.get("generate", "it took the fast loop")
    print(f"[{len(tokens)} tokens in {seconds:.2f} s; {loop}]\n")
    chat.append({"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)})
