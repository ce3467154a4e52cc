"""When AutoKFAC refreshes."""


def slowing(step: int, update_freq: int) -> bool:
    """Refreshes are close together while the curvature changes fast, and then grow apart.

    The gap doubles each time that the step count has quadrupled, up to `update_freq`.
    """
    before, gap = (min(2 << at.bit_length() // 2, update_freq) for at in (step - 1, step))
    # A new gap starts with a refresh, since its first multiple may be over a gap away.
    return step <= 2 or gap != before or step % gap == 0
