"""Finds the training passages and tokens behind a completion of distilgpt2. Needs transformers.

The first run has the model learn some passages of the help texts that ship with Python, and
builds an index of them. Later runs, with any prompt, only ask that. The score of a passage is how
much more weight on it would raise the completion's likelihood.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import ekfac

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--prompt", default="The assert statement is a way to")
parser.add_argument("--passages", type=int, default=64)
parser.add_argument("--folder", type=Path, default="passages", help="for what is built once")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
BATCH, POSITIONS = 8, 32

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
# Each topic's first words are a passage. In ASCII, each of its tokens can be printed alone.
texts = [text.encode("ascii", "ignore").decode().replace("*", "") for text in topics.values()]
texts = [" ".join(text.split()[:40]) for text in texts]
tokenizer.pad_token = tokenizer.eos_token
cut = {"max_length": POSITIONS, "truncation": True, "padding": True, "return_tensors": "pt"}
encoded = tokenizer(texts[: arguments.passages], **cut)
passages = [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
loader = DataLoader(passages, BATCH)

# Only the blocks' dense layers learn, and only they are scored.
for name, parameter in model.named_parameters():
    parameter.requires_grad_(".mlp." in name)
learning = {name: p for name, p in model.named_parameters() if p.requires_grad}

# An index belongs to its weights and its curvature, so those are kept beside it.
saved = arguments.folder / "model.pt"
if not saved.exists():
    optimizer = torch.optim.AdamW(learning.values(), 5e-4)
    for batch in list(loader) * 3:
        tokens, mask = (batch[key].to(arguments.device) for key in ("input_ids", "attention_mask"))
        optimizer.zero_grad()
        model(tokens, attention_mask=mask, labels=tokens.where(mask == 1, -100)).loss.backward()
        optimizer.step()
    # Sides of 3,072 keep their diagonal, which is what a small CPU can afford.
    curvature = ekfac.fit(model, loader, likelihood="categorical", max_factor_dim=1024)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.save([learning, curvature.state_dict()], draft := saved.with_suffix(".draft"))
    draft.replace(saved)
weights, state = torch.load(saved, arguments.device, weights_only=True)
model.load_state_dict(weights, strict=False)
curvature = ekfac.Curvature.from_state_dict(state)
index = ekfac.Index.build(arguments.folder / "index", model, curvature, loader)  # or opens it

prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)
tokens = model.eval().generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
labels = tokens.clone()
labels[:, : prompt.input_ids.shape[1]] = -100  # the measure is the loss of the completion alone

query = [{"input_ids": tokens, "labels": labels}]
found = ekfac.influence(model, curvature, query, index, top_k=8, rescore=passages, by="token")

print(tokenizer.decode(tokens[0]))
for terms, number in zip(found.values[0, :3], found.indices[0, :3], strict=True):
    # A position's term is for the token that it predicts, which is the next one.
    marked = (terms.topk(3).indices + 1).tolist()
    words = map(tokenizer.decode, passages[number]["input_ids"])
    text = "".join(f"[{word}]" if place in marked else word for place, word in enumerate(words))
    print(f"score {terms.sum():.3g}: {text.replace(tokenizer.pad_token, '')}")
