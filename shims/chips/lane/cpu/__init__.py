"""The lane on a CPU: layouts, lowering and kernels."""
