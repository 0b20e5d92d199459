"""KVFlash: a context that is longer than its pages on the device."""
