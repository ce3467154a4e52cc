"""Two special cases of a prediction: gradients for the inputs, and a last-layer fast path."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

from ekfac._torch import buffers_of, modules_of, version
from ekfac.capture.batch_size import tensors_in
from ekfac.capture.isolation import UNCOMPILED, eval_mode, reserved
from ekfac.curvature.data.batches import LoaderBatch, is_dense
from ekfac.curvature.laplace.linearised import centred_directions, head_variances
from ekfac.curvature.laplace.posterior import Posterior
from ekfac.curvature.parts import LayerCurvature
from ekfac.curvature.passes.forward import Forward
from ekfac.curvature.passes.sweep import on_device_of
from ekfac.fingerprint import fingerprints
from ekfac.linalg.precision import without_autocast
from ekfac.runtime import ProcessWide

# Predictions that are differentiable in the inputs, and never in the weights


@contextmanager
def _plain_kernels() -> Iterator[None]:
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


# This context avoids fused attention and cuDNN, whose kernels have no second derivative.
TWICE_DIFFERENTIABLE = ProcessWide(_plain_kernels)


class Inputs:
    """A batch that is detached from the caller's graph, so no gradient can reach the weights.

    Attributes:
        item: The batch, with new leaves in place of the tensors that require a gradient.
    """

    def __init__(self, item: LoaderBatch) -> None:
        self._outer, self._inner = list[Tensor](), list[Tensor]()
        self.item = item.map(self._cut)

    @property
    def are_differentiated(self) -> bool:
        return bool(self._inner)

    def _cut(self, tensor: Tensor) -> Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.detach() if tensor.requires_grad else tensor
        self._outer.append(tensor)
        self._inner.append(tensor.detach().requires_grad_())
        return self._inner[-1].clone()  # The net may write into it.

    def joined(self, net: nn.Module, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Returns the results, connected to the caller's graph through the inputs alone."""
        if not self._inner:
            return tuple(result.detach() for result in results)
        return _Bridge.apply((net, results, self._inner), *self._outer)


class _Bridge(torch.autograd.Function):
    """Carries gradients from the results to the caller's inputs, through the detached graph."""

    @staticmethod
    def forward(context: Any, inner: Any, *outer: Tensor) -> tuple[Tensor, ...]:
        context.inner = inner
        return tuple(result.detach() for result in inner[1])

    @staticmethod
    @once_differentiable
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        net, results, leaves = context.inner
        pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        with eval_mode(modules_of(net)):  # Checkpointing must recompute in the same mode.
            ends, given = [end for end, _ in pairs], [grad for _, grad in pairs]
            return None, *torch.autograd.grad(ends, leaves, given, True, materialize_grads=True)


# A posterior over the last linear layer needs only that layer's input. So the net can run without
# autograd and with a single hook, for about the cost of a plain forward pass.


@dataclass(frozen=True)
class HeadMoments:
    """Stands in for `Linearised`, and computes the variances from the head's input `x` alone."""

    values: Tensor
    class_axis: int | None
    x: Tensor
    part: LayerCurvature
    covariance: Tensor

    def variances(self) -> Tensor:
        return head_variances(self.x, self.part, self.covariance, None).view_as(self.values)

    def logit_variances(self) -> Tensor:
        if self.class_axis is None:
            return self.variances()
        found = head_variances(self.x, self.part, self.covariance, centred_directions(self.values))
        return found.view(self.values.shape[:-1])


@dataclass(frozen=True)
class LastLayer:
    """A head that has been seen to make the output itself, and is the only uncertain layer.

    Attributes:
        covariance: The eigenvalues of the posterior's covariance.
        key: The `_cache_key` of the posterior that this was made for.
    """

    module: nn.Module
    part: LayerCurvature
    covariance: Tensor
    key: tuple[Any, ...]

    @classmethod
    def found_in(cls, forward: Forward, values: Tensor, posterior: Posterior) -> "LastLayer | None":
        """Returns the fast path if a fully checked pass shows that it applies, or else None."""
        head, (part, *others) = forward.head(values), posterior.unit._parts.values()
        if others or head is None or not _has_classes(posterior, values, head.sizes):
            return None
        if type(module := head.call.layer.host) is not nn.Linear or "forward" in vars(module):
            return None
        part = on_device_of(part, head.call.block)
        (covariance,) = posterior.covariances([part])
        return cls(module, part, covariance, _cache_key(posterior))

    def moments(self, posterior: Posterior, item: LoaderBatch) -> HeadMoments | None:
        """Runs the net. It returns None if this pass or the net differs from the one seen."""
        anchor, calls = posterior.anchor, list[tuple[Any, Tensor, int]]()
        with reserved(net := anchor.net) as modules, eval_mode(modules):
            anchor.check_in_eval(modules)
            if _cache_key(posterior) != self.key:
                return None
            thread = threading.get_ident()

            def note(_: nn.Module, args: Any, output: Tensor) -> None:
                if threading.get_ident() == thread:
                    calls.append((args, output, _versions(*args, output)))

            hook = self.module.register_forward_hook(note, prepend=True)
            with hook, torch.no_grad(), without_autocast(), UNCOMPILED:
                output = net(*item.args, **item.kwargs)
        values = next(tensors_in(output), None)
        if values is None or len(calls) != 1 or len(calls[0][0]) != 1:
            return None
        ((x,), made, versions), is_categorical = calls[0], posterior.likelihood == "categorical"
        is_intact = is_dense(x) and x.numel() and _versions(x, made) == versions
        is_output = _is_reshape(values, made) and _has_classes(posterior, values, made.shape)
        if not (is_intact and is_output):
            return None
        return HeadMoments(values, -1 if is_categorical else None, x, self.part, self.covariance)


def _cache_key(posterior: Posterior) -> tuple[Any, ...]:
    """Returns all that the fast path depends on. The user may change a prior in place."""
    priors = list(map(float, posterior.precisions().values()))
    return posterior.unit, posterior.scale, priors, posterior.anchor.full_checks


def _has_classes(posterior: Posterior, values: Tensor, made: torch.Size) -> bool:
    """Tells whether the classes, if there are any, are the head's features on the last axis."""
    if posterior.likelihood != "categorical":
        return True
    is_last = posterior.unit._notes["class_axis"] in (None, -1, values.ndim - 1)
    return is_last and values.shape[-1:] == made[-1:] != (1,)


def _is_reshape(values: Tensor, made: Tensor) -> bool:
    is_flat = is_dense(made) and values.is_contiguous() and made.is_contiguous()
    return is_flat and (values.data_ptr(), values.numel()) == (made.data_ptr(), made.numel())


def buffer_values(posterior: Posterior) -> list[int | None]:
    """Returns the buffers' checksums. A net that changes its buffers cannot take the fast path."""
    modules = modules_of(posterior.anchor.net) if len(posterior.unit.layers) == 1 else []
    buffers = buffers_of(modules)
    return list(fingerprints(dict(enumerate(buffer for _, _, buffer in buffers))).values())


def _versions(*tensors: Tensor) -> int:
    return sum(version(tensor) for tensor in tensors if not tensor.is_inference())
