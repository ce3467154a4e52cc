"""The model as blocks: how a call of a module becomes rows of inputs and output gradients."""
