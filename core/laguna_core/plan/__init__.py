"""What is decided before loading: the model, the device and the memory plan."""
