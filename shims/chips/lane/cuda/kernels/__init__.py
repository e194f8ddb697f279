"""The CUDA lane's kernels, in the language of `simt`."""
