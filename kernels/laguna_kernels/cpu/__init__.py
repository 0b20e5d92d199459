"""The host's side of the expert cache: threads that compute missed experts, with the bits that the GPU would give."""
