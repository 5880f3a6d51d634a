"""Runs a list of torch's kernels as one call into a small C library. It knows nothing of RL."""
