"""The ranks that share a batch, and tensors that FSDP2 has split among them."""
