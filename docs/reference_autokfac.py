"""AutoKFAC's algorithm in its plainest form: one matrix at a time, with dense bases.

The tests hold `ekfac.optim.AutoKFAC` to this file. It is slow, and leaves out what does not change
the steps of an ordinary run: groups, lookup tables, bad batches, half precision and sharding.
"""

import math

import torch
from torch.linalg import eigh, qr, solve, svd


def noise(*sizes):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def leading(width):
    """Returns how many directions are estimated of a wide side."""
    return 16 if width <= 512 else 32


class Side:
    """An orthonormal basis for the rows or the columns. A wide side learns only a part of it."""

    def __init__(self, width):
        self.kept = width if width <= 64 else leading(width)
        start = torch.eye(width) if width <= 64 else noise(self.kept, width).double().T
        self.basis = qr(start, mode="complete").Q
        self.factor = torch.zeros(width, width)  # It is written in the basis.

    def refresh(self):
        """Turns the basis towards the factor's eigenvectors, and returns the leading ones' turn."""
        kept, ties = self.kept, torch.linspace(2e-5, 1e-5, self.kept)
        columns = self.factor[:, :kept] + torch.eye(len(self.basis), kept) * ties
        values, turn = (part.flip(-1) for part in eigh(columns[:kept]))
        leading = self.basis @ (turn if kept == len(self.basis) else columns @ turn)
        self.basis = qr(leading, mode="complete").Q
        self.factor.zero_().diagonal()[:kept] = 0.6 * values
        return turn


def orthogonalise(x):
    """Evens out the singular values: all of a small matrix's, and the largest of a large one's."""
    if min(x.shape) <= 128:  # Two Newton-Schulz steps.
        left, values, right = svd(x, full_matrices=False)
        values = values / values.norm(4)
        for _ in range(2):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        return left * values @ right
    probes = leading(min(x.shape))
    once = noise(probes, len(x)).double() @ x  # This gives a Nyström estimate of x xᵀ.
    twice = once @ x.T
    small = twice.norm() * once @ once.T / (72 * math.sqrt(probes)) + twice @ twice.T
    small += 1e-5 * small.diagonal().mean() * torch.eye(probes)
    return x - 11 / 12 * twice.T @ solve(small, twice @ x)


class Matrix:
    """The curvature of one matrix: two bases, and the second moments in them."""

    def __init__(self, rows, columns):
        self.left, self.right, self.square = Side(rows), Side(columns), torch.zeros(rows, columns)

    def observe(self, matrix):
        rotated = self.left.basis.T @ (matrix / matrix.norm()) @ self.right.basis
        self.left.factor += rotated @ rotated.T
        self.right.factor += rotated.T @ rotated
        return rotated

    def refresh(self, gradient):
        self.observe(gradient)
        for side, square in ((self.left, self.square), (self.right, self.square.T)):
            square[: side.kept] = side.refresh().square().T @ square[: side.kept]

    def direction(self, nesterov, noisiness):
        rotated = self.observe(nesterov)
        self.square.lerp_(rotated.square(), 0.05)
        damped = self.square + 0.003 / self.square.numel()
        scale = damped**-0.25 * damped.mean(1, keepdim=True) ** (0.2 * noisiness)
        direction = self.left.basis @ (orthogonalise(rotated * scale) * scale) @ self.right.basis.T
        return direction / direction.square().mean().sqrt()


class ReferenceAutoKFAC:
    """Takes float64 vectors, matrices and kernels. `lr` may be changed between steps."""

    def __init__(self, parameters, lr=1e-3, weight_decay=0.01):
        self.parameters, self.lr, self.weight_decay = list(parameters), lr, weight_decay
        self.matrices = {p: Matrix(*p.flatten(1).shape) for p in self.parameters if p.ndim > 1}
        self.momentum = {p: torch.zeros_like(p) for p in self.parameters}
        self.square = {p: torch.zeros_like(p) for p in self.parameters}  # Adam's.
        self.size = {}
        self.steps, self.peak, self.excess, self.calm, self.turning = 0, 0.0, 0.0, 1.0, 1.4

    def refresh(self):
        for p in self.parameters:  # This is a vector's size. A matrix's follows.
            self.size[p] = min(0.03 * max(math.sqrt(p.square().mean()) / 2, 1), 0.15)
        falls = []  # How far each matrix's full step lowers the loss, to first order.
        for p, matrix in self.matrices.items():
            usual, bound = max(p[0].numel(), 32) ** -0.5, math.sqrt(3 * p.square().mean())
            self.size[p] = 0.07 * max(min(max(bound, usual / 4), usual), bound / 5)
            falls.append(self.size[p] * self.momentum[p].norm() * matrix.square.sqrt().sum())
            for _ in range(1 if self.steps else 2):
                matrix.refresh(p.grad.flatten(1))
        if self.steps:  # The trust region takes the last matrix's fall as its unit.
            excess = sum(falls) / (20 * falls[-1]) * min(max(p[0].numel() / 160, 1), 2.5) ** 2
            self.excess = (self.excess + excess) / 2 if self.excess else excess

    @torch.no_grad()
    def step(self):
        before, gap = (min(2 << n.bit_length() // 2, 100) for n in (self.steps - 1, self.steps))
        if self.steps <= 2 or gap != before or self.steps % gap == 0:
            self.refresh()
        self.steps = t = self.steps + 1
        self.peak, limit = max(self.peak, self.lr), 1 / min(max(self.excess, 1), 16)
        pace = min(t / 6, 1) / math.sqrt(1 + (t - 1) / 75) * self.calm
        beta, cosines = 1 - 0.2 * max(math.sqrt(self.calm), 0.25), []
        for p in self.parameters:
            gradient, momentum, square = p.grad, self.momentum[p], self.square[p]
            floor = like_adamw = 1  # The root mean square of AdamW's step, over its rate.
            support = 1  # A matrix takes larger steps against a strong weight decay.
            beta2 = 0.999 if p in self.matrices else 0.99
            if p in self.matrices:
                cosines.append(torch.cosine_similarity(gradient.flatten(), momentum.flatten(), 0))
                if t > 1:
                    energy = square.sum() / (1 - beta2 ** (t - 1))
                    like_adamw = min(momentum.norm() / (1 - 0.8 ** (t - 1)) / energy.sqrt(), 1)
                support = min(max(1000 * self.peak * self.weight_decay, 1), 3)
                floor = (like_adamw**1.25 + like_adamw**3) * support
            momentum.lerp_(gradient, 1 - beta)
            square.lerp_(gradient.square(), 1 - beta2)
            floor = floor * self.lr * (self.peak < 0.11)
            share = limit if floor else limit * support
            own = self.size[p] * pace * self.lr * min(share / self.peak, 1000)
            if p in self.matrices:
                # A step that is far above its floor uses momentum only to cancel oscillation.
                kept = min(max(0.25, 0.25 + 7.5 * (self.turning - 1), floor / own), 1)
                nesterov = torch.lerp(gradient, momentum, kept * beta).flatten(1)
                noisiness = min(max((1.35 - self.turning) / 0.35, 0), 1)
                direction = self.matrices[p].direction(nesterov, noisiness).view_as(p)
                direction *= gradient != 0
            else:
                direction = momentum / (1 - beta**t) / ((square / (1 - beta2**t)).sqrt() + 1e-8)
            p.mul_(1 - self.lr * self.weight_decay).sub_(max(own, floor) * direction)
        # A gradient that points against the momentum shows that the last step overshot.
        cosine = sum(cosines) / len(cosines)
        self.turning += 0.03 * (1 - cosine - self.turning)
        self.calm = min(max(self.calm * math.exp(0.05 * (cosine + 0.63)), 1e-4), 1)
