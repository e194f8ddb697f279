"""The lane on NVIDIA GPUs."""
