"""The kernels that play the cube's units on the host."""
