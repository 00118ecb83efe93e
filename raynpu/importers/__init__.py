"""Converts other trainers' configs to raynpu's. Every key is mapped, ignored with a reason, or refused."""
