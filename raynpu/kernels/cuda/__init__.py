"""Forms that need an NVIDIA GPU."""
