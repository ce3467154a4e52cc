"""Models from transformers and peft, layer by layer against the oracle."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import Oracle, Rows, gradient_of
from support import close
from torch import nn

from ekfac import EKFAC, KFAC
from ekfac.optim import AutoKFAC

SIZES = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def gpt2():
    sizes = {key: value for key, value in SIZES.items() if key != "intermediate_size"}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, n_inner=8))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


@pytest.mark.parametrize("make", [gpt2, bert, llama, lora])
def test_every_untied_layer_matches_the_oracle(make):
    net, tokens = make().double(), torch.randint(11, (6, 5))
    preconditioner = KFAC(net, 1e-4, ignore_padding=False)  # the oracle counts every position
    seen = {}

    def keep(module, args, output):
        output.register_hook(lambda g: seen.update({module: (args[0].detach(), 6 * g)}))

    for module in preconditioner.state_storage:
        if module.weight.requires_grad and module.weight is not net.get_input_embeddings().weight:
            module.register_forward_hook(keep)
    net(input_ids=tokens, labels=tokens).loss.backward()
    expected = {}
    for module, (a, g) in seen.items():
        a = a if module.bias is None else F.pad(a, (0, 1), value=1)
        expected[module] = Oracle("KFAC", 1e-4).step(Rows(a, g))
    preconditioner.step()
    assert len(expected) >= 4
    for module, result in expected.items():
        close(gradient_of(module)[0], result, 1e-7)


@pytest.mark.parametrize("make", [gpt2, bert, llama, lora])
@pytest.mark.parametrize("kind", ["ekfac", "auto"])
def test_trains(make, kind, float32):
    net, tokens = make(), torch.randint(11, (6, 5))
    net.eval()
    if kind == "auto":
        steppers = [AutoKFAC(net)]
    else:
        preconditioner = EKFAC(net, 1e-3, update_freq=3, max_fisher_norm=1.0, include=nn.Embedding)
        steppers = [preconditioner, torch.optim.SGD(net.parameters(), 0.02)]
    losses = []
    for _ in range(8):
        net.zero_grad()
        losses.append(net(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        for stepper in steppers:
            stepper.step()
    assert losses[-1] < losses[0]
