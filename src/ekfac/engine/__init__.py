"""One step: its schedule, agreement between ranks, refreshing, solving, saving, reporting."""
