"""All that is AutoKFAC's. Start at `optimizer.py`, and then read `update.py`."""
