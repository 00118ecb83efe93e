"""Computes a step on a device and on a reference, and compares the two module by module."""
