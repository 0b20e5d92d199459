"""Wire formats, ours and OpenAI's, to and from the engine's types. Nothing here knows of files or sockets."""
