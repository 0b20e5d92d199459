"""Fixtures for these tests."""

from tests.support.terminal import user

__all__ = ["user"]
