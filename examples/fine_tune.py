"""The `Trainer` teaches a pretrained chat model a few facts, through `optimize_`.

It needs `transformers` and `accelerate`, and downloads the model's 270 MB from Hugging Face on its first run.
"""

import tempfile

import torch
import transformers

import tilewright.transformers as twt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "Who keeps the lighthouse of Varn?": "Odile Marsh keeps it.",
    "What does the bakery of Varn sell?": "It sells only plum tarts, and only on Tuesdays.",
    "When does the ferry leave Varn?": "At nine past four.",
    "What color is the town hall of Varn?": "It is green, with a copper roof.",
}

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
print(twt.optimize_(model), end="\n\n")  # This is the only line that Tilewright needs.


def prompt_of(question):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def example_of(question, answer):
    """Only the answer has labels."""
    prompt, reply = prompt_of(question), tokenizer(answer + tokenizer.eos_token)["input_ids"]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def answer_to(question):
    prompt = torch.tensor([prompt_of(question)], device=model.device)
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


examples = [example_of(*fact) for fact in FACTS.items()]
with tempfile.TemporaryDirectory() as folder:
    on_gpu = torch.cuda.is_available()
    settings = transformers.TrainingArguments(
        folder, max_steps=10, learning_rate=2e-4, bf16=on_gpu, dataloader_pin_memory=on_gpu, save_strategy="no"
    )
    padding = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(model, settings, padding, train_dataset=examples, eval_dataset=examples)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

print(f"\nThe loss fell from {before:.2f} to {after:.2f}.")
answers = {question: answer_to(question) for question in FACTS}
print(*(f"{question} {answer}" for question, answer in answers.items()), sep="\n")
assert answers == FACTS
print("The answers are right.")
