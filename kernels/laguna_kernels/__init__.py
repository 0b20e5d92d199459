"""Tensors in, tensors out: one Ops protocol with a torch and a Triton back end."""
