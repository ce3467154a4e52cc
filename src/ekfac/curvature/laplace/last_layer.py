"""Predictions of a posterior over the last linear layer alone, for about the cost of the net.

They need only that layer's input. So the net runs without autograd, and with a single hook.
"""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ekfac._torch import buffers_of, modules_of, version
from ekfac.capture.examples import tensors_in
from ekfac.capture.preserving import UNCOMPILED, eval_mode
from ekfac.capture.reservation import reserved
from ekfac.curvature.forward import Forward
from ekfac.curvature.items import Item, is_dense
from ekfac.curvature.laplace.linearised import centred_directions, head_variances
from ekfac.curvature.laplace.posterior import Posterior
from ekfac.curvature.pairing import beside
from ekfac.curvature.parts import Part
from ekfac.fingerprint import fingerprints
from ekfac.linalg.precision import without_autocast


@dataclass(frozen=True)
class HeadMoments:
    """Answers as `Linearised` does, from the head's input `x`."""

    values: Tensor
    class_axis: int | None
    x: Tensor
    part: Part
    covariance: Tensor

    def variances(self) -> Tensor:
        return head_variances(self.x, self.part, self.covariance, None).view_as(self.values)

    def spreads(self) -> Tensor:
        if self.class_axis is None:
            return self.variances()
        found = head_variances(self.x, self.part, self.covariance, centred_directions(self.values))
        return found.view(self.values.shape[:-1])


@dataclass(frozen=True)
class LastLayer:
    """A head that has been seen to make the output itself, and to be all that is uncertain.

    Attributes:
        covariance: The eigenvalues of the posterior's covariance.
        basis: All that this depends on, as `_basis_of` gives it.
    """

    module: nn.Module
    part: Part
    covariance: Tensor
    basis: tuple[Any, ...]

    @classmethod
    def found_in(cls, forward: Forward, values: Tensor, posterior: Posterior) -> "LastLayer | None":
        """Looks at a pass that went through all of the usual checks."""
        head, (part, *others) = forward.head(values), posterior.unit._parts.values()
        if others or head is None or not _has_classes(posterior, values, head.sizes):
            return None
        if type(module := head.call.layer.host) is not nn.Linear or "forward" in vars(module):
            return None
        part = beside(part, head.call.block)
        (covariance,) = posterior.covariances([part])
        return cls(module, part, covariance, _basis_of(posterior))

    def moments(self, posterior: Posterior, item: Item) -> HeadMoments | None:
        """Returns None if this pass, or the net, is not like the one that was seen."""
        anchor, calls = posterior.anchor, list[tuple[Any, Tensor, int]]()
        with reserved(net := anchor.net) as modules, eval_mode(modules):
            anchor.check_in_eval(modules)
            if _basis_of(posterior) != self.basis:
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


def _basis_of(posterior: Posterior) -> tuple[Any, ...]:
    """The prior is read each time, since it may be a dict or a tensor that the user changes."""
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
    """Fingerprints the buffers. A net that changes them needs the usual way, which undoes that."""
    modules = modules_of(posterior.anchor.net) if len(posterior.unit.layers) == 1 else []
    buffers = buffers_of(modules)
    return list(fingerprints(dict(enumerate(buffer for _, _, buffer in buffers))).values())


def _versions(*tensors: Tensor) -> int:
    return sum(version(tensor) for tensor in tensors if not tensor.is_inference())
