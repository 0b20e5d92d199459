"""Batch in, result out: everything that is launched on the device."""
