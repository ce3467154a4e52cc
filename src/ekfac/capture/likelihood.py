"""What a likelihood makes of the net's output: its loss, and gradients for its Fisher matrix."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.autograd import unmapped
from ekfac.linalg.precision import working_dtype

IGNORED = -100  # the label of a position that has no target

_EXPECTED = {
    "categorical": "logits of shape (N, ..., classes), with two or more classes",
    "bernoulli": "logits of shape (N, ...)",
    "gaussian": "means of shape (N, ...)",
}


@dataclass(frozen=True)
class Prediction:
    """The net's output, as the parameters of a distribution for each target.

    Attributes:
        values: With any classes last.
        live: Which positions have a target, if not all do. It spans the first axes of `values`.
        labels: The batch's, as they line up with `values`.
    """

    likelihood: str
    values: Tensor
    live: Tensor | None = None
    labels: Any = None

    @classmethod
    def of(
        cls, likelihood: str, output: Any, given: Mapping[str, Any], class_axis: int | None
    ) -> "Prediction":
        """`given` may hold the `labels` and masks, by the names that Hugging Face uses."""
        values, labels = values_of(likelihood, output), given.get("labels")
        if likelihood == "categorical":
            values = _classes_last(values, class_axis, labels)
        positions = values.shape[:-1] if likelihood == "categorical" else values.shape
        kind = type(output).__name__
        mask = given.get("decoder_attention_mask" if "Seq2Seq" in kind else "attention_mask")
        fits = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape == positions[:2]
        live = mask.to(values.device, torch.bool) if fits and mask is not None else None
        if isinstance(labels, Tensor) and labels.shape == positions:
            labels = labels.to(values.device)
            if is_causal(output):  # each position predicts the next one's label
                labels = labels if live is None else labels.where(live, IGNORED)
                labels = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
            if not labels.is_floating_point() and likelihood != "gaussian":
                has_label = labels.long() != IGNORED
                live = has_label if live is None else has_label & _along(live, has_label)
        return cls(likelihood, values, live, labels)

    @property
    def targets(self) -> torch.Size:
        """The shape that they have."""
        return self.values.shape[: -1 if self.likelihood == "categorical" else None]

    def _means(self) -> Tensor:
        values = self.values.detach().to(working_dtype(self.values.dtype))
        if self.likelihood == "gaussian":
            return values
        return values.softmax(-1) if self.likelihood == "categorical" else values.sigmoid()

    def _masked(self, tensor: Tensor) -> Tensor:
        return tensor if self.live is None else tensor.where(_along(self.live, tensor), 0)

    def sampled(self, generator: torch.Generator, samples: int = 1) -> Iterator[Tensor]:
        """Gradients of the negative log-likelihood of drawn targets, over the root of `samples`."""
        means = self._means()
        bounds = means.cumsum(-1) if self.likelihood == "categorical" else means
        for uniform in self._uniform(generator, samples, means).unbind(-1):
            if self.likelihood == "categorical":
                drawn = torch.searchsorted(
                    bounds, uniform[..., None] * bounds[..., -1:], right=True
                )
                drawn.clamp_(max=means.shape[-1] - 1)
                slope = means.scatter_add(-1, drawn, -torch.ones_like(uniform)[..., None])
            elif self.likelihood == "bernoulli":
                slope = means - (uniform < means).to(means.dtype)
            else:  # the normal distribution's quantile, since MPS has no ndtri
                slope = (2 * uniform.clamp(min=torch.finfo(means.dtype).eps) - 1).erfinv_() * 2**0.5
            yield self._masked(slope if samples == 1 else slope.div_(samples**0.5))

    def exact(self) -> Iterator[Tensor]:
        """One gradient for each of an example's outputs. Their squares sum to the Hessian."""
        means = self._means()
        for index in product(*map(range, means.shape[1:])):
            slope = torch.zeros_like(means)
            place: tuple[slice | int, ...] = (slice(None), *index)
            if self.likelihood == "categorical":
                root = means[place].sqrt()
                slope[place[:-1]] = -root[:, None] * means[place[:-1]]
                slope[place] += root
            elif self.likelihood == "bernoulli":
                slope[place] = (means[place] * (1 - means[place])).sqrt()
            else:
                slope[place] = 1
            yield self._masked(slope)

    def losses(self) -> Tensor:
        """The negative log-likelihood of each label, without a Gaussian's constant."""
        values, labels = self.values.to(working_dtype(self.values.dtype)), self._fitted_labels()
        if self.likelihood == "gaussian":
            found = (values - labels).square() / 2
        elif self.likelihood == "bernoulli":
            found = F.binary_cross_entropy_with_logits(values, labels.to(values), reduction="none")
        else:
            flat = labels.flatten(0, -2) if labels.is_floating_point() else labels.flatten().long()
            found = F.cross_entropy(values.flatten(0, -2), flat, reduction="none").view(
                self.targets
            )
        return self._masked(found)

    def _fitted_labels(self) -> Tensor:
        labels, sizes = self.labels, self.targets
        if isinstance(labels, Tensor):
            if labels.is_floating_point():  # for classes, their probabilities
                sizes = self.values.shape
            if [n for n in labels.shape if n != 1] == [n for n in sizes if n != 1]:
                return labels.to(self.values.device).view(sizes)
        raise ValueError(
            f"likelihood={self.likelihood!r} needs targets of shape {tuple(self.targets)} for the "
            f"net's output of shape {tuple(self.values.shape)}, but the batch has "
            f"{describe(labels)}. Reshape the targets, or pass a loss_fn"
        )

    def _uniform(self, generator: torch.Generator, samples: int, like: Tensor) -> Tensor:
        """(*targets, sample). Only live targets use up numbers, so batching changes no draw."""
        total, places = math.prod(self.targets), None
        if self.live is not None:
            places = _along(self.live, like)[(...,) + (0,) * (like.ndim - len(self.targets))]
            places = places.expand(self.targets).flatten().cumsum(0)
            total = int(places[-1]) if like.is_cpu else total  # which would stall an accelerator
        sizes = total, samples
        drawn = torch.rand(sizes, generator=generator, dtype=like.dtype, device=generator.device)
        drawn = drawn.to(like.device)
        drawn = drawn if places is None else F.pad(drawn, (0, 0, 1, 0))[places]
        return drawn.view(*self.targets, samples)


def _along(mask: Tensor, tensor: Tensor) -> Tensor:
    """A mask of the tensor's first axes, ready to be broadcast over the rest."""
    return mask[(...,) + (None,) * (tensor.ndim - mask.ndim)]


def is_causal(output: Any) -> bool:
    return "CausalLM" in type(output).__name__


def _classes_last(logits: Tensor, axis: int | None, labels: Any) -> Tensor:
    if axis is None:
        sizes = labels.shape if isinstance(labels, Tensor) and logits.ndim > 2 else None
        second = sizes == (len(logits), *logits.shape[2:]) and sizes != logits.shape[:-1]
        axis = 1 if second else -1
    if not -logits.ndim <= axis < logits.ndim:
        raise ValueError(f"class_axis is {axis}, but the net returned {describe(logits)}")
    if logits.ndim < 2 or logits.shape[axis] < 2:
        raise _unsuitable("categorical", logits)
    return logits if axis % logits.ndim == logits.ndim - 1 else logits.movedim(axis, -1)


def values_of(likelihood: str, output: Any) -> Tensor:
    values = output.get("logits") if isinstance(output, Mapping) and "logits" in output else output
    values = getattr(values, "logits", values)
    if isinstance(values, Tensor) and (found := unmapped(values)) is not None and found[1]:
        values = found[0].movedim(found[1], list(range(len(found[1]))))
    if not (isinstance(values, Tensor) and values.is_floating_point() and values.ndim):
        raise _unsuitable(likelihood, values)
    return values


def _unsuitable(likelihood: str, value: Any) -> ValueError:
    return ValueError(
        f"likelihood={likelihood!r} expects {_EXPECTED[likelihood]}, as a tensor or as `logits`, "
        f"but the net returned {describe(value)}. For any other output, wrap the net in a module "
        "that returns those alone, or pass a callable as likelihood"
    )


def checked_loss(loss: Any, source: str, per_example: bool = False) -> Tensor:
    fits = isinstance(loss, Tensor) and (loss.numel() == 1 or (per_example and loss.ndim == 1))
    if not (fits and loss.requires_grad):
        raise ValueError(
            f"{source} must return a loss of shape (){' or (N,)' * per_example} that depends on "
            f"trainable parameters, but it returned {describe(loss)}"
        )
    return loss


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
