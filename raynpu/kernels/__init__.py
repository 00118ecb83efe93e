"""Faster implementations of operators, behind one interface. `plain` has the reference for each."""
