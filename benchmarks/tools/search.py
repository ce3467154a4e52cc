"""Finding a baseline's best settings, and the smallest budget that reaches a loss."""

GRID_FACTORS = {"lr": 2, "eps": 10, "clip": 2, "step_multiplier": 2}
RUNG = 1.1  # neighbouring budgets differ by this factor
MOST_RUNGS = 0  # no optimiser gets more steps than AdamW


def tune(loss_of, start):
    """Walks a geometric grid, one setting at a time, until both neighbours are worse.

    Settings that have no grid stay as they start.
    """
    best, moved = dict(start), True
    while moved:
        moved = False
        for name in filter(GRID_FACTORS.__contains__, start):
            for factor in (GRID_FACTORS[name], 1 / GRID_FACTORS[name]):
                while True:
                    trial = best | {name: float(f"{best[name] * factor:.6g}")}
                    diverged = loss_of(best) == float("inf") and factor < 1
                    if not diverged and loss_of(trial) >= loss_of(best):
                        break
                    best, moved = trial, True
    return best


def ladder(budget):
    """The budgets that may be tried, from a thirtieth of AdamW's up to AdamW's own."""
    return sorted({round(budget * RUNG**rung) for rung in range(-36, MOST_RUNGS + 1)})


def smallest_budget(reaches, budgets, guess):
    """Gallops from `guess`, then bisects. Returns None if even the last budget misses."""
    low, high = -1, len(budgets)  # the last known miss and the first known hit
    index, stride = budgets.index(guess), 2
    while high - low > 1:
        if reaches(budgets[index]):
            high, index = index, index - stride
        else:
            low, index = index, index + stride
        stride *= 2
        if low >= 0 and high < len(budgets):
            index = (low + high) // 2
        index = min(max(index, low + 1), high - 1)
    return budgets[high] if high < len(budgets) else None


def nearest_budget(reaches, budgets, guess):
    """The same rung by rung, which takes fewer runs from a good guess. Ends at the last budget."""
    index = budgets.index(guess)
    while index + 1 < len(budgets) and not reaches(budgets[index]):
        index += 1
    while index and reaches(budgets[index]) and reaches(budgets[index - 1]):
        index -= 1
    return budgets[index]
