"""`laguna serve`: the engine behind HTTP."""
