"""Runs whose loss changes as they learn: PPO and DQN on a cart and pole, and a GAN on a ring.

Adam has the rate that ends best on the mean of the seeds. AutoKFAC runs with its defaults, and in
Adam's script. Nothing calls `eval()`: the weights that are judged are those that were trained.
"""

import copy
import math
import statistics
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from benchmarks.tools import timing
from benchmarks.tools.rules import RULES, without
from benchmarks.tools.search import tune
from benchmarks.workloads.other_models import perceptron
from ekfac.optim import AutoKFAC


class CartPoles:
    """Poles on carts (Barto et al. 1983). Each starts again when it falls, or after 500 steps."""

    LONGEST = 500

    def __init__(self, count):
        self.states, self.ages = self.starts(count), torch.zeros(count)

    @staticmethod
    def starts(count):
        return 0.1 * torch.rand(count, 4) - 0.05

    def push(self, to_the_right):
        """Returns which of them have ended."""
        _, speed, angle, spin = self.states.T
        thrust = (20 * to_the_right - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
        turning = (9.8 * angle.sin() - angle.cos() * thrust) / (2 / 3 - angle.cos() ** 2 / 22)
        rates = [speed, thrust - turning * angle.cos() / 22, spin, turning]
        states, self.ages = self.states + 0.02 * torch.stack(rates, 1), self.ages + 1
        has_fallen = (states[:, 0].abs() > 2.4) | (states[:, 2].abs() > math.radians(12))
        ended = has_fallen | (self.ages == self.LONGEST)
        self.states = torch.where(ended[:, None], self.starts(len(states)), states)
        self.ages[ended] = 0
        return ended


@torch.no_grad()
def roll_out(actor, critic, carts, steps):
    """States, actions, their log-probabilities, advantages (Schulman et al. 2016) and returns."""
    frames = []
    for _ in range(steps):
        states, policy = carts.states, Categorical(logits=actor(carts.states))
        actions = policy.sample()
        frames.append((states, actions, policy.log_prob(actions), ~carts.push(actions)))
    states, actions, log_probabilities, goes_on = map(torch.stack, zip(*frames, strict=True))
    values = critic(torch.cat([states, carts.states[None]]))[..., 0]
    advantages = 1 + 0.99 * goes_on * values[1:] - values[:-1]
    for step in reversed(range(steps - 1)):
        advantages[step] += 0.99 * 0.95 * goes_on[step] * advantages[step + 1]
    parts = states, actions, log_probabilities, advantages, advantages + values[:-1]
    return [part.flatten(0, 1) for part in parts]


@torch.no_grad()
def mean_return(policy, episodes=32):
    carts, is_up, steps = CartPoles(episodes), torch.ones(episodes, dtype=torch.bool), 0
    while is_up.any():
        steps += int(is_up.sum())
        is_up &= ~carts.push(policy(carts.states))
    return steps / episodes


def ppo(build, rounds=40):
    """Schulman et al. 2017, with one optimiser for both nets. Gives the return, of 500 at most."""
    net = nn.ModuleList(perceptron([4, 64, 64, outputs], nn.Tanh) for outputs in (2, 1))
    (actor, critic), carts, optimizer = net, CartPoles(16), build(net)
    for _ in range(rounds):
        frames = roll_out(actor, critic, carts, 64)
        for rows in torch.cat([torch.randperm(1024) for _ in range(4)]).split(256):
            states, actions, before, advantages, returns = (part[rows] for part in frames)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            policy = Categorical(logits=actor(states))
            ratios = (policy.log_prob(actions) - before).exp()
            gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
            error = F.mse_loss(critic(states)[:, 0], returns)
            optimizer.zero_grad()
            (error / 4 - gain.mean() - 0.01 * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
    return mean_return(lambda states: Categorical(logits=actor(states)).sample())


def dqn(build, steps=3000, count=8, batch=128):
    """Mnih et al. 2015. Gives the greedy policy's mean return at five times in the last third."""
    net = perceptron([4, 120, 84, 2], nn.ReLU)
    target, carts, optimizer, returns = copy.deepcopy(net), CartPoles(count), build(net), []
    # A row holds a state, the action, the next state, and whether the episode went on.
    memory = torch.zeros(steps, count, 10)

    def greedy(states):
        return net(states).argmax(1)

    for step in range(1, steps + 1):
        with torch.no_grad():
            states, explores = carts.states, torch.rand(count) < max(1 - 2 * step / steps, 0.05)
            actions = torch.where(explores, torch.randint(2, (count,)), greedy(states))
            goes_on = ~carts.push(actions)
            memory[step - 1] = torch.column_stack([states, actions, carts.states, goes_on])
            rows = memory.flatten(0, 1)[torch.randint(step * count, (batch,))]
            states, actions, following, goes_on = rows.split([4, 1, 4, 1], 1)
            values = 1 + 0.99 * goes_on * target(following).amax(1, keepdim=True)
        optimizer.zero_grad()
        F.mse_loss(net(states).gather(1, actions.long()), values).backward()
        optimizer.step()
        if step % 50 == 0:
            target.load_state_dict(net.state_dict())
        if step % (steps // 15) == 0 and 3 * step > 2 * steps:
            returns.append(mean_return(greedy))
    return statistics.mean(returns)


def gan(build, steps=1200, batch=128):
    """Goodfellow et al. 2014, on eight Gaussians. Gives how many have 2% of the samples near."""
    angles = torch.arange(8) * math.pi / 4
    modes = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    generator, critic = (perceptron([n, 64, 64, m], nn.ReLU) for n, m in [(8, 2), (2, 1)])
    for_generator, for_critic = build(generator), build(critic)
    for _ in range(steps):
        real = modes[torch.randint(8, (batch,))] + 0.05 * torch.randn(batch, 2)
        fake = generator(torch.randn(batch, 8))
        for_critic.zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        for_generator.step()
    is_close = torch.cdist(generator(torch.randn(4096, 8)), modes) < 0.15
    return int((is_close.float().mean(0) >= 0.02).sum())


# Each with the options that its scripts usually give Adam.
RUNS = {"PPO": (ppo, {"eps": 1e-5}), "GAN": (gan, {"betas": (0.5, 0.999)}), "DQN": (dqn, {})}
CLASSES = {"Adam": torch.optim.Adam, "swap": AutoKFAC}


def compare(run, options, seeds):
    """Adam's rate, and each contestant's scores."""

    def scores(build):
        return [run(build) for seed in range(seeds) for _ in [torch.manual_seed(seed)]]

    @cache
    def in_the_script(name, lr):
        return scores(lambda net: partial(CLASSES[name], **options)(net.parameters(), lr))

    lr = tune(lambda trial: -statistics.mean(in_the_script("Adam", **trial)), {"lr": 0.002})["lr"]
    return lr, [in_the_script("Adam", lr=lr), scores(AutoKFAC), in_the_script("swap", lr)]


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--run", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--without", choices=RULES, help="a rule to take out of AutoKFAC")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    torch.set_default_device(arguments.device)
    rows = []
    for title in arguments.run:
        with without(arguments.without):
            lr, scores = compare(*RUNS[title], arguments.seeds)
        cells = (f"{statistics.mean(s):.3g} ({min(s):.3g} to {max(s):.3g})" for s in scores)
        rows.append([title, lr, *cells])
    print(timing.table(["Run", "Adam's rate", "Adam", "AutoKFAC", "swap"], rows))


if __name__ == "__main__":
    main()
