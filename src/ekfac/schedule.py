"""When statistics are taken, and when they are decomposed."""

from ekfac.options import Settings


class Schedule:
    """Steps are counted from 0."""

    def refreshes(self, step: int, settings: Settings) -> bool:
        return step % settings.update_freq == 0

    def measures(self, step: int, settings: Settings) -> bool:
        return step % settings.stats_freq == 0
