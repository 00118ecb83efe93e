"""Puts the device's fused operators into a transformers model."""
