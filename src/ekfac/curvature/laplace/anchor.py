"""The weights that a posterior is centred on."""

from torch import Tensor, nn

from ekfac.capture.preserving import eval_mode
from ekfac.capture.reservation import reserved
from ekfac.distributed.shards import full_tensor
from ekfac.fingerprint import Fingerprints, Remembered, changed
from ekfac.messages import listed


class Anchor:
    """A net, which must keep the weights that it had.

    Attributes:
        fingerprints: Of those. If there are none yet, the first check takes them.
        is_plain: Whether a sweep has found it so.
        full_checks: How many have passed. Any change of the net, or a move, brings another.
    """

    def __init__(self, net: nn.Module, fingerprints: dict[str, int | None]) -> None:
        self.net, self.fingerprints = net, fingerprints
        self.is_plain, self._remembered = False, Remembered()
        self._checked: Fingerprints | None = None
        self.full_checks = 0

    def check(self) -> None:
        # Some modules change their weights for eval().
        with reserved(self.net) as modules, eval_mode(modules):
            self.check_in_eval(modules)

    def check_in_eval(self, modules: list[nn.Module]) -> None:
        """Is for a caller that has reserved the net and put it in `eval()`."""
        if (now := self._remembered.of_net(modules)) is self._checked:
            return
        self.fingerprints = then = self.fingerprints or now
        if moved := changed(then, now):
            raise ValueError(
                f"the net's {listed('tensor', moved)} changed since the posterior was fitted "
                "(they differ from its fingerprints): load those weights, or fit a new Laplace"
            )
        self._checked, self.full_checks = now, self.full_checks + 1

    def weights(self, names: list[str]) -> dict[str, Tensor]:
        self.check()
        return {name: full_tensor(self.net.get_parameter(name).detach()) for name in names}
