"""Finds the training passages behind a completion of distilgpt2. Needs transformers.

The model first learns some passages of the help texts that ship with Python. The score of a
passage is how much more weight on it would raise the completion's likelihood.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ekfac

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--prompt", default="The assert statement is a way to")
parser.add_argument("--passages", type=int, default=64)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
BATCH, POSITIONS = 8, 32

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
# Each topic's first words are a passage.
texts = [" ".join(text.replace("*", "").split()[:40]) for text in topics.values()]
tokenizer.pad_token = tokenizer.eos_token
cut = {"max_length": POSITIONS, "truncation": True, "padding": True, "return_tensors": "pt"}
texts = texts[: arguments.passages]
loader = [tokenizer(texts[i : i + BATCH], **cut) for i in range(0, len(texts), BATCH)]

# Only the blocks' dense layers learn, and only they are scored.
for name, parameter in model.named_parameters():
    parameter.requires_grad_(".mlp." in name)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)
for batch in loader * 3:
    batch = batch.to(arguments.device)
    optimizer.zero_grad()
    model(**batch, labels=batch.input_ids.where(batch.attention_mask == 1, -100)).loss.backward()
    optimizer.step()

prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)
tokens = model.eval().generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
labels = tokens.clone()
labels[:, : prompt.input_ids.shape[1]] = -100  # the measure is the loss of the completion alone

# Sides of 3,072 keep their diagonal, which is what a small CPU can afford.
curvature = ekfac.fit(model, loader, likelihood="categorical", max_factor_dim=1024)
found = ekfac.influence(
    model, curvature, [{"input_ids": tokens, "labels": labels}], loader, top_k=3
)

print(tokenizer.decode(tokens[0]))
for score, index in zip(found.values[0], found.indices[0], strict=True):
    print(f"score {score:.3g}: {texts[index][:150]}")
