"""What a training run keeps for each layer: its tensors, its owner and its saved form."""
