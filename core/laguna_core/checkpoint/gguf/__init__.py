"""GGUF models: their files, their builds on the hub, and their header, config and tensors."""
