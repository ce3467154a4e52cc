"""When statistics are taken, and when they are decomposed."""

from ekfac.options import Settings


class Schedule:
    """Steps are counted from 0."""

    def refreshes(self, step: int, settings: Settings) -> bool:
        return step % settings.update_freq == 0

    def measures(self, step: int, settings: Settings) -> bool:
        return step % settings.stats_freq == 0


class Slowing(Schedule):
    """Refreshes are close together while the curvature changes fast, and then grow apart.

    The gap doubles each time that the step count has quadrupled, up to `update_freq`.
    """

    def refreshes(self, step: int, settings: Settings) -> bool:
        gap = 2 * 2 ** (step.bit_length() // 2)
        return step <= 2 or step % min(gap, settings.update_freq) == 0
