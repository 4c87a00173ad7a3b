"""Compiled kernels, and calls to private PyTorch operators."""
