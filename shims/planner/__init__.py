"""Plans a graph for a chip. `pipeline` puts the stages in order, and each has a folder."""
