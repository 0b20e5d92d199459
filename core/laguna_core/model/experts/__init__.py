"""The expert cache: cold experts wait in pinned host memory, and KV pages take their place on the device."""
