"""Measurements through the real engine."""
