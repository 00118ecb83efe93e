"""Reads the files of `eval.benchmarks`."""
