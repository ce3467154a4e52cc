"""The formulas, as dense float64 matrices. Nothing here shares code with the package.

Rows come from autograd: the input row of a position is the derivative of one output there
with respect to the weight. So the oracle knows nothing of padding, strides or dilation.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.func import functional_call

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass
class Rows:
    """One group of one layer."""

    a: torch.Tensor  # (N, T, in)
    g: torch.Tensor  # (N, T, out)
    pixels: torch.Tensor | None = None  # (N, P, channels), for SUA
    taps: int = 1
    centre: int = 0
    bias: bool = False

    @property
    def examples(self):
        return self.g.mT @ self.a

    def slices(self, matrix):
        """(..., out, in) as one matrix for each tap under SUA, or else as the only one."""
        if self.pixels is None:
            return [matrix]
        weight, bias = (matrix[..., :-1], [matrix[..., -1:]]) if self.bias else (matrix, [])
        return [torch.cat([weight[..., tap :: self.taps], *bias], -1) for tap in range(self.taps)]

    def join(self, slices):
        if self.pixels is None:
            return slices[0]
        weight = torch.stack([s[:, : s.shape[1] - self.bias] for s in slices], -1).flatten(1)
        return torch.cat([weight, slices[self.centre][:, -1:]], 1) if self.bias else weight


def moment(rows):
    rows = rows.flatten(0, -2)
    return rows.T @ rows / len(rows)


def kron(left, right):
    return torch.kron(left.contiguous(), right.contiguous())


class Oracle:
    """Follows one group of one layer from step to step."""

    def __init__(self, kind, eps, update_freq=1, alpha=None, stats_freq=1, **options):
        self.kind, self.eps, self.options = kind, eps, options
        self.update_freq, self.stats_freq = update_freq, stats_freq
        self.alpha = alpha or (0.75 if options.get("ra") else 1)
        self.steps, self.A, self.G = 0, None, None

    def step(self, rows, gradient=None):
        gradient = rows.examples.mean(0) if gradient is None else gradient
        refresh, measure = self.steps % self.update_freq == 0, self.steps % self.stats_freq == 0
        self.steps += 1
        factors = moment(rows.a if rows.pixels is None else rows.pixels), moment(rows.g)
        A, G = (
            factor.diag().diag()
            if len(factor) > self.options.get("max_factor_dim", 1e9)
            else factor
            for factor in factors
        )
        if self.options.get("one_hot"):
            A = A.diag().diag()
        solve = self.kfac if self.kind == "KFAC" else self.ekfac
        inverses = solve(rows, gradient, A, G, refresh, measure)
        parts = zip(inverses, rows.slices(gradient), strict=True)
        return rows.join([(inverse @ part.flatten()).view(part.shape) for inverse, part in parts])

    def kfac(self, rows, gradient, A, G, refresh, measure):
        T = rows.g.shape[1]
        if self.A is None:
            self.A, self.G = A, G
        elif refresh or (measure and self.alpha < 1):
            self.A = (1 - self.alpha) * self.A + self.alpha * A
            self.G = (1 - self.alpha) * self.G + self.alpha * G
        if refresh:
            r = self.A.diag().mean() / self.G.diag().mean() if self.options.get("pi") else 1
            r = r if 0 < r < torch.inf else 1
            left = self.G + (self.eps / T / r) ** 0.5 * torch.eye(len(G))
            right = self.A + (self.eps / T * r) ** 0.5 * torch.eye(len(A))
            self.inverse = (T * kron(left, right)).inverse()
        return [self.inverse] * len(rows.slices(gradient))

    def ekfac(self, rows, gradient, A, G, refresh, measure):
        N, T = rows.g.shape[:2]
        if refresh:
            (ea, Qa), (eg, Qg) = eigen(A), eigen(G)
            self.Q = kron(Qg, Qa)
            self.tables = [T * kron(eg, ea)] * len(rows.slices(gradient))
        if self.options.get("ra"):
            self.tables = [
                self.alpha * table + (1 - self.alpha) * N * (part.flatten() @ self.Q) ** 2
                for table, part in zip(self.tables, rows.slices(gradient), strict=True)
            ]
        elif refresh or measure:
            parts = rows.slices(rows.examples)
            self.tables = [(part.flatten(1) @ self.Q).square().mean(0) for part in parts]
        return [self.Q @ (self.Q / (table + self.eps)).T for table in self.tables]


class AutomaticOracle:
    """The same for eps="auto", with sides that are narrow enough to keep all eigenvectors."""

    REFRESHES = (0, 1, 2, 4, 8, 16, 24, 32, 48, 64)

    def __init__(self, kind, ramp=(0, 3), one_hot=False, update_freq=None, max_factor_dim=8192):
        self.kind, self.ramp, self.one_hot, self.widest = kind, ramp, one_hot, max_factor_dim
        self.refreshes = range(0, 1000, update_freq) if update_freq else self.REFRESHES
        self.steps = 0

    def step(self, rows):
        gradient, factors = rows.examples.mean(0), [moment(rows.g), moment(rows.a)]
        if not self.steps:
            self.sums = [torch.zeros_like(factor) for factor in factors]
            self.bases = [torch.eye(len(factor)) for factor in factors]
            self.values = [torch.ones(len(factor)) for factor in factors]
            self.table = torch.ones(gradient.numel())
        if self.steps in self.refreshes:
            old = kron(*self.bases)
            for side, factor in enumerate(factors):
                self.refresh(side, factor / factor.trace())
            self.table = (kron(*self.bases).T @ old).square() @ self.table
        self.steps += 1
        rotated = gradient.flatten() @ (Q := kron(*self.bases))
        self.table = 0.95 * self.table + 0.05 * (rotated**2 / rotated.square().mean() + 0.1)
        product = kron(*(values + 0.1 for values in self.values))
        curvature = product if self.kind == "KFAC" else self.table
        share = min(max(self.steps - self.ramp[0], 0) / self.ramp[1], 1)
        result = Q @ (rotated * curvature ** (-0.5 * share))
        result *= gradient.flatten().abs() > 1e-14
        return (result * gradient.norm() / result.norm()).view(gradient.shape)

    def refresh(self, side, factor):
        new = old = self.bases[side]
        if len(factor) <= self.widest and not (self.one_hot and side == 1):
            ties = old * 1e-5 * torch.linspace(2, 1, len(factor)) @ old.T
            total = self.sums[side] + factor + ties
            new, self.sums[side] = torch.linalg.eigh(total)[1].flip(1), 0.6 * total
        carried = (new.T @ old).square() @ self.values[side]
        self.values[side] = 0.6 * carried + 0.4 * len(factor) * (new.T @ factor @ new).diag()
        self.bases[side] = new


def eigen(factor):
    if torch.equal(factor, factor.diag().diag()):
        return factor.diag(), torch.eye(len(factor))
    values, vectors = torch.linalg.eigh(factor)
    return values.clamp(min=0), vectors


def as_matrices(layer, weight, bias):
    """(group, out, in), with any leading axes kept."""
    groups, lead = getattr(layer, "groups", 1), weight.ndim - layer.weight.ndim
    weight = weight.unflatten(lead, (groups, -1))
    if isinstance(layer, (*TRANSPOSED, nn.Embedding)) or type(layer).__name__ == "Conv1D":
        weight = weight.transpose(lead + 1, lead + 2)
    weight = weight.flatten(lead + 2)
    return weight if bias is None else torch.cat([weight, bias.view(*weight.shape[:-1], 1)], -1)


def gradient_of(layer):
    bias = getattr(layer, "bias", None)
    return as_matrices(layer, layer.weight.grad, None if bias is None else bias.grad)


def rows_of(layer, x, g, sua=False):
    """The rows of each group, given the gradient `g` of each example's own loss at the output."""
    groups, kernel = getattr(layer, "groups", 1), getattr(layer, "kernel_size", ())
    bias = getattr(layer, "bias", None) is not None and layer.bias.requires_grad

    def positions(tensor):  # (group, N, T, feature)
        tensor = tensor.movedim(1, -1) if kernel else tensor
        return tensor.reshape(len(tensor), -1, groups, tensor.shape[-1] // groups).movedim(2, 0)

    def first_outputs(weight):
        return positions(functional_call(layer, {"weight": weight}, (x,)))[..., 0].sum(0)

    with torch.enable_grad():
        jacobian = torch.func.jacrev(first_outputs)(layer.weight.detach()).detach()
    a = as_matrices(layer, jacobian, None)[:, :, :, 0].movedim(2, 0)
    pixels = positions(x) if sua and kernel else [None] * groups
    if bias:
        a, pixels = (
            t if t[0] is None else nn.functional.pad(t, (0, 1), value=1) for t in (a, pixels)
        )
    taps = torch.arange(torch.Size(kernel).numel()).view(kernel)
    centre = int(taps[tuple(size // 2 for size in kernel)])
    parts = zip(a, positions(g), pixels, strict=True)
    return [Rows(*part, taps.numel(), centre, bias) for part in parts]


def example_gradients(net, inputs, loss_of_example):
    """Per-example autograd: for each parameter name, (N, *shape)."""
    names, parameters = zip(*net.named_parameters(), strict=True)
    grads = [torch.autograd.grad(loss_of_example(n), parameters) for n in range(len(inputs))]
    return dict(zip(names, map(torch.stack, zip(*grads, strict=True)), strict=True))


def follow(layer, make_input, kind, options, steps=3):
    """Trains one layer on a random linear loss, and checks each step against the oracle."""
    import copy

    import ekfac

    plain = copy.deepcopy(layer)
    extra = {"include": layer} if isinstance(layer, nn.Embedding) else {}
    preconditioner = getattr(ekfac, kind)(layer, **options, **extra)
    groups = getattr(layer, "groups", 1)
    oracles = [Oracle(kind, **options, one_hot=bool(extra)) for _ in range(groups)]
    for _ in range(steps):
        x = make_input()
        layer.zero_grad()
        output = layer(x)
        g = torch.randn(output.shape)
        ((output * g).sum() / len(x)).backward()
        rows = rows_of(plain, x, g, options.get("sua", False))
        raw = torch.stack([group.examples.mean(0) for group in rows])
        torch.testing.assert_close(gradient_of(layer), raw)
        expected = torch.stack([o.step(group) for o, group in zip(oracles, rows, strict=True)])
        if options.get("constraint_norm"):
            expected /= (expected * raw).sum().sqrt()
        preconditioner.step()
        torch.testing.assert_close(gradient_of(layer), expected, rtol=1e-8, atol=1e-8)
