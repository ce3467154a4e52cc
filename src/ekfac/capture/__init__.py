"""Every hook: pairs each layer's inputs with its output gradients."""
