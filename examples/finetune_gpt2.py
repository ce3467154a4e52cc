"""Fine-tunes distilgpt2 on a text file with EKFAC in front of AdamW.

Needs transformers. Without --text it learns the help texts that ship with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ekfac import EKFAC

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--text", type=Path, help="a UTF-8 text file")
parser.add_argument("--steps", type=int, default=80)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
BATCH, POSITIONS, HELD_OUT = 4, 64, 16

torch.manual_seed(0)
try:
    text = arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
except (OSError, UnicodeError) as error:
    parser.error(f"--text must be a file saved as UTF-8: {error}")
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
if len(tokens) < (needed := (HELD_OUT + BATCH) * POSITIONS):
    parser.error(f"--text has {len(tokens)} tokens, and at least {needed} are needed")
windows = tokens.unfold(0, POSITIONS, POSITIONS).to(arguments.device)
held_out, training = windows[torch.randperm(len(windows))].tensor_split([HELD_OUT])

model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
preconditioner = EKFAC(model, "auto")
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
print(preconditioner.summary())


@torch.no_grad()
def report(step):
    print(f"step {step}: held-out loss {model.eval()(held_out, labels=held_out).loss:.3f}")
    model.train()


report(0)
for step in range(1, arguments.steps + 1):
    batch = training[torch.randint(len(training), (BATCH,))]
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    preconditioner.step()
    optimizer.step()
    if step % 20 == 0 or step == arguments.steps:
        report(step)
