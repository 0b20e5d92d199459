"""Drafters and the choice of draft width."""
