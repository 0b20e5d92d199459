"""The laguna executable."""
