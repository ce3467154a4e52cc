"""Awkward ways to leave in `.grad` what one plain backward pass would."""

from functools import partial

import pytest
import torch
from support import backward, loss_of
from torch.utils.checkpoint import checkpoint


def accumulate(net, x):
    for part in x.split([3, 9, 4]):
        (loss_of(net(part)) * len(part) / len(x)).backward()


def all_forwards_first(net, x):
    for loss in [loss_of(net(part)) * len(part) / len(x) for part in x.split([5, 11])]:
        loss.backward()


def refilled_buffer(net, x):
    buffer = torch.empty_like(x[:8])
    for part in x.split(8):
        (loss_of(net(buffer.copy_(part))) / 2).backward()
    buffer.zero_()


def discarded(clear):
    def run(net, x):
        backward(net, 2 * x[:5])
        clear(net)
        backward(net, x)

    return run


def zero_between_forward_and_backward(net, x):
    backward(net, -x)
    loss = loss_of(net(x))
    net.zero_grad()
    loss.backward()


def penalty_after_zero_grad(net, x):
    backward(net, -x)
    net.zero_grad()
    sum(p.square().sum() for p in net.parameters()).backward()
    backward(net, x)


def with_penalty(net, x):
    (loss_of(net(x)) + sum(p.square().sum() for p in net.parameters())).backward()


def validation(net, x):
    with torch.no_grad():
        net(x[:3])
    backward(net, x)
    with torch.inference_mode():
        net(x[:2])
    net(x[:5])


def in_eval(net, x):
    backward(net.eval(), x)


def adversarial(net, x):
    probe = x[:6].clone().requires_grad_()
    torch.autograd.grad(loss_of(net(probe)), probe)
    loss_of(net(probe)).backward(inputs=[probe])
    backward(net, x)
    torch.autograd.grad(loss_of(net(probe)), list(net.parameters()))


def two_backwards(net, x):
    output = net(x)
    (loss_of(output) - output.sum()).backward(retain_graph=True)
    output.sum().backward()


def backward_again_after_zero_grad(net, x):
    loss = loss_of(net(x))
    (3 * loss).backward(retain_graph=True)
    net.zero_grad()
    loss.backward()


def failed_backward(net, x):
    hidden = net[:2](x[:3])
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(net[2:](hidden)).backward()
    net.zero_grad()
    backward(net, x)


def checkpointed(net, x, reentrant):
    for part in x.split(8):
        hidden = checkpoint(net[:2], part.clone().requires_grad_(), use_reentrant=reentrant)
        (loss_of(checkpoint(net[2:], hidden, use_reentrant=reentrant)) / 2).backward()


def nested_checkpoints(net, x):
    def wrap(module):
        return partial(checkpoint, module, use_reentrant=True)

    loss_of(wrap(wrap(net[2:]))(wrap(wrap(net[:2]))(x.clone().requires_grad_()))).backward()


def keyword_calls(net, x):
    for module in net:
        x = module(input=x)
    loss_of(x).backward()


def functional_transforms(net, x):
    parameters = {name: p.detach() for name, p in net.named_parameters()}
    torch.func.grad(lambda p: torch.func.functional_call(net, p, (x,)).sum())(parameters)
    torch.func.jacrev(net)(x[:1])
    backward(net, x)


LOOPS = {
    "accumulation": accumulate,
    "all-forwards-first": all_forwards_first,
    "refilled-buffer": refilled_buffer,
    "zero-grad-none": discarded(lambda net: net.zero_grad()),
    "zero-grad-zeros": discarded(lambda net: net.zero_grad(set_to_none=False)),
    "zero-grad-by-hand": discarded(lambda net: [p.grad.data.zero_() for p in net.parameters()]),
    "zero-grad-late": zero_between_forward_and_backward,
    "validation": validation,
    "eval": in_eval,
    "input-gradients": adversarial,
    "retain-graph": two_backwards,
    "retain-graph-zero-grad": backward_again_after_zero_grad,
    "failed-backward": failed_backward,
    "checkpoint": partial(checkpointed, reentrant=False),
    "checkpoint-reentrant": partial(checkpointed, reentrant=True),
    "checkpoint-nested": nested_checkpoints,
    "keyword-calls": keyword_calls,
    "torch-func": functional_transforms,
}
