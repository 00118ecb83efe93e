"""Faster forms of operators, behind one interface. `plain` is the reference for each."""
