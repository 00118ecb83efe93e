"""Estimates a parallel layout's memory, traffic and step time, and searches for layouts that suit a cluster.

docs/planning.md gives the formulas.
"""
