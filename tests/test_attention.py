"""nn.MultiheadAttention against a twin that is made of four Linear layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import AutoStep, backward, close, data, every_class, every_method, loss_of, train
from torch import nn

from ekfac import KFAC


class FourLinears(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.heads = attention.num_heads
        self.maps = nn.ModuleList()
        for weight, bias in parts_of(attention, lambda p: p.detach().clone()):
            self.maps.append(nn.Linear(*weight.shape[::-1], bias=bias is not None))
            self.maps[-1].load_state_dict(
                {"weight": weight} | ({} if bias is None else {"bias": bias})
            )

    def forward(self, inputs, mask):
        heads = [
            linear(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for linear, x in zip(self.maps, inputs, strict=False)
        ]
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask)
        return self.maps[3](mixed.transpose(1, 2).flatten(2))


def parts_of(attention, read):
    if attention.in_proj_weight is None:
        weights = [read(getattr(attention, f"{name}_proj_weight")) for name in "qkv"]
    else:
        weights = read(attention.in_proj_weight).chunk(3)
    biases = [None] * 4
    if attention.in_proj_bias is not None:
        biases = [*read(attention.in_proj_bias).chunk(3), read(attention.out_proj.bias)]
    return zip([*weights, read(attention.out_proj.weight)], biases, strict=True)


@every_method
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("case", ["self", "cross", "kdim", "causal", "padding", "no-bias"])
def test_equals_four_linear_layers(method, batch_first, case):
    widths = (4, 3, 5) if case == "kdim" else (4, 4, 4)
    attention = nn.MultiheadAttention(
        4, 2, bias=case != "no-bias", kdim=widths[1], vdim=widths[2], batch_first=batch_first
    )
    twin = FourLinears(attention)
    preconditioners = method(attention), method(twin)
    for _ in range(4):
        inputs = [torch.randn(12, 5, 4)] * 3
        if case in ("cross", "kdim"):
            inputs[1:] = [torch.randn(12, 6, width) for width in widths[1:]]
        options, visible = {"need_weights": case != "causal"}, None
        if case == "causal":
            visible = torch.ones(5, 5).tril().bool()
            options |= {"attn_mask": ~visible, "is_causal": True}
        if case == "padding":
            options["key_padding_mask"] = torch.arange(5) > torch.randint(1, 5, (12, 1))
            visible = ~options["key_padding_mask"][:, None, None]
        axis = 0 if batch_first else 1
        attention.zero_grad()
        twin.zero_grad()
        output = attention(*[x.transpose(0, axis) for x in inputs], **options)[0].transpose(0, axis)
        expected = twin(inputs, visible)
        close(output, expected, 1e-12)
        (loss_of(output) + loss_of(expected)).backward()
        for preconditioner in preconditioners:
            preconditioner.step()
        for (weight, bias), linear in zip(
            parts_of(attention, lambda p: p.grad), twin.maps, strict=True
        ):
            close(weight, linear.weight.grad)
            if bias is not None:
                close(bias, linear.bias.grad)


def transformer(batch_first):
    torch.manual_seed(0)
    return nn.Transformer(4, 2, 1, 1, 4, dropout=0.0, activation="gelu", batch_first=batch_first)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@every_class
def test_transformer_layers_know_their_layout(method):
    results = []
    for axis in (0, 1):
        net = transformer(batch_first=axis == 0)
        preconditioner = method(net, include=nn.LayerNorm)
        assert all("norm" in name or "bias" in name for name in preconditioner.summary().skipped)
        assert method is AutoStep or not preconditioner.summary().skipped

        def run(net, x, axis=axis):
            x = x.transpose(0, axis)
            loss_of(net(x, x.cos()).transpose(0, axis)).backward()

        results.append(train(net, preconditioner, data(6, 6, 4), run))
    close(*results, 1e-7)


def test_two_preconditioners_both_see_the_projections():
    net = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    twin = copy.deepcopy(net)
    preconditioners = KFAC(net), KFAC(net), KFAC(twin)
    for model in (net, twin):
        backward(model, *data(6, 5, 4, steps=1))
    for preconditioner in preconditioners:
        preconditioner.step(update_params=False)
    for role in ("query", "key", "value"):
        expected = preconditioners[2].state_storage[twin.self_attn, role]
        for preconditioner in preconditioners[:2]:
            close(preconditioner.state_storage[net.self_attn, role].ggt, expected.ggt)


def test_an_error_inside_attention_leaves_no_mode_behind():
    attention = nn.MultiheadAttention(4, 2)
    with KFAC(attention), pytest.raises((AssertionError, RuntimeError)):
        attention(*[torch.randn(3, 2, 5)] * 3)
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_inference_with_a_padding_mask_is_unchanged(float32):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2).eval()
    x, mask = torch.randn(3, 5, 4), torch.arange(5) > torch.tensor([[2], [4], [3]])
    with torch.no_grad():
        expected = net(x, src_key_padding_mask=mask)
        with KFAC(net):
            close(net(x, src_key_padding_mask=mask), expected, 1e-5)


@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize("extras", [{}, {"add_bias_kv": True}, {"add_zero_attn": True}])
@pytest.mark.parametrize(
    "options", [{}, {"need_weights": False}, {"average_attn_weights": False}], ids=str
)
@pytest.mark.parametrize("masks", ["none", "boolean", "by head"])
def test_a_recorded_call_returns_what_torch_would(lone, extras, options, masks):
    attention, batch = nn.MultiheadAttention(4, 2, **extras), () if lone else (3,)
    inputs = [torch.randn(length, *batch, 4) for length in (5, 6, 6)]
    if masks == "boolean":
        hidden = torch.ones(5, 6).triu(2).bool(), (torch.arange(6) > 3).expand(*batch, 6)
        options = options | {"attn_mask": hidden[0], "key_padding_mask": hidden[1]}
    elif masks == "by head":
        options = options | {"attn_mask": torch.randn(2 if lone else 6, 5, 6)}
    expected = attention(*inputs, **options)
    with KFAC(attention):
        close(attention(*inputs, **options), expected)
