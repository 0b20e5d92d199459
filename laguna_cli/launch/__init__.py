"""`laguna launch`: a coding agent, set up to use the local server."""
