"""The weights that a posterior is centred on."""

from torch import Tensor, nn

from ekfac.capture.preserving import eval_mode
from ekfac.capture.reservation import reserved
from ekfac.distributed.shards import full_tensor
from ekfac.fingerprint import changed, fingerprints_of
from ekfac.messages import listed


class Anchor:
    """A net, which must keep the weights that it had.

    Attributes:
        fingerprints: Of those. If there are none yet, the first check takes them.
        is_plain: Whether a sweep has found it so.
    """

    def __init__(self, net: nn.Module, fingerprints: dict[str, int | None]) -> None:
        self.net, self.fingerprints = net, fingerprints
        self.is_plain = False

    def check(self) -> None:
        # Some modules change their weights for eval().
        with reserved(self.net), eval_mode(self.net):
            now = fingerprints_of(self.net)
        self.fingerprints = then = self.fingerprints or now
        if moved := changed(then, now):
            raise ValueError(
                f"the net's {listed('tensor', moved)} changed since the posterior was fitted "
                "(they differ from its fingerprints): load those weights, or fit a new Laplace"
            )

    def weights(self, names: list[str]) -> dict[str, Tensor]:
        self.check()
        return {name: full_tensor(self.net.get_parameter(name).detach()) for name in names}
