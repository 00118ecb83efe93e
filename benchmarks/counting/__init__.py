"""Counts what one steady step asks of an emulated NPU, for raynpu and its peers alike."""
