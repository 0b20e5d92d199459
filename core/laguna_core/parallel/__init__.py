"""`--tp N`: a runner that stands for N, each with its share of the weights in a process of its own."""
