"""Notices a failure, decides what it means, and carries that decision out."""
