"""Ascend's fused operators."""
