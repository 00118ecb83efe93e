"""Kernels that need an NVIDIA GPU."""
