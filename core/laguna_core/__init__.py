"""The inference engine. Nothing here prints."""
