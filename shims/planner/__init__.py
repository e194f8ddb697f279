"""Plans a graph for a chip, one module to a stage."""
