"""All that is AutoKFAC's: the optimiser, its state, its algebra and its rhythm."""
