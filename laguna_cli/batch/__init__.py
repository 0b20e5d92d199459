"""Reading, running and writing batch files."""
