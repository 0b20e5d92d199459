"""`--tp N`: one model across N processes, each of which runs a whole engine on its share of the weights."""
