"""The target's weights and forward pass."""
