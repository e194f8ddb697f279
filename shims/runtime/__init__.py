"""Memory, threads and compiled kernels on the host."""
