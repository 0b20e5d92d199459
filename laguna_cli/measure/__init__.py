"""`laguna measure`: times any OpenAI-compatible server as its clients see it. Imports no torch."""
