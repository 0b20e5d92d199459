"""From a model's name to checked tensors."""
