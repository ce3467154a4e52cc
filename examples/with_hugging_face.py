"""A tiny GPT-2 learns to count in Hugging Face's Trainer: with EKFAC, then with AutoKFAC.

Needs the [transformers] extra.
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from ekfac import EKFAC
from ekfac.integrations.transformers import PreconditionerCallback, use_autokfac

sequences = (torch.arange(256)[:, None] + torch.arange(16)) % 32
data = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
config = GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)

for name in ("EKFAC", "AutoKFAC"):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            learning_rate=1e-3,
            max_steps=40,
            gradient_accumulation_steps=2,
            disable_tqdm=True,
        )
        if name == "EKFAC":
            optimizers = torch.optim.SGD(model.parameters(), 0.02), None
            trainer = Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
            trainer.add_callback(PreconditionerCallback(EKFAC, 1e-3, update_freq=10))
        else:
            trainer = use_autokfac(Trainer(model, arguments, train_dataset=data))
        before = trainer.evaluate(data)["eval_loss"]
        trainer.train()
        print(f"{name}: loss {before:.3f} -> {trainer.evaluate(data)['eval_loss']:.3f}")
