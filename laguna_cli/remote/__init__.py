"""Finding the user's own running server, and using its engine from `chat` and `run`."""
